-- The images that the table `final` lacks, each with the reason.
create or replace temp table left_out as
select image_id, case
    when status != 'ok' then status
    when skipped is not null then skipped
    when image_id in (select image_id from disqualified) then 'flagged'
    else 'uncaptioned' end as reason
from images where image_id not in (select image_id from final)
