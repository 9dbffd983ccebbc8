select left(regexp_replace(error, '[0-9][0-9,.]*', 'N', 'g'), 200) as reason, count(*) as images
from images where status = 'rejected'
group by all order by 2 desc limit 12
