-- The ok images whose `image_id` or `key` is one of these names.
select image_id, source, key, content_hash, shard, skipped from images
where status = 'ok' and {column} in (select unnest($names))
