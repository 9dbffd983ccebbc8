"""A product in int8 on a CPU. Each token has its own scale, so none depends on its batch."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

_MOST_MIXED = 32  # channels; mixing n of them costs as much as n more outputs in float32


def has_vnni() -> bool:
    """Every CPU with AMX has it too."""
    features = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
    return torch.cpu._is_vnni_supported() or bool(features.get("avx_vnni"))


def weight_limit() -> int:
    """Without VNNI, pairs of products are added in 16 bits, which 7-bit weights cannot overflow."""
    return 127 if has_vnni() else 63


def int8_product(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """`x @ weight.T + bias`, in the dtype of `x`."""
    weight = _mix(weight.float())
    scales = weight.abs().amax(1).clamp_(min=1e-12) / weight_limit()
    rounded = weight.div_(scales[:, None]).round_().to(torch.int8)
    packed = torch.ops.onednn.qlinear_prepack(rounded, [1024, rounded.shape[1]])
    zeros = torch.zeros(len(scales), dtype=torch.long)
    qlinear = torch.ops.onednn.qlinear_pointwise.default

    def run(x: Tensor) -> Tensor:
        mixed = _mix(x.float())
        steps = mixed.abs().amax(-1, keepdim=True).clamp_(min=1e-12).div_(127)
        unsigned = mixed.div_(steps).round_().to(torch.int8).view(torch.uint8).bitwise_xor_(128)
        y = qlinear(
            unsigned, 1.0, 128, packed, scales, zeros, None, 1.0, 0, x.dtype, "none", [], ""
        )
        return y.mul_(steps) if bias is None else torch.addcmul(bias, y, steps, out=y)

    return run


def _mix(x: Tensor) -> Tensor:
    """Rotates each run of channels, which spreads an outlier over all of them.

    Inputs and weights are rotated alike, so their product is unchanged.
    """
    size = math.gcd(x.shape[-1], _MOST_MIXED)
    return (x.reshape(-1, size) @ _hadamard(size)).view(x.shape)


@functools.cache
def _hadamard(size: int) -> Tensor:
    """Orthonormal, with entries of one magnitude. `size` is a power of two."""
    if size == 1:
        return torch.ones(1, 1)
    return torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]) / 2**0.5, _hadamard(size // 2))
