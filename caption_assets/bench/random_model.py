"""Writes a checkpoint of random weights in its family's published layout, with no download.

`python -m caption_assets.bench.random_model PRESET FOLDER` reads the prompts from stdin.
"""

import json
import math
import sys
from collections.abc import Iterable
from importlib import resources
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from caption_assets.bench.repositories import LAYOUTS, Geometry, Shapes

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
