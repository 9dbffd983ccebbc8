-- Whether anything has changed that the summaries count. Edits and `skipped` are not among that.
with old as (select * exclude (place, skipped) from old_images),
new as (select * exclude (skipped) from new_images)
select exists (from changed_ids where changed_in = 'captions')
    or exists ((from old except from new) union all (from new except from old))
