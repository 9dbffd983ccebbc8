-- The images that have a final caption. Those that --where or --dedupe leave out are not chosen.
create temp table if not exists in_place as
select image_id, images.key, shard, content_hash, caption, chosen_from,
    image_id in (select image_id from chosen) as is_chosen
from final join images using (image_id) where variant = getvariable('first_variant') order by shard
