"""The steps between matrix products: in torch, or each as one Triton kernel."""

import functools
from types import ModuleType
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from caption_assets.engine.kernels.config import KernelConfig

Activation = Literal["none", "gelu", "gate"]
_GELU_LINEAR = torch.tensor(2 * (2 / torch.pi) ** 0.5)
_GELU_CUBIC = 0.044715 * float(_GELU_LINEAR)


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


def activate(kernels: KernelConfig, x: Tensor, activation: Activation) -> Tensor:
    if activation == "none":
        return x
    return gelu(x) if activation == "gelu" else gate(kernels, x)


def gelu(x: Tensor) -> Tensor:
    if x.is_cpu and x.dtype == torch.float32:
        # (1 + tanh(z)) / 2 is sigmoid(2z), which torch computes three times as fast.
        return torch.addcmul(_GELU_LINEAR, x, x, value=_GELU_CUBIC).mul_(x).sigmoid_().mul_(x)
    return F.gelu(x, approximate="tanh")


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

    def __call__(self, x: Tensor, gains: Tensor | None = None, eps: float = 0.0) -> None:
        """Turns the first 2 * pairs numbers of each head of [tokens, heads, head_size] in place.

        With `gains` of [heads, head_size], each head is first replaced by its RMS norm.
        """
        if self._fused:
            triton().rotate(x, self._cos, self._sin, gains, eps)
            return
        if gains is not None:
            torch.mul(F.rms_norm(x, x.shape[2:], eps=eps), gains, out=x)
        x = x[:, :, : 2 * self._pairs]
        torch.addcmul(x * self._cos, x.roll(self._pairs, -1), self._sin, out=x)
