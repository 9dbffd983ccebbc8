"""Qwen3-VL's vision tower: any resolution, full attention, and features from several depths."""

import functools
import math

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


class _Block:
    def __init__(self, weights: Weights, heads: int) -> None:
        self._heads = heads
        self._norm1, self._norm2 = (Norm(weights / name, _EPS) for name in ("norm1", "norm2"))
        self._qkv = weights.linear("attn.qkv")
        self._out = weights.linear("attn.proj")
        self._up, self._down = weights.gelu_mlp("mlp.linear_fc1", "mlp.linear_fc2")
        self.parameters = sum(x.parameters for x in (self._qkv, self._out, self._up, self._down))
        self.footprint = 2 * (self._qkv.outputs + self._up.outputs)

    def __call__(self, x: Tensor, delta: Tensor | None, rotate: Rotation, attend: Attend) -> Tensor:
        qkv = self._norm1.into(self._qkv, x, delta).unflatten(-1, (3 * self._heads, -1))
        rotate(qkv[:, : -self._heads])
        delta = self._out(attend(*qkv.chunk(3, 1)).flatten(1))
        return self._down(self._norm2.into(self._up, x, delta))


class _Merger:
    """Makes a token of each unit's patches. It normalises them one by one, or as a whole."""

    def __init__(self, weights: Weights, unit_width: int, norm_width: int) -> None:
        self._unit_width, self._norm_width = unit_width, norm_width
        self._norm = Norm(weights / "norm", _EPS)
        self._up, self._down = (weights.linear(f"linear_fc{n}", exact=True) for n in (1, 2))
        self.parameters = self._up.parameters + self._down.parameters
        self.outputs = self._down.outputs

    def __call__(self, x: Tensor, delta: Tensor | None) -> Tensor:
        """Adds `delta` to `x` in place."""
        x = x.view(-1, self._norm_width)
        normed = self._norm(x, None if delta is None else delta.reshape(x.shape))
        return self._down(F.gelu(self._up(normed.view(-1, self._unit_width))))


class Qwen3Tower:
    def __init__(self, weights: Weights, config: ModelConfig, normalize: Normalizer) -> None:
        self._kernels = kernels = weights.kernels
        self.patches = patches = Patches(config, normalize)
        self._embed = Linear(
            kernels, patches.kernel(weights), weights.stored("patch_embed.proj.bias"), exact=True
        )
        table = weights.stored("pos_embed.weight").to(kernels.device, torch.float32)
        side, width = math.isqrt(len(table)), table.shape[1]
        self._positions = table.view(1, side, side, width).permute(0, 3, 1, 2)  # channels last
        heads, unit_width = config["num_heads"], width * patches.merge**2
        self._blocks = [_Block(weights / f"blocks.{n}", heads) for n in range(config["depth"])]
        self._merger = _Merger(weights / "merger", unit_width, width)
        self._deepstack = {
            block: _Merger(weights / f"deepstack_merger_list.{n}", unit_width, unit_width)
            for n, block in enumerate(config["deepstack_visual_indexes"])
        }
        self._angles = functools.lru_cache(256)(
            lambda rows, columns: kernels.send(patches.angles(rows, columns).flatten(0, 1))
        )
        features = (1 + len(self._deepstack)) * self._merger.outputs // patches.merge**2
        self.footprint = self._blocks[0].footprint + 2 * features

    def __call__(self, pictures: list[Tensor]) -> list[Tensor]:
        """Each uint8 [3, height, width] -> its [tokens, text width * (1 + DeepStack layers)]."""
        groups = list(self.patches.cut(pictures))
        x = self._embed(torch.cat([units.flatten(0, 2) for units, _ in groups]))
        sizes = [math.prod(units.shape[:3]) for units, _ in groups]
        for part, (_, grid) in zip(x.split(sizes), groups, strict=True):
            positions = self._positions_of(*grid)
            part.view(-1, *positions.shape).add_(positions)

        angles = [self._angles(*grid) for units, grid in groups for _ in range(len(units))]
        lengths = [len(picture) for picture in angles]
        attend = packed_attention(self._kernels, lengths, lengths, causal=False)
        rotate = Rotation(self._kernels, torch.cat(angles))
        deep: list[Tensor] = []
        delta = None
        for index, block in enumerate(self._blocks):
            delta = block(x, delta, rotate, attend)
            if index in self._deepstack:
                deep.append(self._deepstack[index](x, delta))
                delta = None
        tokens = torch.cat([self._merger(x, delta), *deep], 1)
        return list(tokens.split([length // self.patches.merge**2 for length in lengths]))

    def flops(self, rows: int, columns: int) -> float:
        patches = rows * columns * self.patches.merge**2
        products = patches * (self._embed.parameters + sum(b.parameters for b in self._blocks))
        products += rows * columns * (1 + len(self._deepstack)) * self._merger.parameters
        return 2 * products + 4 * len(self._blocks) * patches**2 * self._embed.outputs

    def _positions_of(self, rows: int, columns: int) -> Tensor:
        """The learned square, stretched over a picture: [rows, columns, merge, merge, width].

        Not remembered, as each size would hold as much memory as its picture's activations.
        """
        merge = self.patches.merge
        size = (rows * merge, columns * merge)
        stretched = F.interpolate(self._positions, size, mode="bilinear", align_corners=True)
        return stretched.view(-1, rows, merge, columns, merge).permute(1, 3, 2, 4, 0)
