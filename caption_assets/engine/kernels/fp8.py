"""A product in 8-bit floats on a GPU, with a scale for each token and for each output.

No value is read on the host and no shape depends on one, so a CUDA graph can capture it.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from caption_assets.engine.kernels.config import KernelConfig

_FORMAT = torch.float8_e4m3fn
_GREATEST = torch.finfo(_FORMAT).max
_LEAST_PEAK = 1e-12  # a row of zeros still needs a scale


def fits_fp8(weight: Tensor) -> bool:
    """torch._scaled_mm takes any number of tokens, but only such weights."""
    return all(size % 16 == 0 for size in weight.shape)


def fp8_product(
    kernels: KernelConfig, weight: Tensor, bias: Tensor | None
) -> Callable[[Tensor], Tensor]:
    """`x @ weight.T + bias`, in bfloat16."""
    rounded, scales = _plain_rows(kernels.place(weight).contiguous())
    columns, column_scales = rounded.T, scales.view(1, -1)  # it must be column-major

    def run(x: Tensor) -> Tensor:
        rows, row_scales = quantize_rows(kernels, x.flatten(0, -2).contiguous())
        y = torch._scaled_mm(
            rows, columns, row_scales, column_scales, bias, out_dtype=x.dtype, use_fast_accum=True
        )
        return y.unflatten(0, x.shape[:-1])

    return run


def quantize_rows(kernels: KernelConfig, x: Tensor) -> tuple[Tensor, Tensor]:
    """[rows, width] -> that in fp8, and the float32 scales of [rows, 1] that restore it."""
    if kernels.fp8_rounding == "plain":
        return _plain_rows(x)
    from caption_assets.engine.kernels import triton_fp8  # only CUDA builds for Linux have Triton

    return triton_fp8.quantize_rows(x, _FORMAT, _LEAST_PEAK)


def _plain_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    scales = x.abs().amax(1, keepdim=True).float().clamp_(min=_LEAST_PEAK) / _GREATEST
    return (x / scales).to(_FORMAT), scales
