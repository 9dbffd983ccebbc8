-- The skipped images that the report shows. Their `duplicate_of` is a key, which a reader knows.
select images.* replace (
    left(images.source_text, 200) as source_text, left(images.metadata, 200) as metadata,
    kept.key as duplicate_of
)
from (from images where image_id in (select unnest($ids))) images
left join images kept on kept.image_id = images.duplicate_of
