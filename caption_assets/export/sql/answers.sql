select image_id, struct_pack(*columns(* exclude (image_id, key))) as "answers_{name}"
from "answers_{name}"
