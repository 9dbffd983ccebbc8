-- A claim has no key, so all those of an image are replaced if one of them differs. The old ones are
-- found in two steps, so that only the ids of the other rows are read.
create temp table claim_places as
select rowid as place, image_id from claims where image_id in (select image_id from old_images);
create temp table old_claims as from claims where rowid in (select place from claim_places);

create temp table other_claims as
select distinct image_id from (
    (from old_claims except all from new_claims) union all (from new_claims except all from old_claims)
);

delete from claims where rowid in (select place from claim_places semi join other_claims using (image_id));
insert into claims from new_claims where image_id in (from other_claims) order by rowid;
