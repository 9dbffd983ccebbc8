-- Each variant's final captions.
select variant, count(*) as images, avg(len(string_split(trim(caption), ' '))) as words,
    string_agg(distinct chosen_from, ', ' order by chosen_from) as chosen_from
from final_variants group by variant order by variant != 'main', variant
