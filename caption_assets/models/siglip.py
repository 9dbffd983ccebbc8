"""The SigLIP vision tower, for square tiles of its native size."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from caption_assets.engine.kernels.attention import tile_attention
from caption_assets.engine.kernels.int8_tower import FloatEncoder, offer_openvino
from caption_assets.engine.kernels.static_int8 import Block, Layer
from caption_assets.models.calibration import cached_calibration, drawn_pictures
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
        self._up, self._down = weights.gelu_mlp("mlp.fc1", "mlp.fc2")

    def __call__(self, x: Tensor, delta: Tensor | None) -> Tensor:
        qkv = self._norm1.into(self._qkv, x, delta).unflatten(-1, (3, self._heads, -1))
        delta = self._out(tile_attention(self._kernels, qkv))
        return self._down(self._norm2.into(self._up, x, delta))


class Encoder:
    """The blocks and the last norm, which SigLIP's text tower has too."""

    def __init__(
        self,
        weights: Weights,
        names: Names,
        layers: int,
        heads: int,
        eps: float,
        *,
        streamed: bool = False,
    ) -> None:
        """If `streamed`, each call reads the blocks from the file, one at a time."""

        def read() -> Iterator[_Block]:
            for index in range(layers):
                yield _Block(weights / f"{names.blocks}.{index}", names, heads, eps)

        self._blocks = read if streamed else list(read()).__iter__
        self._norm = Norm(weights / names.last_norm, eps) if names.last_norm else None

    def __call__(self, x: Tensor) -> Tensor:
        delta = None
        for block in self._blocks():
            delta = block(x, delta)
        if self._norm:
            return self._norm(x, delta)
        return x if delta is None else x + delta


def float_encoder(
    weights: Weights, names: Names, layers: int, heads: int, eps: float
) -> FloatEncoder:
    """The tensors of an `Encoder`, for quantising."""

    def layer(under: Weights, *parts: str) -> Layer:
        kinds = ([under.stored(f"{part}.{kind}") for part in parts] for kind in Layer._fields)
        return Layer(*(torch.cat(tensors).float() for tensors in kinds))

    def blocks() -> Iterator[Block]:
        for index in range(layers):
            under = weights / f"{names.blocks}.{index}"
            q, k, v = map(Layer, *(fused.chunk(3) for fused in layer(under, *names.qkv)))
            norm1, norm2, out, up, down = (
                layer(under, name) for name in (*names.norms, names.out, "mlp.fc1", "mlp.fc2")
            )
            yield Block(norm1, q, k, v, out, norm2, up, down)

    last_norm = layer(weights, names.last_norm) if names.last_norm else None
    return FloatEncoder(blocks, last_norm, heads, eps)


class SiglipTower:
    def __init__(
        self, weights: Weights, names: Names, *, patch: int, layers: int, heads: int, eps: float
    ) -> None:
        self._patch = patch
        self._embed = weights.linear(names.embed, exact=True)
        # A whole tile uses each position once and in order, so no ids need computing.
        self._positions = weights.tensor(names.positions)
        patches, width = self._positions.shape[-2:]
        self.grid = round(patches**0.5)  # patches along a side

        fast = None
        if weights.kernels.quantize == "int8":
            samples = self._embed_patches(weights.kernels.place(drawn_pictures(self.grid * patch)))
            floats = float_encoder(weights, names, layers, heads, eps)
            fast = offer_openvino(weights.kernels, floats, samples, cached_calibration)
        self._encoder: Callable[[Tensor], Tensor] = fast or Encoder(
            weights, names, layers, heads, eps
        )

        hidden = len(weights.stored(f"{names.blocks}.0.mlp.fc1.bias"))
        parameters = self._embed.parameters + layers * width * (4 * width + 2 * hidden)
        self.flops = 2 * parameters * patches + 4 * layers * patches**2 * width
        self.footprint = 2 * (3 * width + hidden)

    def __call__(self, pixels: Tensor) -> Tensor:
        """[tiles, 3, side, side], normalised -> [tiles, grid * grid, width]"""
        return self._encoder(self._embed_patches(pixels))

    def _embed_patches(self, pixels: Tensor) -> Tensor:
        grid, patch = self.grid, self._patch
        pixels = pixels[:, :, : grid * patch, : grid * patch]  # 27 patches of 14 leave 6 px of 384
        patches = pixels.reshape(-1, 3, grid, patch, grid, patch).permute(0, 2, 4, 1, 3, 5)
        return self._embed(patches.reshape(-1, grid * grid, 3 * patch * patch)) + self._positions
