select image_id, source, images.key, label, caption
from images left join final_captions using (image_id)
where skipped is null and image_id in (select unnest($ids))
