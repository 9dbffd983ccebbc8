create temp table disqualified (variant varchar, image_id varchar, captioner varchar, flags varchar[])
