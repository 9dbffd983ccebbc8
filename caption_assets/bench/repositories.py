"""What each family's repository holds: its settings files, and its tensors' names and shapes."""

import copy
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import transformers

Geometry = Mapping[str, Any]
Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Repository:
    special: list[str]  # tokens, which get the first ids. The first one ends a reply
    files: dict[str, dict[str, Any]]
    shapes: Shapes


def _shapes(model_class: Any, config: dict[str, Any]) -> Shapes:
    with torch.device("meta"):
        model = model_class(model_class.config_class.from_dict(copy.deepcopy(config)))
    return {name: tuple(weight.shape) for name, weight in model.named_parameters()}


def _template(before: str, image: str, after: str) -> dict[str, str]:
    parts = "{% for p in messages[0].content %}{{ 'IMAGE' if p.type == 'image' else p.text }}"
    return {"chat_template": before + parts.replace("IMAGE", image) + "{% endfor %}" + after}


def smolvlm(geometry: Geometry) -> Repository:
    special = ["<end_of_utterance>", "<pad>", "<image>", "<|im_start|>", "<global-img>"]
    special += ["<fake_token_around_image>"]
    special += [f"<row_{row}_col_{column}>" for row in range(1, 5) for column in range(1, 5)]
    vision, side = geometry["vision"], geometry["vision"]["image_size"]
    text = {"model_type": "llama", "rms_norm_eps": 1e-5, "max_position_embeddings": 8192}
    config = {
        "model_type": "smolvlm",
        "vision_config": vision,
        "text_config": {**text, **geometry["text"], "vocab_size": geometry["vocabulary"]},
        "scale_factor": geometry["shuffle"],
        "image_token_id": 2,
        "pad_token_id": 1,
        "tie_word_embeddings": False,
    }
    tokens = (side // vision["patch_size"] // geometry["shuffle"]) ** 2
    files = {
        "config.json": config,
        "generation_config.json": {"eos_token_id": 0},
        "chat_template.json": _template(
            "<|im_start|>User:", "<image>", f"{special[0]}\nAssistant:"
        ),
        "processor_config.json": {"processor_class": "SmolVLMProcessor", "image_seq_len": tokens},
        "preprocessor_config.json": {
            "image_processor_type": "SmolVLMImageProcessor",
            "image_mean": [0.5] * 3,
            "image_std": [0.5] * 3,
            "max_image_size": {"longest_edge": side},
            "size": {"longest_edge": 4 * side},
            "resample": 1,
        },
    }
    return Repository(special, files, _shapes(transformers.SmolVLMForConditionalGeneration, config))


_QWEN_MARKS = ("im_end", "endoftext", "image_pad", "video_pad", "vision_start", "vision_end")
_QWEN_SPECIAL = [f"<|{mark}|>" for mark in (*_QWEN_MARKS, "im_start")]
_QWEN_IDS = {
    f"{mark.removesuffix('_pad')}_token_id": id for id, mark in enumerate(_QWEN_MARKS) if id > 1
}
_QWEN_TURN = ("<|vision_start|><|image_pad|><|vision_end|>", "<|im_end|>\n<|im_start|>assistant\n")


def qwen(geometry: Geometry) -> Repository:
    text = geometry["text"]
    config = {
        "model_type": "qwen2_5_vl",
        **text,
        "vocab_size": geometry["vocabulary"],
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e6,
        "max_position_embeddings": 128_000,
        "vision_config": {**geometry["vision"], "out_hidden_size": text["hidden_size"]},
        "eos_token_id": 0,
        "bos_token_id": 1,
        **_QWEN_IDS,
    }
    files = {
        "config.json": config,
        "generation_config.json": {"eos_token_id": [0, 1], "repetition_penalty": 1.05},
        "chat_template.json": _template(
            "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n<|im_start|>user\n",
            *_QWEN_TURN,
        ),
        "preprocessor_config.json": {
            "processor_class": "Qwen2_5_VLProcessor",
            "image_processor_type": "Qwen2VLImageProcessor",
            "image_mean": [0.48145466, 0.4578275, 0.40821073],
            "image_std": [0.26862954, 0.26130258, 0.27577711],
            "min_pixels": 3136,
            "max_pixels": 12_845_056,
        },
    }
    shapes = {
        re.sub(r"^model\.(?=visual)|language_model\.", "", name): shape
        for name, shape in _shapes(transformers.Qwen2_5_VLForConditionalGeneration, config).items()
    }
    return Repository(_QWEN_SPECIAL, files, shapes)


def qwen3_vl(geometry: Geometry) -> Repository:
    text, vision = geometry["text"], geometry["vision"]
    config = {
        "model_type": "qwen3_vl",
        "text_config": {
            "head_dim": 128,
            "rope_scaling": {"rope_type": "default", "mrope_section": [24, 20, 20]},
            "rope_theta": 5_000_000,
            "max_position_embeddings": 262_144,
            **text,
            "vocab_size": geometry["vocabulary"],
        },
        "vision_config": {**vision, "out_hidden_size": text["hidden_size"]},
        "tie_word_embeddings": geometry["tied"],
        **_QWEN_IDS,
    }
    files = {
        "config.json": config,
        "generation_config.json": {"eos_token_id": [0, 1]},
        "chat_template.json": _template("<|im_start|>user\n", *_QWEN_TURN),
        "preprocessor_config.json": {
            "processor_class": "Qwen3VLProcessor",
            "image_processor_type": "Qwen2VLImageProcessor",
            "image_mean": [0.5] * 3,
            "image_std": [0.5] * 3,
            "patch_size": 16,
            "size": {"shortest_edge": 65_536, "longest_edge": 16_777_216},
        },
        "video_preprocessor_config.json": {"video_processor_type": "Qwen3VLVideoProcessor"},
    }
    shapes = _shapes(transformers.Qwen3VLForConditionalGeneration, config)
    return Repository(_QWEN_SPECIAL, files, shapes)


def joycaption(geometry: Geometry) -> Repository:
    """With the tower's last block and its pooling head, which are published and never used."""
    picture = [f"<|reserved_special_token_{n}|>" for n in (70, 69, 71)]
    marks = ("eot_id", "finetune_right_pad_id", "begin_of_text", "start_header_id", "end_header_id")
    special = [*(f"<|{mark}|>" for mark in marks), *picture]
    vision, side = geometry["vision"], geometry["vision"]["image_size"]
    scaling = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 8192}
    config = {
        "model_type": "llava",
        "text_config": {
            "model_type": "llama",
            "rms_norm_eps": 1e-5,
            "rope_scaling": {**scaling, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
            "rope_theta": 500_000,
            "max_position_embeddings": 131_072,
            **geometry["text"],
            "vocab_size": geometry["vocabulary"],
        },
        "vision_config": {"model_type": "siglip_vision_model", **vision},
        "vision_feature_layer": -2,
        "vision_feature_select_strategy": "full",
        "image_token_index": special.index(picture[1]),
    }
    head = "<|start_header_id|>{}<|end_header_id|>\n\n".format
    system = "Cutting Knowledge Date: December 2023\nToday Date: 26 July 2024\n\n"
    files: dict[str, dict[str, Any]] = {
        "config.json": config,
        "generation_config.json": {"eos_token_id": 0},
        "chat_template.json": _template(
            f"<|begin_of_text|>{head('system')}{system}<|eot_id|>{head('user')}",
            "".join(picture),
            f"<|eot_id|>{head('assistant')}",
        ),
        "processor_config.json": {
            "processor_class": "LlavaProcessor",
            "image_token": picture[1],
            "patch_size": vision["patch_size"],
            "vision_feature_select_strategy": "full",
        },
        "preprocessor_config.json": {
            "image_processor_type": "SiglipImageProcessor",
            "size": {"height": side, "width": side},
            "resample": 1,
        },
    }
    shapes = _shapes(transformers.LlavaForConditionalGeneration, config)
    for theirs, published in (
        (r"^model\.language_model", "language_model.model"),
        (r"^lm_head", "language_model.lm_head"),
        (r"^model\.vision_tower(\.vision_model)?", "vision_tower.vision_model"),
        (r"^model\.", ""),
    ):
        shapes = {re.sub(theirs, published, name): shape for name, shape in shapes.items()}
    return Repository(special, files, shapes)


def moondream(geometry: Geometry) -> Repository:
    """Without the region head, which captions do not use."""
    vision, text, vocabulary = geometry["vision"], geometry["text"], geometry["vocabulary"]
    eye, width = vision["enc_dim"], text["dim"]
    layers: Shapes = {
        "vision.patch_emb": (eye, 3 * 14 * 14),
        "vision.post_ln": (eye,),
        "vision.proj_mlp.fc1": (vision["proj_inner_dim"], 2 * eye),
        "vision.proj_mlp.fc2": (width, vision["proj_inner_dim"]),
        "text.post_ln": (width,),
        "text.lm_head": (vocabulary, width),
    }
    for part, count, size, inner, norms in (
        ("vision", vision["enc_n_layers"], eye, vision["enc_ff_dim"], ["ln1", "ln2"]),
        ("text", text["n_layers"], width, text["ff_dim"], ["ln"]),
    ):
        block: Shapes = dict.fromkeys(norms, (size,))
        block |= {"attn.qkv": (3 * size, size), "attn.proj": (size, size)}
        block |= {"mlp.fc1": (inner, size), "mlp.fc2": (size, inner)}
        layers |= {f"{part}.blocks.{n}.{k}": v for n in range(count) for k, v in block.items()}
    shapes: Shapes = {"model.vision.pos_emb": (1, 729, eye), "model.text.wte": (vocabulary, width)}
    for name, shape in layers.items():
        shapes |= {f"model.{name}.weight": shape, f"model.{name}.bias": shape[:1]}
    config = {"model_type": "moondream1", "config": {"vision": vision, "text": text}}
    special = ["<|endoftext|>", *(f"<|reserved_{n}|>" for n in range(9))]
    return Repository(special, {"config.json": config}, shapes)


LAYOUTS: dict[str, Callable[[Geometry], Repository]] = {
    "smolvlm": smolvlm,
    "qwen": qwen,
    "moondream": moondream,
    "qwen3_vl": qwen3_vl,
    "joycaption": joycaption,
}
