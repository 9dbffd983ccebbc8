"""Small random checkpoints in the real repositories' layout."""

import json
import shutil
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from caption_assets.bench.random_model import save_random_model
from caption_assets_tests.support import published

_TWO = {"num_hidden_layers": 2, "intermediate_size": 64}
_TEXT = {**_TWO, "rope_theta": 130_000, "max_position_embeddings": 2048}
SMOLVLM = {
    "family": "smolvlm",
    "vision": {
        **_TWO,
        "hidden_size": 32,
        "num_attention_heads": 2,
        "image_size": 32,
        "patch_size": 8,
    },
    "text": {**_TEXT, "hidden_size": 48, "num_attention_heads": 6, "num_key_value_heads": 2},
    "vocabulary": 400,
    "shuffle": 2,
}
# The 2.2B's shapes: vision heads of 72, a grid of 27 that does not fill 384 px, no grouped heads.
SMOLVLM_2B = {
    **SMOLVLM,
    "vision": {**SMOLVLM["vision"], "hidden_size": 144, "image_size": 384, "patch_size": 14},
    "text": {**_TEXT, "hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 2},
    "shuffle": 3,
}
QWEN = {
    "family": "qwen",
    "vision": {
        "hidden_size": 32,
        "intermediate_size": 60,
        "depth": 3,
        "num_heads": 2,
        "fullatt_block_indexes": [1],
    },
    "text": {
        **_TWO,
        "hidden_size": 64,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "tie_word_embeddings": True,
        "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]},
    },
    "vocabulary": 400,
}
MOONDREAM = {
    "family": "moondream",
    "vision": {
        "enc_dim": 16,
        "enc_ff_dim": 40,
        "enc_n_layers": 2,
        "enc_n_heads": 2,
        "proj_inner_dim": 48,
    },
    "text": {"dim": 32, "ff_dim": 64, "n_layers": 2, "n_heads": 2, "n_kv_heads": 2},
    "vocabulary": 32768,  # the prompts' tokens are the real ones
}
_NARROW = {**_TWO, "hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
BENCH_QWEN3_VL = {
    "family": "qwen3_vl",
    "vision": {**QWEN["vision"], "deepstack_visual_indexes": [0]},
    "text": _NARROW,
    "vocabulary": 400,
    "tied": True,
}
BENCH_JOYCAPTION = {**SMOLVLM, "family": "joycaption", "text": _NARROW}
# These are no geometries: transformers builds and saves them.
QWEN3_VL = published.save_qwen3_vl
JOYCAPTION = published.save_joycaption
LLAMA = published.save_llama
LLAMA_2 = published.save_llama_2
QWEN3 = published.save_qwen3


def edit_json(file, change):
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))


def edit_weights(folder, change):
    [file] = folder.glob("*.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    change(tensors)
    save_file(tensors, file, {"format": "pt"})


def save(folder, geometry):
    """Its replies end often enough to differ in length."""
    if callable(geometry):
        return geometry(folder)
    save_random_model(folder, geometry)
    if geometry["family"] == "moondream":

        def favour_the_end_and_the_banned_token(tensors):
            tensors["model.text.lm_head.bias"][[0, 3]] += 4

        edit_weights(folder, favour_the_end_and_the_banned_token)
    else:
        ends = {"eos_token_id": [0, *range(32, geometry["vocabulary"], 16)]}
        edit_json(folder / "generation_config.json", lambda config: config.update(ends))
    return str(folder)


def save_llava(folder, smolvlm):
    """A family that only transformers runs."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(smolvlm)
    template = json.loads((Path(smolvlm) / "chat_template.json").read_text())["chat_template"]
    torch.manual_seed(0)
    shared = {"num_hidden_layers": 2, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(
            **shared, hidden_size=32, image_size=32, patch_size=8
        ),
        text_config=transformers.LlamaConfig(**shared, hidden_size=32, vocab_size=len(tokenizer)),
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
    )
    transformers.LlavaForConditionalGeneration(config).save_pretrained(folder)
    transformers.LlavaProcessor(
        transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32),
        tokenizer,
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=template,
    ).save_pretrained(folder)
    return str(folder)


def save_siglip(folder, smolvlm):
    """A scorer, with another model's tokenizer."""
    torch.manual_seed(0)
    shared = {**_TWO, "hidden_size": 128, "num_attention_heads": 2}
    config = transformers.SiglipConfig(
        text_config={**shared, "vocab_size": 400}, vision_config={**shared, "image_size": 64}
    )
    transformers.SiglipModel(config).save_pretrained(folder)
    transformers.SiglipImageProcessor(size={"height": 64, "width": 64}).save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(Path(smolvlm, name), folder)
    return str(folder)
