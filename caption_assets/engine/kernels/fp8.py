"""A product in 8-bit floats on a GPU, with a scale for each token and for each output.

No value is read on the host and no shape depends on one, so a CUDA graph can capture it.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from caption_assets.engine.kernels import pointwise
from caption_assets.engine.kernels.config import KernelConfig

FORMAT = torch.float8_e4m3fn
GREATEST = torch.finfo(FORMAT).max
LEAST_PEAK = 1e-12  # a row of zeros still needs a scale


class Rounded(NamedTuple):
    rows: Tensor  # [..., width], in fp8
    scales: Tensor  # float32 [rows, 1], which restore them


@functools.cache
def _triton() -> ModuleType:
    """Imported on first use, as only torch's CUDA builds for Linux bring Triton."""
    from caption_assets.engine.kernels import triton_fp8

    return triton_fp8


def fits_fp8(weight: Tensor) -> bool:
    """torch._scaled_mm takes any number of tokens, but only such weights."""
    return all(size % 16 == 0 for size in weight.shape)


def fp8_product(
    kernels: KernelConfig, weight: Tensor, bias: Tensor | None
) -> Callable[[Rounded], Tensor]:
    """`x @ weight.T + bias`, in bfloat16."""
    rounded, scales = _round(kernels.place(weight))
    columns, column_scales = rounded.T, scales.view(1, -1)  # it must be column-major

    def run(x: Rounded) -> Tensor:
        operands = (x.rows.flatten(0, -2), columns, x.scales, column_scales, bias)
        y = torch._scaled_mm(*operands, out_dtype=kernels.dtype, use_fast_accum=True)
        return y.unflatten(0, x.rows.shape[:-1])

    return run


def round_activated(kernels: KernelConfig, x: Tensor, activation: pointwise.Activation) -> Rounded:
    """`pointwise.activate`, in fp8."""
    if kernels.fp8_rounding == "triton":
        return _triton().round_activated(x.contiguous(), activation)
    return _round(pointwise.activate(kernels, x, activation))


def round_normalized(
    kernels: KernelConfig,
    x: Tensor,
    delta: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
) -> Rounded:
    """`pointwise.norm`, in fp8."""
    if kernels.fp8_rounding == "triton":
        return _triton().round_normalized(x, delta, weight, bias, eps)
    return _round(pointwise.norm(kernels, x, delta, weight, bias, eps))


def _round(x: Tensor) -> Rounded:
    scales = x.abs().amax(-1, keepdim=True).float().clamp_(min=LEAST_PEAK) / GREATEST
    return Rounded((x / scales).to(FORMAT).contiguous(), scales.view(-1, 1))
