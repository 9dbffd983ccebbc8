-- All listed images in their seeded order, which `rowid` then counts. Stratified, labels take turns.
create table ranked as
select lot, image_id
from listed
order by
    row_number() over (partition by if($stratify, label, image_id::varchar) order by lot, image_id),
    lot,
    image_id
