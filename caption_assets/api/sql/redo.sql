-- A row for each image and captioner. `chosen_from` is null where the image has no final caption.
select captions.*, images.* exclude (image_id, key, status, error), chosen_from
from captions join images using (image_id)
left join (select image_id, chosen_from from final_captions) using (image_id)
where skipped is null
