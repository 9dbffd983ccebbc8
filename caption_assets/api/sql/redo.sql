-- A row for each image and each of the `captioners`. `chosen_from` is null where the image has no
-- final caption of the `variant`.
select captions.*, images.* exclude (image_id, key, status, error), chosen_from
from captions join images using (image_id)
left join (select image_id, chosen_from from final_variants where variant = getvariable('variant'))
    using (image_id)
where skipped is null and list_contains(getvariable('captioners'), captioner)
