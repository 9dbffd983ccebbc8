"""Rounds rows to fp8, in the same pass over memory as the norm or activation that makes them."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from caption_assets.engine.kernels.fp8 import FORMAT, GREATEST, LEAST_PEAK, Rounded
from caption_assets.engine.kernels.triton_kernels import normalized

_GREATEST, _LEAST_PEAK = tl.constexpr(GREATEST), tl.constexpr(LEAST_PEAK)
_GELU_SCALE = tl.constexpr(2 * (2 / torch.pi) ** 0.5)


@triton.jit
def _store_rounded(
    values: tl.tensor, out: tl.tensor, scales: tl.tensor, width: tl.constexpr, block: tl.constexpr
) -> None:
    """`values` is this program's row, with zeros after its end."""
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, block)
    scale = tl.maximum(tl.max(tl.abs(values)), _LEAST_PEAK) / _GREATEST
    tl.store(scales + row, scale)
    # Not clamped: nothing exceeds the format, and a NaN must stay one so that its image fails.
    rounded = (values * (1 / scale)).to(out.dtype.element_ty)
    tl.store(out + row * width + columns, rounded, columns < width)


@triton.jit
def _round_activated(
    x: tl.tensor,
    activation: tl.constexpr,
    out: tl.tensor,
    scales: tl.tensor,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, block)
    at, inside = x + row * width * (1 + (activation == "gate")) + columns, columns < width
    values = tl.load(at, inside, 0.0).to(tl.float32)
    if activation == "gate":
        values *= tl.sigmoid(values) * tl.load(at + width, inside, 0.0)
    elif activation == "gelu":  # (1 + tanh(z)) / 2 is sigmoid(2z)
        values *= tl.sigmoid(values * (1 + 0.044715 * values * values) * _GELU_SCALE)
    _store_rounded(values, out, scales, width, block)


@triton.jit
def _round_normalized(
    x: tl.tensor,
    delta: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    eps: float,
    out: tl.tensor,
    scales: tl.tensor,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    values = normalized(x, delta, weight, bias, eps, width, block)
    _store_rounded(values, out, scales, width, block)


def round_activated(x: Tensor, activation: str) -> Rounded:
    return _launch(_round_activated, x, x.shape[-1] // (1 + (activation == "gate")), activation)


def round_normalized(
    x: Tensor, delta: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float
) -> Rounded:
    assert delta is None or delta.is_contiguous()
    return _launch(_round_normalized, x, x.shape[-1], delta, weight, bias, eps)


def _launch(kernel: Any, x: Tensor, width: int, *arguments: object) -> Rounded:
    assert x.is_contiguous()
    rows, block = x.numel() // x.shape[-1], triton.next_power_of_2(width)
    out = x.new_empty((*x.shape[:-1], width), dtype=FORMAT)
    scales = x.new_empty((rows, 1), dtype=torch.float32)
    warps = min(16, max(4, block // 512))  # so that a wide row still fits the registers
    kernel[(rows,)](x, *arguments, out, scales, width, block, num_warps=warps)
    return Rounded(out, scales)
