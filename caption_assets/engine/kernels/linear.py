"""The matrix product behind every layer."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from caption_assets.engine.kernels.config import KernelConfig

_MOST_SPLIT_ROWS = 256
_GELU_LINEAR = torch.tensor(2 * (2 / torch.pi) ** 0.5)
_GELU_CUBIC = 0.044715 * float(_GELU_LINEAR)


class Linear:
    """`x @ weight.T + bias`, then tanh-GELU if asked. An `exact` one is never quantised."""

    def __init__(
        self,
        kernels: KernelConfig,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        gelu: bool = False,
        exact: bool = False,
    ) -> None:
        self.parameters = weight.numel()
        self.outputs = len(weight)
        kernel = "int8" if kernels.quantize == "int8" and not exact else kernels.linear
        build = {"onednn": _onednn, "cublaslt": _cublaslt, "int8": _int8}.get(kernel, _plain)
        self._run = build(kernels, weight, None if bias is None else kernels.place(bias), gelu)

    def __call__(self, x: Tensor) -> Tensor:
        return self._run(x)


Kernel = Callable[[Tensor], Tensor]


def product(kernels: KernelConfig, x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T`, for a weight as it is stored."""
    threads = torch.get_num_threads()
    few = x.numel() <= _MOST_SPLIT_ROWS * x.shape[-1]
    if kernels.linear != "split" or not few or threads == 1 or len(weight) % threads:
        return F.linear(x, weight)
    # Each thread reads only its own share of the weight. With few rows, that read is the cost.
    rows = x.flatten(0, -2).expand(threads, -1, -1)
    shares = torch.bmm(rows, weight.unflatten(0, (threads, -1)).mT)
    return shares.transpose(0, 1).reshape(*x.shape[:-1], -1)


def _plain(kernels: KernelConfig, weight: Tensor, bias: Tensor | None, gelu: bool) -> Kernel:
    weight = kernels.place(weight)

    def run(x: Tensor) -> Tensor:
        if x.is_cpu and x.dtype == torch.float32:
            x = product(kernels, x, weight)
            x = x if bias is None else x.add_(bias)  # F.linear would first copy it to every row
        else:
            x = F.linear(x, weight, bias)
        return _gelu(x) if gelu else x

    return run


def _onednn(kernels: KernelConfig, weight: Tensor, bias: Tensor | None, gelu: bool) -> Kernel:
    """The weight is laid out once, and GELU is applied while the output is still in cache."""
    packed = torch.ops.mkldnn._reorder_linear_weight(kernels.place(weight), 1024)
    after, algorithm = ("gelu", "tanh") if gelu else ("none", "")
    return lambda x: torch.ops.mkldnn._linear_pointwise(x, packed, bias, after, [], algorithm)


def _cublaslt(kernels: KernelConfig, weight: Tensor, bias: Tensor | None, gelu: bool) -> Kernel:
    """GELU is applied before the product leaves the registers."""
    if bias is None or not gelu:
        return _plain(kernels, weight, bias, gelu)
    columns = kernels.place(weight).T

    def run(x: Tensor) -> Tensor:
        y = torch._addmm_activation(bias, x.flatten(0, -2), columns, use_gelu=True)
        return y.unflatten(0, x.shape[:-1])

    return run


def _int8(kernels: KernelConfig, weight: Tensor, bias: Tensor | None, gelu: bool) -> Kernel:
    """A scale for each output and for each token, so a token never depends on its batch."""
    # Without VNNI, pairs of products are added in 16 bits, which 7-bit weights cannot overflow.
    top = 127 if torch.cpu._is_vnni_supported() else 63
    weight = weight.float()
    scales = weight.abs().amax(1).clamp_(min=1e-12) / top
    rounded = (weight / scales[:, None]).round_().to(torch.int8)
    packed = torch.ops.onednn.qlinear_prepack(rounded, [1024, rounded.shape[1]])
    zeros = torch.zeros(len(scales), dtype=torch.long)

    def run(x: Tensor) -> Tensor:
        gains = 126 / x.abs().amax(-1, keepdim=True).clamp_(min=1e-12)  # bf16 may round 127 up
        unsigned = (x * gains).round_().to(torch.int8).view(torch.uint8).bitwise_xor_(128)
        y = torch.ops.onednn.qlinear_pointwise(
            unsigned, 1.0, 128, packed, scales, zeros, None, 1.0, 0, x.dtype, "none", [], ""
        )
        y = y.div_(gains) if bias is None else torch.addcdiv(bias, y, gains, out=y)
        return _gelu(y) if gelu else y

    return run


def _gelu(x: Tensor) -> Tensor:
    if x.is_cpu and x.dtype == torch.float32:
        # (1 + tanh(z)) / 2 is sigmoid(2z), which torch computes three times as fast.
        return torch.addcmul(_GELU_LINEAR, x, x, value=_GELU_CUBIC).mul_(x).sigmoid_().mul_(x)
    return F.gelu(x, approximate="tanh")
