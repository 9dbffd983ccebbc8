-- A few captions to show: the same images for each captioner, from all over the dataset.
select key, captioner, caption
from captions
join captioners using (captioner)
where status = 'ok' and image_id in (
    select distinct image_id from captions
    where status = 'ok' and captioner = coalesce($about, captioner) order by image_id limit 4
)
order by key, image_id, rank
