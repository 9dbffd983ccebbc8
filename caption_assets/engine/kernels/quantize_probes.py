"""The probes of fp8, whose products take only some sizes."""

from torch import Tensor

from caption_assets.engine.kernels.config import KernelConfig
from caption_assets.engine.kernels.fp8 import quantize_rows
from caption_assets.engine.kernels.linear import Linear
from caption_assets.engine.kernels.probes import noise


def probe_fp8(kernels: KernelConfig) -> list[Tensor]:
    """With long sums, which fp8 adds coarsely, and both few and many tokens."""
    weight, bias = noise(kernels, 208, 4304) / 64, noise(kernels, 208)
    layers = [Linear(kernels, weight), Linear(kernels, weight, bias, gelu=True)]
    return [layer(noise(kernels, *rows, 4304)) for layer in layers for rows in ([1], [2, 167])]


def probe_fp8_rounding(kernels: KernelConfig) -> list[Tensor]:
    """Rows of very different sizes, one of them zeros, at widths that are no powers of two."""
    results: list[Tensor] = []
    for width in (576, 4304):
        x = noise(kernels, 5, width) * kernels.integers([1, 0, 3000, 1, 17])[:, None]
        results += quantize_rows(kernels, x)
    return results
