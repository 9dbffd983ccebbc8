"""Finds each row's scale and rounds it to fp8, in one pass over memory."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _quantize_rows(
    x: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    greatest: tl.constexpr,
    least_peak: tl.constexpr,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, block)
    inside = columns < width
    values = tl.load(x + row * width + columns, inside, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values)), least_peak) / greatest
    tl.store(scales + row, scale)
    # Not clamped: nothing exceeds the format, and a NaN must stay one so that its image fails.
    tl.store(out + row * width + columns, (values / scale).to(out.dtype.element_ty), inside)


def quantize_rows(x: Tensor, dtype: torch.dtype, least_peak: float) -> tuple[Tensor, Tensor]:
    assert x.is_contiguous()
    rows, width = x.shape
    out, scales = torch.empty_like(x, dtype=dtype), x.new_empty((rows, 1), dtype=torch.float32)
    block = triton.next_power_of_2(width)
    warps = min(16, max(4, block // 1024))  # so that a wide row still fits the registers
    greatest = torch.finfo(dtype).max
    _quantize_rows[(rows,)](x, out, scales, greatest, least_peak, width, block, num_warps=warps)
    return out, scales
