"""The SigLIP vision tower, for square tiles of its native size."""

from dataclasses import dataclass

from torch import Tensor

from caption_assets.engine.kernels.attention import tile_attention
from caption_assets.models.layers import Norm, Weights


@dataclass(frozen=True)
class Names:
    """What a checkpoint calls the tower's parts. The defaults are transformers'."""

    embed: str = "embeddings.patch_embedding"
    positions: str = "embeddings.position_embedding.weight"
    blocks: str = "encoder.layers"
    norms: tuple[str, str] = ("layer_norm1", "layer_norm2")
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    out: str = "self_attn.out_proj"
    last_norm: str | None = "post_layernorm"  # None: the last block's output is taken as it is


class _Block:
    def __init__(self, weights: Weights, names: Names, heads: int, eps: float) -> None:
        self._kernels = weights.kernels
        self._heads = heads
        self._norm1, self._norm2 = (Norm(weights / name, eps) for name in names.norms)
        self._qkv = weights.linear(*names.qkv)
        self._out = weights.linear(names.out)
        self._up = weights.linear("mlp.fc1", gelu=True)
        self._down = weights.linear("mlp.fc2")
        self.parameters = sum(x.parameters for x in (self._qkv, self._out, self._up, self._down))
        self.footprint = 2 * (self._qkv.outputs + self._up.outputs)

    def __call__(self, x: Tensor, delta: Tensor | None) -> Tensor:
        qkv = self._qkv(self._norm1(x, delta)).unflatten(-1, (3, self._heads, -1))
        delta = self._out(tile_attention(self._kernels, qkv))
        return self._down(self._up(self._norm2(x, delta)))


class Encoder:
    """The blocks and the last norm, which SigLIP's text tower has too."""

    def __init__(self, weights: Weights, names: Names, layers: int, heads: int, eps: float) -> None:
        self.blocks = [
            _Block(weights / f"{names.blocks}.{index}", names, heads, eps)
            for index in range(layers)
        ]
        self._norm = Norm(weights / names.last_norm, eps) if names.last_norm else None

    def __call__(self, x: Tensor) -> Tensor:
        delta = None
        for block in self.blocks:
            delta = block(x, delta)
        if self._norm:
            return self._norm(x, delta)
        return x if delta is None else x + delta


class SiglipTower:
    def __init__(
        self, weights: Weights, names: Names, *, patch: int, layers: int, heads: int, eps: float
    ) -> None:
        self._patch = patch
        self._embed = weights.linear(names.embed, exact=True)
        # A whole tile uses each position once and in order, so no ids need computing.
        self._positions = weights.tensor(names.positions)
        self._encoder = Encoder(weights, names, layers, heads, eps)

        patches, width = self._positions.shape[-2:]
        self.grid = round(patches**0.5)  # patches along a side
        parameters = self._embed.parameters + sum(
            block.parameters for block in self._encoder.blocks
        )
        self.flops = 2 * parameters * patches + 4 * layers * patches**2 * width
        self.footprint = self._encoder.blocks[0].footprint

    def __call__(self, pixels: Tensor) -> Tensor:
        """[tiles, 3, side, side], normalised -> [tiles, grid * grid, width]"""
        grid, patch = self.grid, self._patch
        pixels = pixels[:, :, : grid * patch, : grid * patch]  # 27 patches of 14 leave 6 px of 384
        patches = pixels.reshape(-1, 3, grid, patch, grid, patch).permute(0, 2, 4, 1, 3, 5)
        x = self._embed(patches.reshape(-1, grid * grid, 3 * patch * patch)) + self._positions
        return self._encoder(x)
