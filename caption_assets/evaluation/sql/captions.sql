select image_id, captioner, status, caption, pruned, prompt, flags, score
from captions semi join drawn using (image_id)
