"""The steps between matrix products: in torch, or each as one Triton kernel."""

import functools
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor

from caption_assets.engine.kernels.config import KernelConfig


@functools.cache
def triton() -> ModuleType:
    """Imported on first use, as only torch's CUDA builds for Linux bring Triton."""
    from caption_assets.engine.kernels import triton_kernels

    return triton_kernels


def norm(
    kernels: KernelConfig,
    x: Tensor,
    delta: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
) -> Tensor:
    """Adds `delta` to `x` in place. Returns its layer norm, or with no bias its RMS norm."""
    if kernels.pointwise == "triton":
        return triton().norm(x, delta, weight, bias, eps)
    if delta is not None:
        x += delta
    if bias is None:
        return F.rms_norm(x, weight.shape, weight, eps)
    return F.layer_norm(x, weight.shape, weight, bias, eps)


def gate(kernels: KernelConfig, x: Tensor) -> Tensor:
    """SwiGLU: [tokens, 2 * width] -> [tokens, width]"""
    if kernels.pointwise == "triton":
        return triton().gate(x)
    gates, values = x.chunk(2, -1)
    return F.silu(gates) * values


def store(kernels: KernelConfig, cache: Tensor, x: Tensor, blocks: Tensor, offsets: Tensor) -> None:
    """Puts [tokens, heads, head_size] into [blocks, heads, block_size, head_size]."""
    if kernels.pointwise == "triton":
        triton().store(cache, x, blocks, offsets)
    else:
        cache[blocks, :, offsets] = x


class Rotation:
    """Rotary position embedding by float32 angles of [tokens, pairs]."""

    def __init__(self, kernels: KernelConfig, angles: Tensor) -> None:
        self._fused = kernels.pointwise == "triton"
        self._pairs = angles.shape[1]
        cos, sin = angles.cos(), angles.sin()
        if not self._fused:
            cos = torch.cat([cos, cos], -1)[:, None].to(kernels.dtype)
            sin = torch.cat([-sin, sin], -1)[:, None].to(kernels.dtype)
        self._cos, self._sin = cos.contiguous(), sin.contiguous()

    def __call__(self, x: Tensor) -> None:
        """Turns the first 2 * pairs numbers of each head of [tokens, heads, head_size] in place."""
        if self._fused:
            triton().rotate(x, self._cos, self._sin)
        else:
            x = x[:, :, : 2 * self._pairs]
            torch.addcmul(x * self._cos, x.roll(self._pairs, -1), self._sin, out=x)
