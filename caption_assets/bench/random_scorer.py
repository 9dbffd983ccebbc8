"""Writes a SigLIP of random weights, at the size of the default scorer, with no download.

`python -m caption_assets.bench.random_scorer FOLDER`
"""

import json
import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

_SIDE = 224


def save_random_scorer(folder: Path) -> None:
    config = transformers.SiglipConfig()  # its defaults are siglip-base-patch16-224's sizes
    with torch.device("meta"):
        shapes = transformers.SiglipModel(config).state_dict()
    generator = torch.Generator().manual_seed(0)
    weights = {
        name: torch.empty(weight.shape).uniform_(-0.03, 0.03, generator=generator)
        for name, weight in shapes.items()
    }
    config.save_pretrained(folder)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    _tokenizer().save(str(folder / "tokenizer.json"))
    files = {
        "tokenizer_config.json": {"eos_token": "</s>", "pad_token": "</s>"},
        "preprocessor_config.json": {
            "size": {"height": _SIDE, "width": _SIDE},
            "image_mean": [0.5] * 3,
            "image_std": [0.5] * 3,
        },
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content), encoding="utf-8")


def _tokenizer() -> Tokenizer:
    """A random captioner's word, such as w123, is two tokens.

    A real caption that is too long for the text tower takes a pass for each sentence. Random ones
    have no sentences, and at this rate take about as many passes.
    """
    tokenizer = Tokenizer(models.WordLevel({"<unk>": 0, "</s>": 1}, unk_token="<unk>"))
    splits = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Digits()]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(splits)
    return tokenizer


if __name__ == "__main__":
    save_random_scorer(Path(sys.argv[1]))
