"""Pictures as uint8 tensors, resized as transformers' processors resize them."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from caption_assets.engine.hardware import Hardware

# torch's filters round a little differently from Pillow's, and the processors use torch's.
_TORCH_FILTERS = {Image.Resampling.BILINEAR: "bilinear", Image.Resampling.BICUBIC: "bicubic"}
if hasattr(torch.ops.aten, "_upsample_lanczos2d_aa"):  # since torch 2.12
    _TORCH_FILTERS[Image.Resampling.LANCZOS] = "lanczos"


def to_tensor(picture: Image.Image) -> Tensor:
    """[3, height, width]"""
    return torch.from_numpy(np.array(picture)).permute(2, 0, 1)


def resample(pixels: Tensor, height: int, width: int, method: Image.Resampling) -> Tensor:
    if pixels.shape[1:] == (height, width):
        return pixels
    if method in _TORCH_FILTERS:
        mode = _TORCH_FILTERS[method]
        return F.interpolate(pixels[None], (height, width), mode=mode, antialias=True)[0]
    picture = Image.fromarray(pixels.permute(1, 2, 0).numpy())
    return to_tensor(picture.resize((width, height), method))


class Normalizer:
    """Moves uint8 pixels of [n, 3, height, width] to the device and scales them there."""

    def __init__(self, hardware: Hardware, mean: Sequence[float], std: Sequence[float]) -> None:
        self._hardware = hardware
        self._mean = torch.tensor(mean, device=hardware.device)[:, None, None] * 255
        self._std = torch.tensor(std, device=hardware.device)[:, None, None] * 255

    def __call__(self, pixels: Tensor) -> Tensor:
        pixels = pixels.to(self._hardware.device).float()
        return ((pixels - self._mean) / self._std).to(self._hardware.dtype)
