"""Public data that lies beside the clone, and the real models."""

import functools
from pathlib import Path

import pytest

from caption_assets import images
from caption_assets.models.locate import ModelName

ROOT = Path(__file__).parents[2]
IMAGENET_PROMPT = (
    "The image shows a {label}. Please come up with a short image caption, list and describe the "
    "main objects shown in the image. Keep the caption short, one sentence only."
)


def shared(name):
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"needs the sample data in ../shared/data/{name}")
    return path


def imagenet_flags():
    return [
        *(shared("imagenet"), "--labels", shared("imagenet_classes.txt")),
        *("--size", "256", "--crop", "--prompt", IMAGENET_PROMPT),
    ]


@functools.cache
def real_model(name="smolvlm2-256m"):
    model = ModelName.parse(name, ROOT)
    return model.fetch(model.resolve().version)


def resized(data, size=512, crop=False, max_pixels=10**9):
    return images.resize(data, size=size, crop=crop, quality=95, max_pixels=max_pixels)
