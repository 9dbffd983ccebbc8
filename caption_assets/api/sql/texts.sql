select image_id, captioner, variant, captioner = chosen_from as is_final,
    left(coalesce(caption, error), 2001) as caption, status, score,
    left(prompt, 500) as prompt, left(reply, 2001) as reply, left(pruned, 2001) as pruned,
    list_concat(flags, list_filter(pruned_flags, lambda flag: not list_contains(flags, flag))) as flags
from captions join captioners using (captioner)
left join (select image_id, variant, chosen_from from final_variants) using (image_id, variant)
where image_id in (select unnest($ids)) and status != 'pending'
order by rank
