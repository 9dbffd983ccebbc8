-- The images that a list may mean, as their file names are among its `leaves`.
with named as (
    select image_id, source, key, lower(nfc_normalize(string_split(key, '/')[-1])) as leaf
    from images
), wanted as (select lower(nfc_normalize(leaf)) from leaves)
select image_id, source, key from named
where leaf in (from wanted) or regexp_replace(leaf, '\.[^.]*$', '') in (from wanted)
order by source, key
