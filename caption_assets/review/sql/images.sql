-- What filters need of each image, in the order of their names. The lists give each text its code.
select rowid::integer as place, ('0x' || image_id[:16])::ubigint as id,
    list_position($states, if(status = 'ok', coalesce(skipped, 'ok'), status))::tinyint - 1 as state,
    coalesce(('0x' || duplicate_of[:16])::ubigint, 0) as duplicate_of,
    if(source_flags is null, 0,
        memory.flag_bits(list_concat(source_flags, source_pruned_flags), $flags)) as flags
from images order by source, key
