select image_id, variant, caption, score from final_variants semi join drawn using (image_id)
