from bookkeeping.placed_images images left join (
    select * exclude (key, variant) from final_variants where variant = getvariable('name')
) using (image_id)
