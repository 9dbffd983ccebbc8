-- The states add up to `found`. Open images get cards.
with states as (
    select case
        when status = 'rejected' then 'rejected'
        when status != 'ok' then 'unread'
        when skipped is not null then skipped
        when caption is not null then 'corrected'
        else 'open'
    end as state
    from images left join (from edits where variant = 'main') using (image_id, content_hash)
)
select count(*) as found,
    count(*) filter (state = 'rejected') as rejected,
    count(*) filter (state = 'unread') as unread,
    count(*) filter (state = 'excluded') as excluded,
    count(*) filter (state = 'filter') as filtered,
    count(*) filter (state = 'corrected') as corrected,
    count(*) filter (state = 'open') as open,
    (select count(distinct image_id) from final_variants) as final,
    (select count(*) from duplicates) as duplicates
from states
