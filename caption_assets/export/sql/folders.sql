select distinct source, regexp_replace(key, '/?[^/]*$', '') from images where status = 'ok' order by all
