-- Lists again the groups of copies that have gained or lost a picture. `new_similar_hashes` maps
-- each perceptual hash that has a near one to the least of its group.
create temp table changed_groups as
with regrouped as (
    (from bookkeeping.similar_hashes except from new_similar_hashes)
    union (from new_similar_hashes except from bookkeeping.similar_hashes)
), hashes as (
    select picture_hash(phash, content_hash) as phash from changed_pictures
    union all select unnest([phash, root]) from regrouped
)
select distinct coalesce(root, phash) as group_id
from hashes left join new_similar_hashes using (phash);

delete from bookkeeping.similar_hashes;
insert into bookkeeping.similar_hashes from new_similar_hashes;

create temp view members as
from (
    select image_id, source, key, content_hash, width::bigint * height as pixels,
        coalesce(root, picture_hash(phash, content_hash)) as group_id
    from images left join bookkeeping.similar_hashes using (phash) where status = 'ok'
) semi join changed_groups using (group_id);

delete from duplicates where image_id in (
    select image_id from members union all select image_id from changed_pictures
);

insert into duplicates
with crowded as (
    from members where group_id in (select group_id from members group by all having count(*) > 1)
)
select image_id, key, first(image_id) over best as duplicate_of,
    if(count(*) over (partition by content_hash order by source, key) > 1, 'exact', 'near') as kind
from crowded
window best as (partition by group_id order by pixels desc, source, key)
qualify row_number() over best > 1
order by duplicate_of, key;
