-- An image for each pattern of which of these values are neither null nor empty.
select [coalesce(text != '[]', false) for text in [{values}]] as filled,
    max_by(image_id, (len(json_keys(metadata)), image_id))
from chosen where split is not distinct from $split
group by filled order by count(*) desc, filled limit 10000
