-- Beside the image and the captioner, the fields of a `Claim`.
select image_id, captioner, claim, claim_start as start, claim_end as "end",
    sentence_start, sentence_end, support
from claims where image_id in (select unnest($ids::varchar[]))
order by claim_start, claim_end, claim
