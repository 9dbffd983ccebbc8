create table quality as
select
    captioner,
    count(image_id) as images,
    count(*) filter (status = 'ok') as ok,
    count(*) filter (status = 'failed') as failed,
    count(*) filter (status = 'pending') as pending,
    avg(len(regexp_extract_all(caption, '\S+'))) filter (status = 'ok') as mean_words,
    avg(output_tokens) filter (status = 'ok') as mean_tokens,
    avg(list_contains(flags, 'empty')::integer) filter (status = 'ok') as empty_rate,
    avg(list_contains(flags, 'truncated')::integer) filter (status = 'ok') as truncated_rate,
    avg(score) as mean_score,
    count(seconds) / nullif(sum(seconds), 0) as images_per_second
from captioners
left join captions using (captioner)
group by captioner, rank
order by rank;

-- The caption with the fewest flags; among equals, that of the captioner listed first.
create table final_captions as
select image_id, key, caption, captioner as chosen_from
from captions
join captioners using (captioner)
where status = 'ok' and not list_contains(flags, 'empty')
qualify row_number() over (partition by image_id order by len(flags), rank) = 1
order by key;
