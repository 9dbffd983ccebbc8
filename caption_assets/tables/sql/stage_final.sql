-- Runs final.sql on just the images of `changed_ids`.
create temp table changed_images as from images semi join changed_ids using (image_id);
create temp table changed_captions as from captions semi join changed_ids using (image_id);

create temp table new_final_captions as
with images as (from changed_images), captions as (from changed_captions)
from (
{final}
);

create temp table old_final_captions as
select rowid as place, * from final_captions semi join changed_ids using (image_id);
