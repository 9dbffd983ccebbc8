"""The matrix product behind every layer."""

from collections.abc import Callable
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from caption_assets.engine.kernels import fp8, pointwise
from caption_assets.engine.kernels.config import KernelConfig
from caption_assets.engine.kernels.int8 import int8_product

T = TypeVar("T")
Kernel = Callable[[Tensor], Tensor]
_MOST_SPLIT_ROWS = 256
_PANEL_WIDTHS = range(384, 95, -16)  # outputs. A narrower panel is slow with many rows


class Linear:
    """`first(x) @ weight.T + bias`, then tanh-GELU if asked. An `exact` one is never quantised."""

    def __init__(
        self,
        kernels: KernelConfig,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        first: pointwise.Activation = "none",
        gelu: bool = False,
        exact: bool = False,
    ) -> None:
        self.parameters = weight.numel()
        self.outputs = len(weight)
        self.of_rounded: Callable[[fp8.Rounded], Tensor] | None = None  # the product, if in fp8
        self._kernels, self._first = kernels, first
        bias = None if bias is None else kernels.place(bias)
        if kernels.quantize == "fp8" and not exact and fp8.fits_fp8(weight):
            self.of_rounded = _then_gelu(fp8.fp8_product(kernels, weight, bias), gelu)
        elif kernels.quantize == "int8" and not exact:
            self._run = _int8(kernels, weight, bias, gelu)
        else:
            build = {"plain": _plain, "split": _split, "onednn": _onednn, "cublaslt": _cublaslt}
            self._run = build[kernels.linear](kernels, weight, bias, gelu)

    def __call__(self, x: Tensor) -> Tensor:
        if self.of_rounded:
            return self.of_rounded(fp8.round_activated(self._kernels, x, self._first))
        return self._run(pointwise.activate(self._kernels, x, self._first))


def product(kernels: KernelConfig, x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T`, for a weight as it is stored."""
    threads = torch.get_num_threads()
    few = x.numel() <= _MOST_SPLIT_ROWS * x.shape[-1]
    if kernels.linear != "split" or not few or threads == 1 or len(weight) % threads:
        return F.linear(x, weight)
    return _by_panels(x, weight.unflatten(0, (threads, -1)).mT)


def _by_panels(x: Tensor, panels: Tensor) -> Tensor:
    """For a weight cut into [panels, inputs, width].

    Each thread reads only its own panels. With few rows, that read is the cost.
    """
    shares = torch.bmm(x.flatten(0, -2).expand(len(panels), -1, -1), panels)
    return shares.transpose(0, 1).reshape(*x.shape[:-1], -1)


def _plain(kernels: KernelConfig, weight: Tensor, bias: Tensor | None, gelu: bool) -> Kernel:
    weight = kernels.place(weight)

    def run(x: Tensor) -> Tensor:
        if x.is_cpu and x.dtype == torch.float32:
            x = product(kernels, x, weight)
            x = x if bias is None else x.add_(bias)  # F.linear would first copy it to every row
        else:
            x = F.linear(x, weight, bias)
        return pointwise.gelu(x) if gelu else x

    return run


def _split(kernels: KernelConfig, weight: Tensor, bias: Tensor | None, gelu: bool) -> Kernel:
    """Each panel is stored in one piece, in the order in which a product reads it."""
    threads = torch.get_num_threads()
    width = next((n for n in _PANEL_WIDTHS if len(weight) % (n * threads) == 0), None)
    if width is None:
        return _plain(kernels, weight, bias, gelu)
    cut = weight.unflatten(0, (-1, width)).mT
    panels = torch.empty(cut.shape, dtype=kernels.dtype).copy_(cut)
    if bias is None:
        return _then_gelu(lambda x: _by_panels(x, panels), gelu)
    return _then_gelu(lambda x: _by_panels(x, panels).add_(bias), gelu)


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
    return _then_gelu(int8_product(weight, bias), gelu)


def _then_gelu(run: Callable[[T], Tensor], gelu: bool) -> Callable[[T], Tensor]:
    return (lambda x: pointwise.gelu(run(x))) if gelu else run
