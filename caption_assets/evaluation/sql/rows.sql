-- What --where sees: a row for each image and captioner.
select captions.*, images.* exclude (image_id, key, status, error)
from captions join images using (image_id)
