-- As for `redo --where`, `status` and `error` are the caption's.
from (select * exclude (status, error) from bookkeeping.placed_images) images
join (select * exclude (key) from captions where captioner = getvariable('name')) using (image_id)
