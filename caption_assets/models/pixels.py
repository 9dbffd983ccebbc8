"""Pictures as uint8 tensors, resized as transformers' processors resize them."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from caption_assets import images
from caption_assets.engine.kernels.config import KernelConfig

# torch's filters round a little differently from Pillow's, and the processors use torch's.
_TORCH_FILTERS = {Image.Resampling.BILINEAR: "bilinear", Image.Resampling.BICUBIC: "bicubic"}
if hasattr(torch.ops.aten, "_upsample_lanczos2d_aa"):  # since torch 2.12
    _TORCH_FILTERS[Image.Resampling.LANCZOS] = "lanczos"


def to_tensor(picture: Image.Image) -> Tensor:
    """[3, height, width]"""
    return torch.from_numpy(np.array(picture)).permute(2, 0, 1)


def decode(kernels: KernelConfig, jpeg: bytes) -> Tensor:
    """[3, height, width], on the device if `kernels.images` says so."""
    if kernels.images == "host":
        return to_tensor(images.decode(jpeg))
    from torchvision.io import ImageReadMode, decode_jpeg

    data = torch.frombuffer(bytearray(jpeg), dtype=torch.uint8)
    return decode_jpeg(data, ImageReadMode.RGB, kernels.device)


def resample(pixels: Tensor, height: int, width: int, method: Image.Resampling) -> Tensor:
    if pixels.shape[1:] == (height, width):
        return pixels
    if not pixels.is_cpu:
        return resample_by_products(pixels, height, width, method)
    if method in _TORCH_FILTERS:
        mode = _TORCH_FILTERS[method]
        return F.interpolate(pixels[None], (height, width), mode=mode, antialias=True)[0]
    picture = Image.fromarray(pixels.permute(1, 2, 0).numpy())
    return to_tensor(picture.resize((width, height), method))


def resample_by_products(
    pixels: Tensor, height: int, width: int, method: Image.Resampling
) -> Tensor:
    """Any of Pillow's filters on any device: a matrix product for each axis."""
    across = _filter(pixels.shape[2], width, method, pixels.device)
    down = _filter(pixels.shape[1], height, method, pixels.device)
    wide = (pixels.float() @ across.T).round_().clamp_(0, 255)
    return (down @ wide).round_().clamp_(0, 255).to(torch.uint8)


@functools.lru_cache(64)
def _filter(old: int, new: int, method: Image.Resampling, device: torch.device) -> Tensor:
    """[new, old]: what resizing does to an identity matrix."""
    identity = Image.fromarray(np.eye(old, dtype=np.float32))
    return torch.from_numpy(np.array(identity.resize((old, new), method))).to(device)


class Normalizer:
    """Scales uint8 tiles of one size, which are on the device, to [tiles, 3, height, width]."""

    def __init__(self, kernels: KernelConfig, mean: Sequence[float], std: Sequence[float]) -> None:
        self._dtype = kernels.dtype
        self._mean = torch.tensor(mean, device=kernels.device)[:, None, None] * 255
        self._std = torch.tensor(std, device=kernels.device)[:, None, None] * 255

    def __call__(self, tiles: list[Tensor]) -> Tensor:
        return ((torch.stack(tiles) - self._mean) / self._std).to(self._dtype)
