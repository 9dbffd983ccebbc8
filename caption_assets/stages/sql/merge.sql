-- One shard's merged file: a row for each ok image and captioner, whether it has a caption or not.
select
    images.image_id, source, key, shard, label, source_text, width, height, images.content_hash,
    metadata,
    captioners.captioner,
    coalesce(results.status, 'pending') as status,
    caption, results.error, prompt, finish_reason, prompt_tokens, output_tokens, fingerprint,
    list_filter([
        case when results.status = 'ok' and not regexp_matches(coalesce(caption, ''), '\S')
            then 'empty' end,
        case when finish_reason = 'length' then 'truncated' end
    ], lambda flag: flag is not null) as flags,
    null::double as score,
    seconds
from images
cross join captioners
left join results
    on results.image_id = images.image_id
    and results.content_hash = images.content_hash
    and results.captioner = captioners.captioner
where images.status = 'ok'
order by key, captioners.rank
