-- For the native engine: the share of token slots that fixed batches of 16, in key order, would have
-- spent on padding. Shards are pooled, so that there are at most $cells columns.
with shards as (
    select shard, ntile($cells) over (order by shard) as cell from (select distinct shard from images)
), rows as (
    select captioner, cell, shard, prompt_tokens, output_tokens,
        (row_number() over (partition by captioner, shard order by captions.key) - 1) // 16 as batch
    from captions join images using (image_id) join shards using (shard)
    where engine = 'native' and seconds is not null and captions.status = 'ok'
), batches as (
    select captioner, cell, shard, sum(prompt_tokens + output_tokens) as used,
        count(*) * (max(prompt_tokens) + max(output_tokens)) as padded
    from rows group by captioner, cell, shard, batch
)
select captioner, min(shard) as first, max(shard) as last, 1 - sum(used) / sum(padded) as share
from batches group by captioner, cell order by captioner, cell
