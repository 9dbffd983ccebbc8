-- `new_images` and `new_captions` hold the store's rows of `changed_shards`. This finds the rows
-- that they replace, each with its `place` in its table.
create temp table old_images as
select rowid as place, * from images semi join changed_shards using (shard);

-- In two steps, so that only the ids of the other rows are read.
create temp table places as
select rowid as place from captions where image_id in (select image_id from old_images);
create temp table old_captions as
select rowid as place, * from captions where rowid in (from places);

-- The store lacks this flag, and without it a row that is the same would seem to have changed.
update new_captions set flags = list_append(flags, 'duplicate')
where status = 'ok' and text_hash(captioner, caption) in (from bookkeeping.repeated_texts);

-- The store lacks this column too, unless the filter finds duplicates.
update new_images set duplicate_of = old_images.duplicate_of from old_images
where new_images.image_id = old_images.image_id and not getvariable('filter_finds_duplicates');

create temp table changed_pictures as
with old as (
    select image_id, content_hash, phash, width, height from old_images where status = 'ok'
), new as (
    select image_id, content_hash, phash, width, height from new_images where status = 'ok'
)
(from old except from new) union (from new except from old);
