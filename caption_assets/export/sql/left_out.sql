-- The images that the table `final` lacks in a variant, each with the reason. A captioner has no
-- row for an image that it was not to be asked about.
create or replace temp table left_out as
select image_id, case
    when status != 'ok' then status
    when skipped is not null then skipped
    when image_id in (select image_id from disqualified where variant = $variant) then 'flagged'
    when $elsewhere then 'elsewhere'
    when len($asking::varchar[]) > 0 and image_id not in (
        select image_id from captions where list_contains($asking::varchar[], captioner)
    ) then 'unasked'
    else 'uncaptioned' end as reason
from images where image_id not in (select image_id from final where variant = $variant)
