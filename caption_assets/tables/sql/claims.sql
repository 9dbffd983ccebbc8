-- One shard's rows of `claims`, from `texts` that each have a list of them.
select image_id, captioner, text[claim.sentence_start + 1:claim.sentence_end] as sentence,
    claim.claim as claim, claim.support::double as support,
    claim.start as claim_start, claim."end" as claim_end,
    claim.sentence_start as sentence_start, claim.sentence_end as sentence_end
from (select image_id, captioner, text, unnest(claims) as claim from texts)
