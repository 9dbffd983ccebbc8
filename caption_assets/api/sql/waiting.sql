-- The share of a captioner's time that it waited for images.
with shards as (
    select shard, ntile($cells) over (order by shard) as cell from (select distinct shard from images)
)
select captioner, min(shard) as first, max(shard) as last, least(1, sum(wait_seconds) / sum(seconds)) as share
from captions join images using (image_id) join shards using (shard)
where wait_seconds is not null and seconds > 0
group by captioner, cell order by captioner, cell
