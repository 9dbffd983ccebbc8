-- Each text that competes in one variant, as it would be as the final caption.
with pictures as (from images), replies as (from captions),
{candidates}, stripped as (
    select *, final_text(caption, chosen_from) as short
    from candidates where caption is not null
)
select chosen_from, if(short = caption, caption, recased(caption, short)), raw_caption from stripped
