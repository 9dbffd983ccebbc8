"""The matrix product behind every layer."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from caption_assets.engine.kernels.config import KernelConfig
from caption_assets.engine.kernels.fp8 import fits_fp8, fp8_product
from caption_assets.engine.kernels.int8 import int8_product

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
        build = {"onednn": _onednn, "cublaslt": _cublaslt}.get(kernels.linear, _plain)
        if kernels.quantize == "int8" and not exact:
            build = _int8
        elif kernels.quantize == "fp8" and not exact and fits_fp8(weight):
            build = _fp8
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
    run = int8_product(weight, bias)
    return (lambda x: _gelu(run(x))) if gelu else run


def _fp8(kernels: KernelConfig, weight: Tensor, bias: Tensor | None, gelu: bool) -> Kernel:
    run = fp8_product(kernels, weight, bias)
    return (lambda x: _gelu(run(x))) if gelu else run


def _gelu(x: Tensor) -> Tensor:
    if x.is_cpu and x.dtype == torch.float32:
        # (1 + tanh(z)) / 2 is sigmoid(2z), which torch computes three times as fast.
        return torch.addcmul(_GELU_LINEAR, x, x, value=_GELU_CUBIC).mul_(x).sigmoid_().mul_(x)
    return F.gelu(x, approximate="tanh")
