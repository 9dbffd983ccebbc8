-- The skipped images that the report shows, each with the key of the copy that is kept.
select images.* exclude (metadata, source_text), left(images.source_text, 200) as source_text,
    kept.key as kept
from (from images where image_id in (select unnest($ids))) images
left join (select image_id as duplicate_of, key from images) kept using (duplicate_of)
