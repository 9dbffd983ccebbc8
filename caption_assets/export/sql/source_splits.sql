-- The splits that the sources give the chosen images, and how many a duplicate takes out of theirs.
select list(distinct given order by given) filter (given is not null),
    count(*) filter (held_out != coalesce(given, 'train'))
from members join groups using (group_id) semi join chosen using (image_id)
