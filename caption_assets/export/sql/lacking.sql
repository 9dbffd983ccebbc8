select count(distinct image_id) from final semi join left_out using (image_id)
