"""A Llama-style text decoder over tokens laid end to end."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from caption_assets.engine.kernels.linear import product
from caption_assets.engine.kernels.pointwise import Rotation, gate
from caption_assets.engine.kv_cache import Attention, CacheShape
from caption_assets.engine.model import DeepStack
from caption_assets.models.layers import Norm, Weights, decoder_flops, rope_frequencies


class _Block:
    def __init__(self, weights: Weights, heads: int, shape: CacheShape, eps: float) -> None:
        self._kernels = weights.kernels
        self._heads = heads
        self._shape = shape
        self._norm1 = Norm(weights / "input_layernorm", eps)
        self._norm2 = Norm(weights / "post_attention_layernorm", eps)
        self._qkv = (weights / "self_attn").linear("q_proj", "k_proj", "v_proj")
        self._out = weights.linear("self_attn.o_proj")
        self._up = (weights / "mlp").linear("gate_proj", "up_proj")
        self._down = weights.linear("mlp.down_proj", exact=True)  # its inputs have huge outliers
        self.parameters = sum(x.parameters for x in (self._qkv, self._out, self._up, self._down))
        self.footprint = 2 * (2 * self._qkv.outputs + self._up.outputs)

    def __call__(
        self, x: Tensor, delta: Tensor | None, layer: int, rotate: Rotation, attention: Attention
    ) -> Tensor:
        """Updates `x` in place, but for the last sum, whose term it returns."""
        kv_heads = self._shape.kv_heads
        qkv = self._qkv(self._norm1(x, delta)).unflatten(-1, (-1, self._shape.head_size))
        rotate(qkv[:, :-kv_heads])
        delta = self._out(attention(layer, *torch.split(qkv, [self._heads, kv_heads, kv_heads], 1)))
        return self._down(gate(self._kernels, self._up(self._norm2(x, delta))))


class LlamaDecoder:
    def __init__(
        self, root: Weights, name: str, config: Mapping[str, Any], sections: list[int] | None = None
    ) -> None:
        """`sections` turns M-RoPE on: how many frequencies follow each axis of the positions."""
        weights, self._kernels = root / name, root.kernels
        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        if (kind := rope.get("rope_type", rope.get("type", "default"))) not in ("default", "mrope"):
            raise weights.checkpoint.unsupported(f"RoPE of type {kind}")
        if (activation := config.get("hidden_act", "silu")) != "silu":
            raise weights.checkpoint.unsupported(f"the activation {activation}")
        heads, eps = config["num_attention_heads"], config["rms_norm_eps"]
        self.cache_shape = shape = CacheShape(
            layers=config["num_hidden_layers"],
            kv_heads=config.get("num_key_value_heads") or heads,
            head_size=config.get("head_dim") or config["hidden_size"] // heads,
        )
        self._frequencies = rope_frequencies(
            shape.head_size,
            rope.get("rope_theta") or config["rope_theta"],
            weights.kernels.device,
        )
        counts = rope.get("mrope_section", sections) if sections else []
        self._axes = root.kernels.integers([a for a, n in enumerate(counts) for _ in range(n)])
        self._embeddings = weights.tensor("embed_tokens.weight")
        self._blocks = [
            _Block(weights / f"layers.{index}", heads, shape, eps) for index in range(shape.layers)
        ]
        self._norm = Norm(weights / "norm", eps)
        self._head = root.linear("lm_head", exact=True) if "lm_head.weight" in root else None
        self._attention_width = shape.layers * heads * shape.head_size
        self.vocabulary = len(self._embeddings)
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
        if positions.shape[1] > 1:
            positions = positions[:, self._axes]
        rotate, delta = Rotation(self._kernels, positions * self._frequencies), None
        for layer, block in enumerate(self._blocks):
            delta = block(x, delta, layer, rotate, attention)
            if deepstack and layer < len(deepstack.features):
                delta.index_add_(0, deepstack.rows, deepstack.features[layer])
        x = self._norm(x, delta)
        x = x if rows is None else x[rows]
        return self._head(x) if self._head else product(self._kernels, x, self._embeddings)

    def flops(self, prompt_tokens: int, output_tokens: int) -> float:
        body = len(self._blocks) * self._blocks[0].parameters
        sizes = (body, self._embeddings.numel(), self._attention_width)
        return decoder_flops(*sizes, prompt_tokens, output_tokens)
