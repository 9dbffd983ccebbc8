"""The probes of fp8, whose products take only some sizes."""

import torch
from torch import Tensor

from caption_assets.engine.kernels.config import KernelConfig
from caption_assets.engine.kernels.fp8 import Rounded, round_activated, round_normalized
from caption_assets.engine.kernels.linear import Linear
from caption_assets.engine.kernels.probes import noise

# The plain path rounds to bfloat16 first, so a few numbers land on the next fp8 value.
ROUNDING_TOLERANCE = 0.04


def probe_fp8(kernels: KernelConfig) -> list[Tensor]:
    """With long sums, which fp8 adds coarsely, and both few and many tokens."""
    weight, bias = noise(kernels, 208, 4304) / 64, noise(kernels, 208)
    layers = [Linear(kernels, weight), Linear(kernels, weight, bias, gelu=True)]
    return [layer(noise(kernels, *rows, 4304)) for layer in layers for rows in ([1], [2, 167])]


def probe_fp8_rounding(kernels: KernelConfig) -> list[Tensor]:
    """Rows of very different sizes, one of them zeros, at widths that are no powers of two."""
    x = noise(kernels, 5, 4304) * kernels.integers([1, 0, 3000, 1, 17])[:, None]
    narrow, weight = x[:, :576].contiguous(), noise(kernels, 576)
    rounded = [
        round_activated(kernels, x, "none"),
        round_activated(kernels, x, "gelu"),
        round_activated(kernels, x, "gate"),
        round_normalized(kernels, narrow, None, weight, None, 1e-5),
        round_normalized(kernels, narrow, narrow.flip(0), weight, weight.flip(0), 1e-5),
    ]
    return [narrow, *(row for each in rounded for row in _restored(each))]


def _restored(x: Rounded) -> list[Tensor]:
    """Apart from the largest row, beside which a fault in the others would not show."""
    rows = x.rows.float() * x.scales
    return [rows[2], torch.cat([rows[:2], rows[3:]])]
