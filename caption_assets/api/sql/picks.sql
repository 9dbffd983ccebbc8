-- The images that get a card, each with why. The three kinds take turns, so a cut keeps all three.
-- Where they overlap, other images fill the page, captioned ones first.
with open as (
    select image_id from images
    anti join (from edits where caption is not null and variant = 'main') using (image_id, content_hash)
    where status = 'ok' and skipped is null
), per_variant as (
    -- Only the captioners of one variant are asked the same, and so can disagree.
    select image_id, max(len(flags) + (status = 'failed')::integer) as faults, min(score) as low,
        max(score) - min(score) as gap, count(distinct caption) as texts,
        -- With no scores: the share of the words that the first and the last text do not share.
        min(caption) as one, max(caption) as other
    from captions join captioners using (captioner) semi join open using (image_id)
    where status != 'pending'
    group by image_id, variant, if(variant is null, captioner, null)
), measured as (
    select image_id, max(faults) as faults, min(low) as low, max(if(texts < 2, null, coalesce(gap, 1 -
        len(list_intersect(string_split(lower(one), ' '), string_split(lower(other), ' ')))
        / greatest(len(string_split(one, ' ')), len(string_split(other, ' ')))))) as gap
    from per_variant group by image_id
), worst as (
    from measured where faults > 0 or low is not null order by faults > 0 desc, low, faults desc, image_id limit $each
), apart as (
    from measured where gap > 0 order by gap desc, image_id limit $each
), sample as (
    select image_id, faults is null as uncaptioned from open left join measured using (image_id)
    order by uncaptioned, image_id limit 3 * $each
), picks as (
    select image_id, 'worst' as kind, row_number() over (order by faults > 0 desc, low, faults desc, image_id) as place from worst
    union all select image_id, 'apart', row_number() over (order by gap desc, image_id) from apart
    union all select image_id, if(place <= $each, 'sample', 'other'), place
    from (select image_id, row_number() over (order by uncaptioned, image_id) as place from sample)
)
select image_id, source, images.key, shard, label, content_hash, left(source_text, 2001) as source_text,
    source_score, left(source_pruned, 2001) as source_pruned,
    if(source_pruned = '', source_pruned_flags, source_flags) as source_flags, chosen_from, places
from (select image_id, json_group_object(kind, place) as places, min(place) as first from picks group by all)
join images using (image_id) left join final_captions using (image_id)
order by first, image_id limit 3 * $each
