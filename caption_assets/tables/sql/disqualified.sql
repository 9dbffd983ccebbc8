-- Why images have no row of one variant in `final`.
insert into disqualified
with pictures as (
    from images anti join (from final where variant = getvariable('variant')) using (image_id)
), replies as (from captions semi join pictures using (image_id)),
{candidates}
select getvariable('variant'), image_id, chosen_from, faults from candidates where len(faults) > 0
