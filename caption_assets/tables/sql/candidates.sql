-- The texts that compete in one variant, each as pruning and its rules leave it. `faults` are the
-- flags that disqualify it. final.py sets the variables; the caller defines `pictures` and `replies`.
eligible as not materialized (
    select image_id, content_hash, source_text, source_score, source_flags, source_pruned,
        source_pruned_flags
    from pictures
    where status = 'ok' and skipped is null
), texts as (
    select image_id, caption, 'edit' as chosen_from, null::double as score, []::varchar[] as flags,
        0 as rank, null::varchar as pruned, null::varchar[] as pruned_flags
    from edits semi join eligible using (image_id, content_hash)
    where getvariable('use_edits') and variant = getvariable('variant') and caption is not null
    union all
    select image_id, caption, captioner, score, flags, if(subset is null, rank, -rank),
        pruned, pruned_flags
    from replies join captioners using (captioner)
    anti join (from pictures where skipped is not null) using (image_id)
    where status = 'ok' and list_contains(getvariable('competitors'), captioner)
    union all
    select image_id, source_text, 'source_text', source_score, source_flags, 0,
        source_pruned, source_pruned_flags
    from eligible
    where getvariable('use_source_text') and regexp_matches(source_text, '\S')
        and coalesce(source_score >= getvariable('mismatch_below'), true)
), pruned_texts as (
    -- A text of which nothing is left stays whole, for `keep_flagged`. It is flagged `pruned_away`.
    select image_id, coalesce(nullif(pruned, ''), caption) as caption, caption as raw_caption,
        chosen_from, score, rank,
        if(pruned is null, flags,
            list_concat(pruned_flags, list_filter(flags, lambda flag: flag = 'duplicate'))
        ) as flags
    from texts
), ruled as (
    select * exclude (flags), if(getvariable('rewrites'),
        apply_rules(getvariable('variant'), coalesce(if(chosen_from in ('edit', 'source_text'), caption,
            recased(caption, if(getvariable('strip_openers'), without_opener(caption), caption))
        ), ''), flags),
        struct_pack(caption, flags)
    ) as result
    from pruned_texts
), candidates as (
    select image_id, result.caption as caption, chosen_from, raw_caption, score,
        result.flags as flags, rank,
        if(chosen_from = 'edit' or len(result.flags) = 0, [], list_filter(result.flags,
            lambda flag: result.caption is null or list_contains(getvariable('disqualifying'), flag)
        )) as faults
    from ruled
)
