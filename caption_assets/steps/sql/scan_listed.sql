insert into listed
select
    $source, position, image_id,
    digest(locator, signature, label, source_text, metadata, error),
    file_size(signature),
    if(lot is null, null, label), lot
from batch
