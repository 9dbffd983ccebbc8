-- What final.sql needs to run on just the images of `changed_ids`, and the rows that it replaces.
create temp table changed_images as from images semi join changed_ids using (image_id);
create temp table changed_captions as from captions semi join changed_ids using (image_id);

create temp table new_final_captions as from final_captions limit 0;
create temp table old_final_captions as
select rowid as place, * from final_captions semi join changed_ids using (image_id);

create temp table new_other_variants as from bookkeeping.other_variants limit 0;
create temp table old_other_variants as
select rowid as place, * from bookkeeping.other_variants semi join changed_ids using (image_id);
