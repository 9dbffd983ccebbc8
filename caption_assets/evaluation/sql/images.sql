select image_id, source, key, source_text, metadata::varchar as metadata
from images semi join drawn using (image_id)
order by source, key
