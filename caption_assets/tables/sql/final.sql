-- Each image's edit, else its best caption, else its source text, in one variant. Only `export`
-- sets `keep_flagged`.
insert into {table}
with pictures as not materialized (from {prefix}images),
replies as not materialized (from {prefix}captions),
{candidates}, chosen as (
    select distinct on (image_id) image_id, caption, chosen_from, raw_caption, score, flags
    from candidates
    where caption is not null
        and (len(faults) = 0 or (getvariable('keep_flagged') and not list_contains(flags, 'empty')))
    order by image_id, (
        case when chosen_from = 'edit' then 0 when len(faults) > 0 then 3
            when chosen_from = 'source_text' then 2 else 1 end,
        len(faults), len(flags), -coalesce(score, -2), rank
    )
), stripped as (
    -- Without rules, an opener changes no choice, so only the chosen lose theirs.
    select *, final_text(caption, chosen_from) as short
    from chosen
), finals as (
    select * replace (if(short = caption, caption, recased(caption, short)) as caption),
        getvariable('variant') as variant
    from stripped
)
select {columns} from finals join pictures using (image_id)
order by key, image_id
