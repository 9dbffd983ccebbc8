insert into known
select
    position, shard, image_id,
    if(pending, null, digest(locator, signature, label, source_text, metadata, error)),
    file_size(signature),
    unopened_size
from batch
