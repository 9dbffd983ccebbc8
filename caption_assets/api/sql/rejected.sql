select left(key, 300) as key, left(error, 300) as error
from images where status = 'rejected' order by key limit 200
