"""Writes a checkpoint of random weights in its family's published layout, with no download.

`python -m caption_assets.bench.random_model PRESET FOLDER` reads the prompts from stdin.
"""

import copy
import json
import math
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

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


def qwen(geometry: Geometry) -> Repository:
    marks = ("im_end", "endoftext", "image_pad", "video_pad", "vision_start", "vision_end")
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
        **{f"{mark.removesuffix('_pad')}_token_id": id for id, mark in enumerate(marks) if id > 1},
    }
    files = {
        "config.json": config,
        "generation_config.json": {"eos_token_id": [0, 1], "repetition_penalty": 1.05},
        "chat_template.json": _template(
            "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n<|im_start|>user\n",
            "<|vision_start|><|image_pad|><|vision_end|>",
            "<|im_end|>\n<|im_start|>assistant\n",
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
    return Repository([f"<|{mark}|>" for mark in (*marks, "im_start")], files, shapes)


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
}


_POOL = 4_194_301  # drawing billions of numbers takes minutes, so a prime number of them repeat
_FILE_NUMBERS = 500_000_000


def geometry_of(preset: str) -> Geometry:
    return json.loads(resources.files(__package__).joinpath("geometries.json").read_bytes())[preset]


def save_random_model(folder: Path, geometry: Geometry, prompts: Iterable[str] = ()) -> None:
    """Each word of `prompts` is one token, about as with the real tokenizer."""
    layout = LAYOUTS[geometry["family"]](geometry)
    folder.mkdir(parents=True, exist_ok=True)
    template = layout.files.get("chat_template.json", {}).get("chat_template", "")
    files = {
        **layout.files,
        "tokenizer.json": _tokenizer(layout.special, [*prompts, template], geometry["vocabulary"]),
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": layout.special[0],
            "pad_token": layout.special[1],
        },
        "model.safetensors.index.json": {
            "metadata": {},
            "weight_map": _save(folder, layout.shapes),
        },
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content), encoding="utf-8")


def _tokenizer(special: list[str], texts: list[str], size: int) -> dict[str, Any]:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=special,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    saved = json.loads(tokenizer.to_str())
    words = saved["model"]["vocab"]
    words |= {f"\u0120w{id}": id for id in range(len(words), size)}  # U+0120 spells a space
    return saved


def _save(folder: Path, shapes: Shapes) -> dict[str, str]:
    """Lively weights, with no norm at 1 and no bias at 0, so that a slip changes the tokens."""
    generator = torch.Generator().manual_seed(0)
    pool = torch.randn(_POOL, generator=generator).repeat(2)
    files: list[list[str]] = [[]]
    for name in shapes:
        if sum(math.prod(shapes[other]) for other in files[-1]) > _FILE_NUMBERS:
            files.append([])
        files[-1].append(name)

    def draw(name: str) -> torch.Tensor:
        shape, count = shapes[name], math.prod(shapes[name])
        start = int(torch.randint(_POOL, (), generator=generator))
        noise = pool[start : start + min(count, _POOL)]
        if len(shape) > 1:
            noise = noise * 1.5 * math.prod(shape[1:]) ** -0.5
        else:
            noise = noise * 0.1 + (not name.endswith("bias"))
        return noise.bfloat16().repeat(-(-count // _POOL))[:count].view(shape)

    index: dict[str, str] = {}
    for number, names in enumerate(files, 1):
        file = f"model-{number:05d}-of-{len(files):05d}.safetensors"
        save_file({name: draw(name) for name in names}, folder / file, {"format": "pt"})
        index |= dict.fromkeys(names, file)
    return index


if __name__ == "__main__":
    save_random_model(Path(sys.argv[2]), geometry_of(sys.argv[1]), json.load(sys.stdin))
