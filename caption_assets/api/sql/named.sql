select image_id, source, key, content_hash from images
where status = 'ok' and (image_id in (select unnest($ids)) or key in (select unnest($keys)))
