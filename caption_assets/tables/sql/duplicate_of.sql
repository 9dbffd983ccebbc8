-- Fills in `images.duplicate_of` where the filter does not, by the filter's own query.
create temp table copies as
with pictures as (select *, false as passed_over from images where status = 'ok'),
similar_hashes as (from bookkeeping.similar_hashes)
from (
{duplicates}
);

update images set duplicate_of = null
where duplicate_of is not null and (image_id, shard) not in (select (image_id, shard) from copies);

update images set duplicate_of = copies.duplicate_of from copies
where images.image_id = copies.image_id and images.shard = copies.shard
    and images.duplicate_of is distinct from copies.duplicate_of;
