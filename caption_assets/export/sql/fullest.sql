-- For each column that may be null or empty, an image that fills it, and with it the most others.
with counted as (
    select *, len(json_keys(metadata)) as keys,
        ((label is not null)::integer + (source_text is not null)::integer
            + (score is not null)::integer + sign(len(flags)), keys, image_id) as fullness
    from chosen where split is not distinct from $split
)
select
    max_by(image_id, fullness) filter (label is not null),
    max_by(image_id, fullness) filter (source_text is not null),
    max_by(image_id, fullness) filter (score is not null),
    max_by(image_id, fullness) filter (len(flags) > 0),
    max_by(image_id, (keys, fullness))
from counted
