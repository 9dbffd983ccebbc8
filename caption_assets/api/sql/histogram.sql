-- $bins bins of each prose captioner's words or scores. The last takes the longest hundredth.
with measured as (
    select captioner, if($scores, score, len(string_split(trim(caption), ' '))) as value
    from captions join captioners using (captioner)
    where status = 'ok' and schema is null and value is not null
), span as (
    select if($scores, floor(min(value) * 50) / 50, 0) as low,
        if($scores, greatest(max(value) - low, 0.02) / $bins, ceil((approx_quantile(value, 0.99) + 1) / $bins)) as step
    from measured
)
select captioner, least(floor((value - low) / step), $bins - 1)::integer as bin, low, step, count(*) as count
from measured, span group by all
