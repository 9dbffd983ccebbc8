select images.rowid::integer as place, finals.rowid::integer as row,
    coalesce(score, 'nan')::float as score, memory.flag_bits(flags, $flags) as flags
from {table} finals join images using (image_id)
where {variant} = $name
