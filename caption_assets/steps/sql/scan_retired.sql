-- `successor` is the position in the listing of the image's new version, or -1.
select shard, replace(image_id::varchar, '-', '') as image_id, successor
from (
    select old_position, shard, image_id, if(incoming, position, -1) as successor
    from diff
    where shard is not null
    union all
    select position, shard, image_id, -1 from superseded
)
order by old_position
