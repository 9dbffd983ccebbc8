"""Moondream2: a SigLIP tower over overlapping crops, and a Phi decoder."""

import torch
import torch.nn.functional as F
from torch import Tensor

from caption_assets.config.schema import CaptionerSettings
from caption_assets.engine.kernels.config import KernelConfig
from caption_assets.engine.kernels.pointwise import Rotation
from caption_assets.engine.kv_cache import Attention, CacheShape
from caption_assets.engine.model import DeepStack, Footprint, Picture, Prompt
from caption_assets.models.checkpoint import Checkpoint
from caption_assets.models.layers import (
    Norm,
    Weights,
    decoder_flops,
    rope_frequencies,
)
from caption_assets.models.moondream.inputs import ANSWER_ID, EDGE_ID, MoondreamInputs
from caption_assets.models.pixels import Normalizer
from caption_assets.models.siglip import Names, SiglipTower

EPS = 1e-5
THETA = 10_000.0


class _Block:
    def __init__(self, weights: Weights, heads: int, shape: CacheShape) -> None:
        self._heads = heads
        self._shape = shape
        self._norm = Norm(weights / "ln", EPS)
        self._qkv = weights.linear("attn.qkv")
        self._out = weights.linear("attn.proj")
        self._up = weights.linear("mlp.fc1", gelu=True)
        self._down = weights.linear("mlp.fc2", exact=True)  # its inputs have huge outliers
        self.parameters = sum(x.parameters for x in (self._qkv, self._out, self._up, self._down))
        self.footprint = 2 * (2 * self._qkv.outputs + self._up.outputs)

    def __call__(
        self, x: Tensor, delta: Tensor | None, layer: int, rotate: Rotation, attention: Attention
    ) -> Tensor:
        """Adds `delta` to `x` in place. Returns what this block adds."""
        normed, kv_heads = self._norm(x, delta), self._shape.kv_heads
        qkv = self._qkv(normed).unflatten(-1, (-1, self._shape.head_size))
        rotate(qkv[:, :-kv_heads])
        q, k, v = torch.split(qkv, [self._heads, kv_heads, kv_heads], 1)
        return self._out(attention(layer, q, k, v)).add_(self._down(self._up(normed)))


class PhiDecoder:
    def __init__(self, weights: Weights, *, layers: int, heads: int, kv_heads: int) -> None:
        self._kernels = weights.kernels
        self._embeddings = weights.tensor("wte")
        self.vocabulary, self._width = self._embeddings.shape
        self.cache_shape = shape = CacheShape(layers, kv_heads, self._width // heads)
        self._frequencies = rope_frequencies(shape.head_size // 2, THETA, weights.kernels.device)
        self._blocks = [_Block(weights / f"blocks.{n}", heads, shape) for n in range(layers)]
        self._norm = Norm(weights / "post_ln", EPS)
        self._head = weights.linear("lm_head", exact=True)
        self.footprint = self._blocks[0].footprint

    def embed(self, tokens: Tensor) -> Tensor:
        return F.embedding(tokens, self._embeddings)

    def __call__(
        self,
        x: Tensor,
        positions: Tensor,
        attention: Attention,
        rows: Tensor | None = None,
        deepstack: DeepStack | None = None,
    ) -> Tensor:
        rotate, delta = Rotation(self._kernels, positions * self._frequencies), None
        for layer, block in enumerate(self._blocks):
            delta = block(x, delta, layer, rotate, attention)
        x = self._norm(x, delta)
        x = x if rows is None else x[rows]
        return self._head(x)

    def flops(self, prompt_tokens: int, output_tokens: int) -> float:
        layers = len(self._blocks)
        sizes = (layers * self._blocks[0].parameters, self._head.parameters, layers * self._width)
        return decoder_flops(*sizes, prompt_tokens, output_tokens)


_NAMES = Names(
    embed="patch_emb",
    positions="pos_emb",
    blocks="blocks",
    norms=("ln1", "ln2"),
    qkv=("attn.qkv",),
    out="attn.proj",
    last_norm="post_ln",
)


class Moondream:
    end_ids = frozenset([EDGE_ID])
    banned_ids = frozenset([ANSWER_ID])
    unused_tensors: tuple[str, ...] = (r"^model\.region\.",)  # for points and boxes

    def __init__(
        self, checkpoint: Checkpoint, kernels: KernelConfig, settings: CaptionerSettings
    ) -> None:
        self._inputs = MoondreamInputs(checkpoint, settings)
        self.tokenizer = self._inputs.tokenizer
        vision, text = self._inputs.vision, self._inputs.language
        weights = Weights(checkpoint, kernels) / "model"
        self.patch_size: int = vision["enc_patch_size"]
        self._normalize = Normalizer(kernels, [0.5] * 3, [0.5] * 3)
        self._tower = SiglipTower(
            weights / "vision",
            _NAMES,
            patch=self.patch_size,
            layers=vision["enc_n_layers"],
            heads=vision["enc_n_heads"],
            eps=EPS,
        )
        self._up = weights.linear("vision.proj_mlp.fc1", gelu=True, exact=True)
        self._down = weights.linear("vision.proj_mlp.fc2", exact=True)
        self.decoder = PhiDecoder(
            weights / "text",
            layers=text["n_layers"],
            heads=text["n_heads"],
            kv_heads=text["n_kv_heads"],
        )

        self.footprint = Footprint(
            self._tower.footprint, self.decoder.footprint, self.decoder.vocabulary
        )
        self.max_tokens: int = text["max_context"]

    def preprocess(self, pixels: Tensor) -> Picture:
        return self._inputs.preprocess(pixels)

    def lay_out(
        self, picture: Picture | None, question: str, settings: CaptionerSettings
    ) -> Prompt:
        return self._inputs.lay_out(picture, question, settings)

    def text(self, token_ids: list[int]) -> str:
        return self._inputs.text(token_ids)

    def encode(self, tiles: list[Tensor]) -> list[Tensor]:
        return list(self._tower(self._normalize(tiles)))

    def join(self, picture: Picture, features: list[Tensor]) -> Tensor:
        return self._down(self._up(self._inputs.pair(features, picture.grid)))

    def vision_flops(self, picture: Picture) -> float:
        connector = 2 * (self._up.parameters + self._down.parameters) * self._inputs.grid**2
        return len(picture.tiles) * self._tower.flops + connector
