-- The changed shards' parts of the summaries. Each view `new_<part>` replaces those shards' rows of
-- `bookkeeping.<part>`, and quality.sql adds the parts up.
create temp view figures as
select
    image_id, shard, captioner, label, captions.status, score, seconds, caption, pruned,
    picture_hash(phash, content_hash) as picture,
    if(captions.status = 'ok', flags, null) as flags,
    counted, verifies,
    if(captions.status = 'ok', output_tokens, null) as tokens
from new_captions captions join new_images using (image_id) join counted_flags using (captioner);

create temp view new_sums as
select
    shard, captioner, label,
    count(*) as images,
    count(*) filter (status = 'ok') as ok,
    count(*) filter (status = 'failed') as failed,
    count(*) filter (status = 'pending') as pending,
    sum(word_count(caption))::bigint as words,
    sum(if(pruned is null, 0, word_count(caption) - word_count(pruned)))::bigint as pruned_words,
    count(*) filter (verifies and not list_contains(flags, 'unverified')) as verified,
    count(caption) as with_words,
    sum(tokens)::bigint as tokens, count(tokens) as with_tokens,
    sum(score) as score, count(score) as with_score,
    sum(seconds) as seconds, count(seconds) as with_seconds,
    count(*) filter (list_has_any(flags, counted) or pruned = '') as flagged,
    {flag_counts}
from figures group by shard, captioner, label order by shard;

-- An answer that is no final caption, or is JSON, may well be the same for many images.
create temp view new_texts as
select shard, text_hash(captioner, caption) as text, picture from figures
where status = 'ok' and not list_contains(flags, 'empty')
    and captioner in (select captioner from captioners where variant is not null and schema is null);

-- An id is a hash, so the ids below a bound are an even sample.
create temp view new_words as
select distinct shard, captioner, label, hash(trim(word, '.,;:!?"()*')) as word
from (
    select shard, captioner, label, unnest(words(caption)) as word
    from figures where image_id < getvariable('sample_below')
)
where word != '' order by shard;

create temp view new_openings as
select shard, captioner, array_to_string(words(left(caption, 80))[1:3], ' ') as opener,
    count(*) as captions
from figures where status = 'ok' group by all;

-- Between the captioners of one variant. A tie is half a win.
create temp view new_wins as
with scored as (
    select image_id, captioner, variant, score from new_captions join captioners using (captioner)
    where score is not null
)
select shard, a.captioner, b.captioner as against, count(*) as images,
    sum((sign(a.score - b.score) + 1) / 2) as wins
from scored a join scored b
    on a.image_id = b.image_id and a.variant = b.variant and a.captioner != b.captioner
join new_images on new_images.image_id = a.image_id
group by all;
