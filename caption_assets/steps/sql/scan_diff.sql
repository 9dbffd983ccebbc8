-- An image is live in two shards if the record of the scan that retired it is lost. The later holds.
create or replace table superseded as
select position, shard, image_id
from known
join (
    select image_id, max(position) as latest from known group by image_id having count(*) > 1
) using (image_id)
where position < latest;

delete from known where position in (select position from superseded);

-- A row for each image that arrives, changes or goes.
create or replace table diff as
with found as (
    select position, image_id, digest, size, $take_all or chosen.image_id is not null as selected
    from listed left join chosen using (image_id)
    where source = $source
)
select
    found.position,
    coalesce(selected, false) as incoming,
    found.size,
    known.position as old_position,
    shard,
    known.image_id,
    known.size as old_size,
    unopened_size
from found full join known on found.image_id = known.image_id
where if(selected, found.digest is distinct from known.digest, shard is not null)
