create temp table named as
select image_id, shard, key, original_name, content_hash,
    count(*) over (partition by stem) > 1 as shares_stem
from chosen join names using (image_id) order by shard;

create or replace temp table chosen as
select chosen.*, original_name from chosen join names using (image_id) order by shard;

drop table names
