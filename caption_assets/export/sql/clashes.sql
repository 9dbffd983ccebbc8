-- The paths that two images need, as a file or as a folder of files.
with recursive folders as (
    select regexp_replace(folded, '/?[^/]*$', '') as folded, min(key) as key from files group by all
    union
    select regexp_replace(folded, '/?[^/]*$', ''), key from folders where folded != ''
), needs as (
    from files
    union all by name
    select folded, min(key) as key from folders semi join files using (folded) group by all
)
select min(path), min(key, 2), count(distinct path), count(*) over ()
from needs group by folded having count(*) > 1 order by folded
