-- For a full build, what stage_shards.sql makes for an update: every row is new.
create temp view new_images as from images;
create temp view new_captions as from captions;
create temp view old_images as from images limit 0;
create temp view changed_pictures as from images where status = 'ok';
