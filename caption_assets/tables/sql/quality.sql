-- Adds up the shards' parts, which parts.sql makes. Distinct words do not add up, so they are
-- counted again for the shards and labels that have changed.
delete from bookkeeping.shard_vocabularies where shard in (from changed_shards);

insert into bookkeeping.shard_vocabularies
select captioner, shard, count(distinct word)
from bookkeeping.words semi join changed_shards using (shard) group by all;

create temp table changed_labels as
select label from old_images union select label from new_images;

delete from bookkeeping.label_vocabularies stored using changed_labels changed
where stored.label is not distinct from changed.label;

insert into bookkeeping.label_vocabularies
select captioner, words.label, count(distinct word) from bookkeeping.words
semi join changed_labels changed on words.label is not distinct from changed.label
group by all;

-- `level` is 3 for a captioner, 1 for its labels and 2 for its shards.
create temp table groups as
select
    grouping(label, shard) as level, captioner, label, shard,
    sum(images)::bigint as images,
    sum(ok)::bigint as ok,
    sum(failed)::bigint as failed,
    sum(pending)::bigint as pending,
    sum(words) / nullif(sum(with_words), 0) as mean_words,
    sum(tokens) / nullif(sum(with_tokens), 0) as mean_tokens,
    {flag_rates},
    sum(pruned_words) / nullif(sum(words), 0) as pruned_share,
    sum(score) / nullif(sum(with_score), 0) as mean_score,
    sum(with_seconds) / nullif(sum(seconds), 0) as images_per_second,
    sum(seconds) / 3600 as hours,
    sum(seconds) / 3600 * getvariable('price_per_hour')::double as cost
from bookkeeping.sums
group by grouping sets (captioner, (captioner, label), (captioner, shard));

create temp table vocabularies as
select 3 as level, captioner, count(distinct word) as vocabulary from bookkeeping.words group by all
union all by name select 1 as level, * from bookkeeping.label_vocabularies
union all by name select 2 as level, * from bookkeeping.shard_vocabularies;

create temp view summaries as
select groups.*, coalesce(vocabulary, 0) as vocabulary from groups left join vocabularies
on (groups.level, groups.captioner, groups.label, groups.shard) is not distinct from
    (vocabularies.level, vocabularies.captioner, vocabularies.label, vocabularies.shard);

create or replace table quality as
select captioner, * exclude (captioner, level, label, shard, rank) replace (
    coalesce(images, 0) as images, coalesce(ok, 0) as ok, coalesce(failed, 0) as failed,
    coalesce(pending, 0) as pending
)
from (select captioner, rank from captioners)
left join (from summaries where level = 3) using (captioner)
order by rank;

create or replace table quality_by_label as
select * exclude (level, shard) from summaries where level = 1 order by captioner, label;

create or replace table quality_by_shard as
select * exclude (level, label) from summaries where level = 2 order by captioner, shard;

create or replace table openers as
with counted as (
    select captioner, opener, sum(captions)::bigint as captions from bookkeeping.openings
    group by captioner, opener
), commonest as (
    select captioner,
        unnest(min_by(struct_pack(opener, captions), (-captions, opener), 20), recursive := true)
    from counted group by captioner
)
select captioner, opener, captions, captions / ok as share
from commonest join quality using (captioner)
order by captioner, captions desc, opener;

-- The interval is Wilson's, at 95%.
create or replace table win_rates as
with pairs as (
    select captioner, against, sum(images)::bigint as images, sum(wins) / sum(images) as win_rate
    from bookkeeping.wins group by captioner, against
), widths as (
    select *, 1.96 ** 2 / images as pull,
        1.96 * sqrt(win_rate * (1 - win_rate) / images + 1.96 ** 2 / (4 * images ** 2)) as width
    from pairs
)
select captioner, against, images, win_rate,
    (win_rate + pull / 2 - width) / (1 + pull) as low,
    (win_rate + pull / 2 + width) / (1 + pull) as high
from widths order by captioner, against;
