-- With no scores, disagreement is the share of words that the first and the last text do not share.
with texts as (
    select image_id, string_split(lower(min(caption)), ' ') as one,
        string_split(lower(max(caption)), ' ') as other
    from captions where status = 'ok' and list_contains($captioners, captioner)
    group by image_id having count(*) > 1
)
select images.rowid as place,
    1 - len(list_intersect(one, other)) / len(list_distinct(list_concat(one, other))) as gap
from texts join images using (image_id)
