-- Lists the images that have a `duplicate_of`. A copy is exact if the one that is kept, or a copy
-- before it, has the same bytes.
delete from duplicates;

insert into duplicates
select copy.image_id, copy.key, copy.duplicate_of,
    if(copy.content_hash = kept.content_hash or row_number() over same_bytes > 1, 'exact', 'near')
from (from images where duplicate_of is not null) copy
left join images kept on kept.image_id = copy.duplicate_of
window same_bytes as (partition by copy.content_hash order by copy.source, copy.key)
order by copy.duplicate_of, copy.key;
