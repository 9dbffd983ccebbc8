-- `alike` maps a picture's hash to that of its group, where the two differ.
create temp view pictures as
select image_id, source, key, content_hash, width::bigint * height as pixels,
    coalesce(alike.root::varchar, phash::varchar, content_hash) as group_id
from images left join alike using (phash) where status = 'ok';

-- One text on many different pictures. Among millions, a short true one recurs by chance.
set variable many = (select greatest(getvariable('duplicate_images'), count(*) // 5000) from images);
update captions set flags = list_append(flags, 'duplicate')
where (captioner, hash(lower(caption))) in (
    select (captioner, hash(lower(caption))) from captions join pictures using (image_id)
    where (captioner, hash(lower(caption))) in (
        select (captioner, hash(lower(caption))) from captions
        where status = 'ok' and not list_contains(flags, 'empty')
        group by all having count(*) >= getvariable('many')
    )
    group by all having count(distinct group_id) >= getvariable('many')
);

create temp macro words(text) as string_split(lower(replace(text, e'\n', ' ')), ' ');
create temp macro flag_rate(flags, name) as avg(list_contains(flags, name)::integer);

create temp view figures as
select
    image_id, captioner, label, shard, captions.status, score, seconds, caption,
    if(captions.status = 'ok', flags, null) as flags,
    if(captions.status = 'ok', output_tokens, null) as tokens
from captions join images using (image_id);

-- `level` is 3 for a captioner, 1 for its labels and 2 for its shards.
create temp table groups as
select
    grouping(label, shard) as level, captioner, label, shard,
    count(*) as images,
    count(*) filter (status = 'ok') as ok,
    count(*) filter (status = 'failed') as failed,
    count(*) filter (status = 'pending') as pending,
    avg(len(list_filter(words(caption), lambda word: word != ''))) as mean_words,
    avg(tokens) as mean_tokens,
    avg((len(flags) > 0)::integer) as flagged_rate,
    {flag_rates},
    avg(score) as mean_score,
    count(seconds) / nullif(sum(seconds), 0) as images_per_second,
    sum(seconds) / 3600 as hours,
    sum(seconds) / 3600 * getvariable('price_per_hour')::double as cost
from figures
group by grouping sets (captioner, (captioner, label), (captioner, shard));

-- Of about 100,000 images at most. An id is a hash, so its start draws an even sample.
set variable drawn = (select printf('%06x', (16777215 * least(1, 1e5 / greatest(1, count(*))))::integer) || 'g' from images);
create temp table vocabularies as
select grouping(label, shard) as level, captioner, label, shard, count(distinct word) as vocabulary
from (
    select distinct captioner, label, shard, hash(trim(word, '.,;:!?"()*')) as word
    from (select captioner, label, shard, unnest(words(caption)) as word from figures where image_id < getvariable('drawn'))
    where word != ''
)
group by grouping sets (captioner, (captioner, label), (captioner, shard));

create temp view summaries as
select groups.*, coalesce(vocabulary, 0) as vocabulary from groups left join vocabularies
on (groups.level, groups.captioner, groups.label, groups.shard) is not distinct from
    (vocabularies.level, vocabularies.captioner, vocabularies.label, vocabularies.shard);

create table quality as
select captioner, * exclude (captioner, level, label, shard, rank, model, version, subset) replace (
    coalesce(images, 0) as images, coalesce(ok, 0) as ok, coalesce(failed, 0) as failed,
    coalesce(pending, 0) as pending
)
from captioners left join (from summaries where level = 3) using (captioner)
order by rank;

create table quality_by_label as
select * exclude (level, shard) from summaries where level = 1 order by captioner, label;

create table quality_by_shard as
select * exclude (level, label) from summaries where level = 2 order by captioner, shard;

create table openers as
select captioner, opener, count(*) as captions, count(*) / any_value(ok) as share
from (
    select captioner, array_to_string(words(left(caption, 80))[1:3], ' ') as opener
    from captions where status = 'ok'
) join quality using (captioner)
group by captioner, opener
qualify row_number() over (partition by captioner order by count(*) desc, opener) <= 20
order by captioner, captions desc, opener;

-- A tie is half a win. The interval is Wilson's, at 95%.
create table win_rates as
with scored as (select image_id, captioner, score from captions where score is not null),
pairs as (
    select a.captioner, b.captioner as against, count(*) as images,
        avg((sign(a.score - b.score) + 1) / 2) as win_rate
    from scored a join scored b on a.image_id = b.image_id and a.captioner != b.captioner
    group by all
), widths as (
    select *, 1.96 ** 2 / images as pull,
        1.96 * sqrt(win_rate * (1 - win_rate) / images + 1.96 ** 2 / (4 * images ** 2)) as width
    from pairs
)
select captioner, against, images, win_rate,
    (win_rate + pull / 2 - width) / (1 + pull) as low,
    (win_rate + pull / 2 + width) / (1 + pull) as high
from widths order by captioner, against;

create table duplicates as
with crowded as (
    from pictures where group_id in (select group_id from pictures group by all having count(*) > 1)
)
select image_id, key, first(image_id) over best as duplicate_of,
    if(count(*) over (partition by content_hash order by source, key) > 1, 'exact', 'near') as kind
from crowded
window best as (partition by group_id order by pixels desc, source, key)
qualify row_number() over best > 1
order by duplicate_of, key;
