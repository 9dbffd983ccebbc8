"""The drawn pictures that set an int8 tower's scales, and a cache of what they measure.

They are drawn from fixed seeds, so a caption depends neither on a download nor on other images.
"""

import contextlib
import hashlib
import random
import zipfile
import zlib
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import cached_assets_path
from PIL import Image, ImageDraw, ImageFilter
from torch import Tensor

from caption_assets.engine.kernels.int8_tower import Calibration, FloatEncoder, calibrate
from caption_assets.models.pixels import to_tensor
from caption_assets.system.atomic import replacing

_FORMAT = 1  # of what is measured, and of its file
_LEAST_CACHED = 1 << 16  # numbers in a sample; a smaller tower is measured in a moment


def drawn_pictures(side: int) -> Tensor:
    """[4, 3, side, side], from -1 to 1 as for every SigLIP tower. The last is for the check."""
    pictures = [
        _shapes(0, side, blur=0),
        _shapes(1, side, blur=2),
        _page(side),
        _shapes(2, side, 1),
    ]
    return torch.stack([to_tensor(picture) for picture in pictures]) / 127.5 - 1


def _shapes(seed: int, side: int, blur: int) -> Image.Image:
    """Ever smaller shapes that hide each other, which have a photo's mix of edges and planes."""
    chance = random.Random(seed).random
    picture = Image.new("RGB", (side, side), "gray")
    draw = ImageDraw.Draw(picture)
    for index in range(600):
        size = 0.6 * side / (1 + index) ** 0.65
        x, y, across, down = side * chance(), side * chance(), size * chance(), size * chance()
        grey = 255 * chance()
        colour = tuple(int(min(255, max(0, grey + 200 * (chance() - 0.5)))) for _ in "RGB")
        shape = (draw.ellipse, draw.rectangle, draw.line)[index % 3]
        shape((x - across, y - down, x + across, y + down), colour)
    return picture.filter(ImageFilter.GaussianBlur(blur))


def _page(side: int) -> Image.Image:
    """What photos lack: pure white and black, flat colours, and lines of small strokes."""
    chance = random.Random(3).random
    picture = Image.new("RGB", (256, 256), "white")
    draw = ImageDraw.Draw(picture)
    draw.rectangle((0, 176, 256, 256), "black")
    for index, colour in enumerate(["red", "lime", "blue", "yellow"]):
        draw.ellipse((200, 8 + 40 * index, 248, 48 + 40 * index), colour)
    for y in range(56, 216, 12):
        for x in range(16, 176, 7):
            strokes = [(x + 5 * chance(), y + 8 * chance()) for _ in range(4)]
            draw.line(strokes, "black" if y < 176 else "white")
    return picture.resize((side, side), Image.Resampling.BICUBIC)


def cached_calibration(encoder: FloatEncoder, samples: Tensor) -> Calibration:
    """The same with or without the cache, which may be missing, damaged or read-only."""
    if samples[0].numel() < _LEAST_CACHED:
        return calibrate(encoder, samples)
    name = f"{_key(encoder, samples)}.npz"
    with contextlib.suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
        return _read(_folder() / name)
    calibration = calibrate(encoder, samples)
    arrays = {
        kind: np.stack([ranges[kind].numpy() for ranges in calibration.ranges])
        for kind in calibration.ranges[0]
    }
    with (
        contextlib.suppress(OSError),
        replacing(_folder() / name) as draft,
        draft.open("wb") as file,
    ):
        np.savez(file, allow_pickle=False, expected=calibration.expected.numpy(), **arrays)
    return calibration


def _folder() -> Path:
    return cached_assets_path("caption-assets", "int8", "calibration")


def _key(encoder: FloatEncoder, samples: Tensor) -> str:
    """Of every number that goes in, so weights that were edited or merged are measured anew."""

    def checksums(*tensors: Tensor) -> list[int]:
        return [zlib.crc32(tensor.float().contiguous().numpy().data) for tensor in tensors]

    parts = [_FORMAT, encoder.heads, encoder.eps, checksums(samples, *encoder.last_norm or ())]
    parts += [checksums(*layer) for block in encoder.blocks() for layer in vars(block).values()]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def _read(path: Path) -> Calibration:
    with path.open("rb") as file, np.load(file) as stored:  # a zip, so each array has a checksum
        arrays = {name: torch.from_numpy(stored[name]) for name in stored}
    expected = arrays.pop("expected")
    blocks = zip(*arrays.values(), strict=True)
    return Calibration([dict(zip(arrays, block, strict=True)) for block in blocks], expected)
