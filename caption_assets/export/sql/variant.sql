select image_id, caption as "caption_{name}", chosen_from as "chosen_from_{name}",
    score as "score_{name}", flags as "flags_{name}"
from final where variant = '{name}'
