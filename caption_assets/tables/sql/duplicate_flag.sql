-- The flag `duplicate`: one text on many different pictures. Among millions, a short true one recurs
-- by chance. Only the captions whose text has crossed the limit, either way, are written.
set variable many = (select greatest(getvariable('duplicate_images'), count(*) // 5000) from images);

create temp table new_repeated_texts as
select text from bookkeeping.texts left join bookkeeping.similar_hashes on picture = phash
where text in (select text from bookkeeping.texts group by all having count(*) >= getvariable('many'))
group by text having count(distinct coalesce(root, picture)) >= getvariable('many');

-- `change` is 1 where the flag is gained, and -1 where it is lost.
create temp table crossed as
select text, sum(change)::integer as change from (
    select text, 1 as change from new_repeated_texts
    union all select text, -1 from bookkeeping.repeated_texts
) group by text having sum(change) != 0;

delete from bookkeeping.repeated_texts;
insert into bookkeeping.repeated_texts from new_repeated_texts;

create temp table reflagged as
select image_id, captioner, change, list_filter(flags, lambda flag: flag != 'duplicate') as others
from captions join crossed on text = text_hash(captioner, caption) where status = 'ok';

update captions set flags = if(change > 0, list_append(others, 'duplicate'), others)
from reflagged where captions.image_id = reflagged.image_id and captions.captioner = reflagged.captioner;

insert into changed_ids select image_id, 'captions' from reflagged;

-- Corrections to the shards' sums, which go when a shard is next counted.
insert into bookkeeping.sums by name
select shard, captioner, label, sum(change) as duplicate,
    sum(if(list_contains(counted, 'duplicate') and not list_has_any(others, counted), change, 0))
        as flagged
from reflagged join images using (image_id) join counted_flags using (captioner) group by all;
