"""The matrix product behind every layer."""

import torch
import torch.nn.functional as F
from torch import Tensor

from caption_assets.engine.hardware import Hardware


class Linear:
    """`x @ weight.T + bias`, then tanh-GELU if asked.

    On x86 CPUs the weight is laid out once for oneDNN, which also applies GELU while the output
    is still in cache.
    """

    def __init__(
        self, hardware: Hardware, weight: Tensor, bias: Tensor | None = None, *, gelu: bool = False
    ) -> None:
        self.parameters = weight.numel()
        self._gelu = gelu
        self._packed = hardware.linear == "onednn"
        self._bias = None if bias is None else hardware.place(bias)
        self._weight = hardware.place(weight)
        if self._packed:
            self._weight = torch.ops.mkldnn._reorder_linear_weight(self._weight, 1024)

    def __call__(self, x: Tensor) -> Tensor:
        if self._packed:
            after, algorithm = ("gelu", "tanh") if self._gelu else ("none", "")
            return torch.ops.mkldnn._linear_pointwise(
                x, self._weight, self._bias, after, [], algorithm
            )
        x = F.linear(x, self._weight, self._bias)
        return F.gelu(x, approximate="tanh") if self._gelu else x
