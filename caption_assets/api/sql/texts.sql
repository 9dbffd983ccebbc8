select image_id, captioner, variant, captioner = chosen_from as is_final,
    left(coalesce(caption, error), 2001) as caption, status, flags, score,
    left(prompt, 500) as prompt, left(reply, 2001) as reply
from captions join captioners using (captioner)
left join (select image_id, variant, chosen_from from final_variants) using (image_id, variant)
where image_id in (select unnest($ids)) and status != 'pending'
order by rank
