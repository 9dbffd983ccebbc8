-- A file that is gone while one of its size arrives has only moved. The others have vanished.
with moves as (
    select old_size as size, 1 as lost
    from diff
    where (position is null and unopened_size is null) or (size = 'missing' and old_size != size)
    union all
    select size, -1 from diff where shard is null
)
select
    (select count(*) from listed semi join chosen using (image_id) where source = $source) as chosen,
    count(*) filter (position is null and unopened_size is null) as removed,
    count(*) filter (position is null and unopened_size = old_size) as unchecked,
    (
        select coalesce(sum(lost), 0)::bigint
        from (select greatest(sum(lost), 0) as lost from moves group by size)
    ) as vanished
from diff
