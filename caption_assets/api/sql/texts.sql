select image_id, captioner, left(coalesce(caption, error), 2001) as caption, status, flags, score,
    left(prompt, 500) as prompt, left(reply, 2001) as reply
from captions join captioners using (captioner)
where image_id in (select unnest($ids)) and status != 'pending'
order by rank
