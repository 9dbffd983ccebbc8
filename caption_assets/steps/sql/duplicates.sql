-- Each of `pictures` that is a copy, with the one that is kept of its group: the largest that is not
-- `passed_over`. `similar_hashes` maps each perceptual hash that has a near one to the least of its
-- group. A flat picture has no such hash, so only the same bytes are a copy of it.
with hashed as (
    -- An older resized file may have another hash for the same bytes.
    select content_hash, min(coalesce(root, phash)) as group_id
    from pictures left join similar_hashes using (phash) group by all
), grouped as (
    select pictures.*, coalesce(group_id, (hash(content_hash) >> 1)::bigint) as group_id
    from pictures join hashed using (content_hash)
), crowded as (
    from grouped where group_id in (select group_id from grouped group by all having count(*) > 1)
)
select image_id, shard, first(image_id) over best as duplicate_of
from crowded
window best as (partition by group_id order by passed_over, width::bigint * height desc, source, key)
qualify row_number() over best > 1
