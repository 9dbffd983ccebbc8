-- Whether an id of the changed shards is in two shards, as after a scan's record was lost. Rows of
-- `captions` name no shard, so an update could not tell whose they are.
with others as (select image_id from images anti join changed_shards using (shard))
select exists (from others where image_id in (
        select image_id from old_images union select image_id from new_images
    ))
    or (select count(*) > count(distinct image_id) from old_images)
    or (select count(*) > count(distinct image_id) from new_images)
