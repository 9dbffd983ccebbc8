-- Of each group of duplicates, its best picture that has a caption.
create or replace temp table chosen as
select chosen.* from chosen left join duplicates using (image_id)
qualify row_number() over (
    partition by coalesce(duplicates.duplicate_of, image_id)
    order by width::bigint * height desc, source, chosen.key
) = 1
order by shard
