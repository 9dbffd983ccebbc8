-- The most flagged labels. A label with few images needs a higher rate.
select left(label, 100) as label, captioner, images, flagged_rate, mean_score
from quality_by_label where label is not null and flagged_rate > 0
order by flagged_rate * ok / (ok + 5) desc, mean_score, label limit 10
