-- Groups are formed of all images, so that --where moves none to another split.
create temp table members as
select image_id, coalesce(duplicates.duplicate_of, image_id) as group_id, content_hash, time, given
from images left join duplicates using (image_id) left join arrivals using (shard)
left join found on found.source = images.source and folder = regexp_replace(images.key, '/?[^/]*$', '')
where status = 'ok';

-- A group is drawn by its oldest picture, so a copy that is added later moves no image. If the
-- sources have it in several splits, it goes where it must not be trained on.
create temp table groups as
select group_id, min_by(content_hash, (time, content_hash)) as picture,
    max_by(given, (given = 'test', given = 'val', given))
        filter (getvariable('from_sources') and given != 'train') as held_out
from members group by group_id;

-- Each split draws by itself among the groups that those before it leave, which are `rest` of all.
-- It takes those whose `lot` is under its share, so a larger share only adds to it.
create temp view draws as
select group_id, name, place, share,
    rest * ('0x' || md5(concat_ws(' ', getvariable('seed'), name, picture))[:12])::ubigint / 16 ** 12 as lot
from groups cross join shares where held_out is null;

create or replace temp table chosen as
with drawn as (select group_id, min_by(name, place) as name from draws where lot < share group by all)
select chosen.*, coalesce(held_out, drawn.name, 'train') as split
from chosen join members using (image_id) join groups using (group_id) left join drawn using (group_id)
order by shard
