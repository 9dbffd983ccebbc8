select images.rowid as place from edits join images using (image_id, content_hash)
where caption is not null and variant = $name
