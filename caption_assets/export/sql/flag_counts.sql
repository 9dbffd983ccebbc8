-- How many images each flag helps to keep from a final caption, and whose captions it is on.
select flag, count(distinct image_id) as images, list(distinct captioner)
from (
    select image_id, captioner, unnest(flags) as flag
    from disqualified join left_out using (image_id) where reason = 'flagged' and variant = $variant
)
group by flag order by images desc, flag
