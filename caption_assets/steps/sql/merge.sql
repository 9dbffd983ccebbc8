-- One shard's rows: one for each ok image and captioner, whether it has a caption or not. A
-- skipped image has only the captions that were made before.
select
    images.image_id, source, key, shard, label, source_text, width, height, images.content_hash,
    metadata, phash, source_score, skipped, sharpness, brightness, entropy,
    captioners.captioner,
    coalesce(results.status, 'pending') as status,
    caption, results.error, prompt, finish_reason, prompt_tokens, output_tokens, fingerprint,
    -- A store may have the score of the whole reply only. It stands in, so that no model is needed.
    scores.scores[coalesce(
        list_position(scores.text_ids, md5(caption)),
        if(caption != '', list_position(scores.text_ids, md5(reply)), null)
    )]::double as score,
    seconds, wait_seconds, engine, reply
from images
cross join captioners
left join results
    on results.image_id = images.image_id
    and results.content_hash = images.content_hash
    and results.captioner = captioners.captioner
left join scores on scores.image_id = images.image_id
where images.status = 'ok' and (ids is null or list_contains(ids, images.image_id))
    and (skipped is null or results.status = 'ok')
order by key, captioners.rank
