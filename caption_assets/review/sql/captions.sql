select images.rowid::integer as place, captions.rowid::integer as row,
    coalesce(score, 'nan')::float as score,
    memory.flag_bits(flags, $flags) | memory.flag_bits(pruned_flags, $flags)
        | if(captions.status = 'failed', 1 << (list_position($flags, 'failed') - 1), 0) as flags
from captions join images using (image_id)
where captioner = $name and captions.status != 'pending'
