-- All listed images in their seeded order, with the labels taking turns. `rowid` then counts them.
create table ranked as
select lot, image_id
from listed
order by row_number() over (partition by label order by lot, image_id), lot, image_id
