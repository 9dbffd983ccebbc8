"""Small layers that the families share, built from a checkpoint's tensors by name."""

import torch
from torch import Tensor

from caption_assets.engine.kernels import fp8, pointwise
from caption_assets.engine.kernels.config import KernelConfig
from caption_assets.engine.kernels.linear import Linear
from caption_assets.models.checkpoint import Checkpoint


class Weights:
    """The tensors under one prefix, and the kernels that will compute with them."""

    def __init__(self, checkpoint: Checkpoint, kernels: KernelConfig, prefix: str = "") -> None:
        self.checkpoint = checkpoint
        self.kernels = kernels
        self._prefix = prefix

    def __truediv__(self, name: str) -> "Weights":
        return Weights(self.checkpoint, self.kernels, f"{self._prefix}{name}.")

    def __contains__(self, name: str) -> bool:
        return self._prefix + name in self.checkpoint

    def stored(self, name: str) -> Tensor:
        return self.checkpoint[self._prefix + name]

    def tensor(self, name: str) -> Tensor:
        return self.kernels.place(self.stored(name))

    def linear(
        self,
        *names: str,
        first: pointwise.Activation = "none",
        gelu: bool = False,
        exact: bool = False,
    ) -> Linear:
        """Several names are fused into one product. A convolution over patches is one too."""

        def fused(kind: str) -> Tensor:
            parts = [self.stored(f"{name}.{kind}") for name in names]
            return torch.cat(parts) if len(parts) > 1 else parts[0]

        bias = fused("bias") if f"{names[0]}.bias" in self else None
        weight = fused("weight").flatten(1)
        return Linear(self.kernels, weight, bias, first=first, gelu=gelu, exact=exact)

    def gelu_mlp(self, up: str, down: str) -> tuple[Linear, Linear]:
        """GELU joins the first product's kernel, or in fp8 the rounding for the second."""
        if self.kernels.quantize == "fp8":
            return self.linear(up), self.linear(down, first="gelu")
        return self.linear(up, gelu=True), self.linear(down)


class Norm:
    """Layer norm, or RMS norm where the checkpoint has no bias."""

    def __init__(self, weights: Weights, eps: float) -> None:
        self._kernels, self._eps = weights.kernels, eps
        self._weight = weights.tensor("weight")
        self._bias = weights.tensor("bias") if "bias" in weights else None

    def __call__(self, x: Tensor, delta: Tensor | None = None) -> Tensor:
        """First adds `delta` to `x` in place. A block leaves its last sum to the next norm."""
        return pointwise.norm(self._kernels, x, delta, self._weight, self._bias, self._eps)

    def into(self, linear: Linear, x: Tensor, delta: Tensor | None) -> Tensor:
        """`linear(self(x, delta))`. For a product in fp8, the norm's kernel also rounds."""
        if not linear.of_rounded:
            return linear(self(x, delta))
        norm = (self._weight, self._bias, self._eps)
        return linear.of_rounded(fp8.round_normalized(self._kernels, x, delta, *norm))


def rope_frequencies(size: int, theta: float, device: torch.device) -> Tensor:
    """[size / 2], in float32: bfloat16 cannot tell position 257 from 256."""
    return (1.0 / theta ** (torch.arange(0, size, 2).float() / size)).to(device)


def decoder_flops(body: int, head: int, attention_width: int, prompt: int, output: int) -> float:
    """For one caption, from the parameters of the blocks and of the head, and from its tokens."""
    tokens = prompt + output - 1  # the last one is never fed back
    return 2 * (body * tokens + head * output + attention_width * tokens**2)
