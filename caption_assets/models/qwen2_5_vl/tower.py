"""Qwen2.5-VL's vision tower: any resolution, and in most blocks attention within windows."""

import functools
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from caption_assets.engine.kernels.attention import Attend, packed_attention
from caption_assets.engine.kernels.linear import Linear
from caption_assets.engine.kernels.pointwise import Rotation
from caption_assets.models.entry import ModelConfig
from caption_assets.models.layers import Norm, Weights
from caption_assets.models.pixels import Normalizer
from caption_assets.models.qwen2_5_vl.patches import Patches

_EPS = 1e-6


@dataclass(frozen=True)
class _Layout:
    """One size of picture."""

    order: Tensor  # the units, window by window
    back: Tensor  # undoes that order
    angles: Tensor  # [patches, head_size / 2], in that order
    windows: list[int]  # their sizes in patches


class _Block:
    def __init__(self, weights: Weights, heads: int) -> None:
        self._heads = heads
        self._norm1, self._norm2 = (Norm(weights / name, _EPS) for name in ("norm1", "norm2"))
        self._qkv = weights.linear("attn.qkv")
        self._out = weights.linear("attn.proj")
        # The published width, 3420, is no multiple of 8, which tensor cores need. Zeros pad it.
        mlp = weights / "mlp"
        down = mlp.stored("down_proj.weight")
        extra = -down.shape[1] % 64
        names = ("gate_proj", "up_proj")
        self._up = Linear(
            weights.kernels,
            torch.cat([F.pad(mlp.stored(f"{name}.weight"), (0, 0, 0, extra)) for name in names]),
            torch.cat([F.pad(mlp.stored(f"{name}.bias"), (0, extra)) for name in names]),
        )
        self._down = Linear(
            weights.kernels, F.pad(down, (0, extra)), mlp.stored("down_proj.bias"), first="gate"
        )
        self.parameters = self._qkv.parameters + self._out.parameters + 3 * down.numel()
        self.footprint = 2 * (self._qkv.outputs + self._up.outputs)

    def __call__(self, x: Tensor, delta: Tensor | None, rotate: Rotation, attend: Attend) -> Tensor:
        qkv = self._norm1.into(self._qkv, x, delta).unflatten(-1, (3 * self._heads, -1))
        rotate(qkv[:, : -self._heads])
        delta = self._out(attend(*qkv.chunk(3, 1)).flatten(1))
        return self._down(self._norm2.into(self._up, x, delta))


class QwenTower:
    def __init__(self, weights: Weights, config: ModelConfig, normalize: Normalizer) -> None:
        self._kernels = weights.kernels
        self.patches = patches = Patches(config, normalize)
        self._window = config["window_size"] // patches.unit
        self._full = frozenset(config["fullatt_block_indexes"])
        self._embed = Linear(weights.kernels, patches.kernel(weights), exact=True)
        heads = config["num_heads"]
        self._blocks = [_Block(weights / f"blocks.{n}", heads) for n in range(config["depth"])]
        self._norm = Norm(weights / "merger.ln_q", _EPS)
        self._merger = [weights.linear(f"merger.mlp.{n}", exact=True) for n in (0, 2)]
        self._layout = functools.lru_cache(256)(self._lay_out)
        self.footprint = self._blocks[0].footprint

    def __call__(self, pictures: list[Tensor]) -> list[Tensor]:
        """Each uint8 [3, height, width] -> its [tokens, text width], row by row."""
        patches, layouts = [], []
        for units, grid in self.patches.cut(pictures):
            layouts += [self._layout(*grid)] * len(units)
            patches.append(units[:, layouts[-1].order].flatten(0, 2))

        wholes = [len(layout.angles) for layout in layouts]
        windows = [size for layout in layouts for size in layout.windows]
        full = packed_attention(self._kernels, wholes, wholes, causal=False)
        windowed = packed_attention(self._kernels, windows, windows, causal=False)
        rotate = Rotation(self._kernels, torch.cat([layout.angles for layout in layouts]))
        x, delta = self._embed(torch.cat(patches)), None
        for index, block in enumerate(self._blocks):
            delta = block(x, delta, rotate, full if index in self._full else windowed)
        x = self._norm(x, delta).view(len(x) // self.patches.merge**2, -1)
        tokens = self._merger[1](F.gelu(self._merger[0](x)))
        parts = tokens.split([len(layout.order) for layout in layouts])
        return [part[layout.back] for part, layout in zip(parts, layouts, strict=True)]

    def flops(self, rows: int, columns: int) -> float:
        windows = self._layout(rows, columns).windows
        patches, full = sum(windows), len(self._full)
        products = patches * (self._embed.parameters + sum(b.parameters for b in self._blocks))
        products += rows * columns * sum(layer.parameters for layer in self._merger)
        pairs = full * patches**2 + (len(self._blocks) - full) * sum(n * n for n in windows)
        return 2 * products + 4 * pairs * self._embed.outputs

    def _lay_out(self, rows: int, columns: int) -> _Layout:
        units = torch.cartesian_prod(torch.arange(rows), torch.arange(columns))  # [units, 2]
        window = units[:, 0] // self._window * columns + units[:, 1] // self._window
        order = window.argsort(stable=True)
        angles = self.patches.angles(rows, columns)[order].flatten(0, 1)
        sizes = window.unique(return_counts=True)[1] * self.patches.merge**2
        send = self._kernels.send
        return _Layout(send(order), send(order.argsort()), send(angles), sizes.tolist())
