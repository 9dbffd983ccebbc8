-- A few captions to show: the same images for each captioner, from all over the dataset.
-- `final` is the text as an export has it, or null if the caption was not chosen.
select key, captioner, caption, final
from captions
join captioners using (captioner)
left join (
    select image_id, chosen_from as captioner, caption as final from final_variants
) using (image_id, captioner)
where status = 'ok' and image_id in (
    select distinct image_id from captions
    where status = 'ok' and captioner = coalesce($about, captioner) order by image_id limit 4
)
order by key, image_id, rank
