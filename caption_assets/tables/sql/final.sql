-- Each image's edit, else its best caption, else its source text. Only `export` sets the
-- variables `captioner` and `keep_flagged`.
with valid_edits as (
    select edits.* from edits join images using (image_id, content_hash) where status = 'ok'
), candidates as (
    select image_id, caption, 'edit' as chosen_from, null::double as score, []::varchar[] as flags,
        (0, 0, 0.0::double, 0) as place
    from valid_edits where caption is not null
    union all
    select image_id, caption, captioner, score, flags,
        (if(len(flags) = 0, 1, 3), len(flags), -coalesce(score, -2), if(subset is null, rank, -rank))
    from captions join captioners using (captioner)
    where status = 'ok' and captioner = coalesce(getvariable('captioner'), captioner)
        and (len(flags) = 0 or (getvariable('keep_flagged') and not list_contains(flags, 'empty')))
    union all
    select image_id, source_text, 'source_text', source_score, [], (2, 0, 0, 0)
    from images
    where getvariable('use_source_text') and getvariable('captioner') is null and status = 'ok'
        and regexp_matches(source_text, '\S')
        and coalesce(source_score >= getvariable('mismatch_below'), true)
), chosen as (
    select distinct on (image_id) * from candidates
    where image_id not in (select image_id from valid_edits where exclude)
    order by image_id, place
), stripped as (
    select *, if(place[1] in (1, 3) and getvariable('strip_openers'), regexp_replace(caption,
        '^\s*(?:(?:the|this) (?:image|picture|photo(?:graph)?) '
        || '(?:shows|depicts|features|displays|presents|captures|showcases|portrays|contains|is of)'
        || '(?: off| that)?:?|(?:this|the image|it) is an? (?:image|picture|photo(?:graph)?) of'
        || '|in (?:the|this) (?:image|picture|photo(?:graph)?)'
        || '(?:,? (?:we|i|you) can see(?: that)?|,? there (?:is|are)|,)|caption:)\s+(\S)',
        '\1', 'i'), caption) as short
    from chosen
)
select image_id, key, if(short = caption, caption, upper(short[1]) || short[2:]) as caption,
    chosen_from, caption as raw_caption, score, flags
from stripped join images using (image_id)
order by key
