-- A claim has no key, so all those of an image are replaced if one of them differs.
create temp table old_claims as
from claims where image_id in (select image_id from old_images);

create temp table reclaimed as
select distinct image_id from (
    (from old_claims except all from new_claims) union all (from new_claims except all from old_claims)
);

delete from claims where image_id in (from reclaimed);
insert into claims from new_claims where image_id in (from reclaimed) order by rowid;
