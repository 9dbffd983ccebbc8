-- `known` has the images with references or boxes, and `wanted` those that meet --where. An image
-- that no captioner has reached is counted, and not drawn. md5 is the same in every DuckDB.
create temp table eligible as
select image_id, bool_or(captions.status != 'pending') as reached
from captions join images using (image_id)
semi join known using (image_id) semi join wanted using (image_id)
where skipped is null and list_contains(getvariable('captioners'), captioner)
group by image_id;

create temp table drawn as
select image_id from eligible where reached
order by md5(getvariable('sample_seed')::varchar || image_id) limit getvariable('sample_size');
