-- The tables as they will be once they have the edits that the overlay holds.
create or replace view images as
select old.* replace (if(new.image_id is null, old.skipped, new.skipped) as skipped)
from stored.images old left join bookkeeping.new_images new on old.rowid = new.place;

create or replace view edits as
from stored.edits anti join bookkeeping.new_images using (image_id)
union all by name select * exclude (place) from bookkeeping.new_edits;

create or replace view final_captions as
from stored.final_captions anti join bookkeeping.new_images using (image_id)
union all by name select * exclude (place, variant) from bookkeeping.new_finals where variant = 'main';

create or replace view final_variants as
from stored.final_variants anti join bookkeeping.new_images using (image_id)
union all by name select * exclude (place) from bookkeeping.new_finals;

create or replace view bookkeeping.placed_images as
select old.rowid as place,
    old.* replace (if(new.image_id is null, old.skipped, new.skipped) as skipped)
from stored.images old left join bookkeeping.new_images new on old.rowid = new.place;
