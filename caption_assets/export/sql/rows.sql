select final.*, chosen_from as captioner, images.* exclude (image_id, key), prompt
from final join images using (image_id)
left join (select image_id, captioner as chosen_from, prompt from captions)
using (image_id, chosen_from)
where variant = getvariable('first_variant')
