"""A Llama-style text decoder over tokens laid end to end."""

from collections.abc import Mapping
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from caption_assets.engine.attention import Attention
from caption_assets.engine.kv_cache import CacheShape
from caption_assets.engine.linear import Linear
from caption_assets.models.layers import RMSNorm, Rotation, Weights, rope_frequencies


class _Block:
    def __init__(self, weights: Weights, heads: int, shape: CacheShape, eps: float) -> None:
        self._heads = heads
        self._shape = shape
        self._norm1 = RMSNorm(weights / "input_layernorm", eps)
        self._norm2 = RMSNorm(weights / "post_attention_layernorm", eps)
        self._qkv = (weights / "self_attn").linear("q_proj", "k_proj", "v_proj")
        self._out = weights.linear("self_attn.o_proj")
        self._up = (weights / "mlp").linear("gate_proj", "up_proj")
        self._down = weights.linear("mlp.down_proj")
        self.parameters = sum(x.parameters for x in (self._qkv, self._out, self._up, self._down))

    def __call__(self, x: Tensor, layer: int, rotate: Rotation, attention: Attention) -> Tensor:
        qkv = self._qkv(self._norm1(x)).unflatten(-1, (-1, self._shape.head_size))
        rotated = rotate(qkv[:, : -self._shape.kv_heads])
        q, k = rotated[:, : self._heads], rotated[:, self._heads :]
        x = x + self._out(attention(layer, q, k, qkv[:, -self._shape.kv_heads :]))
        gate, up = self._up(self._norm2(x)).chunk(2, -1)
        return x + self._down(F.silu(gate) * up)


class LlamaDecoder:
    def __init__(self, weights: Weights, head: Linear, config: Mapping[str, Any]) -> None:
        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        if (kind := rope.get("rope_type", rope.get("type", "default"))) != "default":
            raise weights.checkpoint.unsupported(f"RoPE of type {kind}")
        if (activation := config.get("hidden_act", "silu")) != "silu":
            raise weights.checkpoint.unsupported(f"the activation {activation}")
        heads, eps = config["num_attention_heads"], config["rms_norm_eps"]
        self.cache_shape = shape = CacheShape(
            layers=config["num_hidden_layers"],
            kv_heads=config.get("num_key_value_heads") or heads,
            head_size=config.get("head_dim") or config["hidden_size"] // heads,
        )
        self.frequencies = rope_frequencies(
            shape.head_size,
            rope.get("rope_theta") or config["rope_theta"],
            weights.hardware.device,
        )
        self._embeddings = weights.tensor("embed_tokens.weight")
        self._blocks = [
            _Block(weights / f"layers.{index}", heads, shape, eps) for index in range(shape.layers)
        ]
        self._norm = RMSNorm(weights / "norm", eps)
        self._head = head
        self._parameters = sum(block.parameters for block in self._blocks)
        self._attention_width = shape.layers * heads * shape.head_size

    def embed(self, tokens: Tensor) -> Tensor:
        return F.embedding(tokens, self._embeddings)

    def __call__(
        self, x: Tensor, angles: Tensor, attention: Attention, rows: Tensor | None = None
    ) -> Tensor:
        """[tokens, width] -> the logits of `rows`, or of all tokens."""
        rotate = Rotation(angles, x.dtype)
        for layer, block in enumerate(self._blocks):
            x = block(x, layer, rotate, attention)
        return self._head(self._norm(x if rows is None else x[rows]))

    def flops(self, prompt_tokens: int, output_tokens: int) -> float:
        tokens = prompt_tokens + output_tokens - 1  # the last one is never fed back
        products = self._parameters * tokens + self._head.parameters * output_tokens
        return 2 * (products + self._attention_width * tokens**2)
