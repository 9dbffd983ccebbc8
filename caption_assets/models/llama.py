"""A Llama-style text decoder over tokens laid end to end. Qwen's are such decoders too."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from caption_assets.engine.kernels.linear import product
from caption_assets.engine.kernels.pointwise import Rotation
from caption_assets.engine.kv_cache import Attention, CacheShape
from caption_assets.engine.model import DeepStack
from caption_assets.models.entry import ModelConfig, rope_settings
from caption_assets.models.layers import Norm, Weights, decoder_flops, rope_frequencies

# A saved config leaves out the values that equal its class's defaults.
LLAMA_DEFAULTS: dict[str, Any] = {
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000.0,
}
QWEN3_DEFAULTS = LLAMA_DEFAULTS | {
    "num_key_value_heads": 32,
    "head_dim": 128,
    "max_position_embeddings": 32_768,
}


class _Block:
    def __init__(
        self, weights: Weights, heads: int, shape: CacheShape, eps: float, qk_norm: bool
    ) -> None:
        self._heads = heads
        self._shape = shape
        self._eps = eps
        self._norm1 = Norm(weights / "input_layernorm", eps)
        self._norm2 = Norm(weights / "post_attention_layernorm", eps)
        attention = weights / "self_attn"
        self._qkv = attention.linear("q_proj", "k_proj", "v_proj")
        self._gains = None  # of Qwen3's RMS norm of each query and key head
        if qk_norm:
            q, k = attention.tensor("q_norm.weight"), attention.tensor("k_norm.weight")
            self._gains = torch.cat([q.expand(heads, -1), k.expand(shape.kv_heads, -1)])
        self._out = attention.linear("o_proj")
        self._up = (weights / "mlp").linear("gate_proj", "up_proj")
        # Its inputs have huge outliers, which fp8's exponent takes and int8 does not.
        outliers_hurt = weights.kernels.quantize == "int8"
        self._down = weights.linear("mlp.down_proj", first="gate", exact=outliers_hurt)
        self.parameters = sum(x.parameters for x in (self._qkv, self._out, self._up, self._down))
        self.footprint = 2 * (2 * self._qkv.outputs + self._up.outputs)

    def __call__(
        self, x: Tensor, delta: Tensor | None, layer: int, rotate: Rotation, attention: Attention
    ) -> Tensor:
        """Updates `x` in place, but for the last sum, whose term it returns."""
        kv_heads = self._shape.kv_heads
        qkv = self._norm1.into(self._qkv, x, delta).unflatten(-1, (-1, self._shape.head_size))
        rotate(qkv[:, :-kv_heads], self._gains, self._eps)
        delta = self._out(attention(layer, *torch.split(qkv, [self._heads, kv_heads, kv_heads], 1)))
        return self._down(self._norm2.into(self._up, x, delta))


class LlamaDecoder:
    def __init__(
        self,
        root: Weights,
        name: str,
        config: ModelConfig,
        *,
        axes: Sequence[int] = (),
        qk_norm: bool = False,
    ) -> None:
        """`axes` turns M-RoPE on: which axis of the positions each frequency follows.

        `entry.unsupported_in_decoder` names the configs that this cannot follow.
        """
        weights, self._kernels = root / name, root.kernels
        heads, eps = config["num_attention_heads"], config["rms_norm_eps"]
        self.cache_shape = shape = CacheShape(
            layers=config["num_hidden_layers"],
            kv_heads=config.get("num_key_value_heads") or heads,
            head_size=config.get("head_dim") or config["hidden_size"] // heads,
        )
        self.max_tokens: int = config["max_position_embeddings"]
        rope = rope_settings(config)
        self._frequencies = rope_frequencies(
            shape.head_size, rope["rope_theta"], root.kernels.device
        )
        if rope["rope_type"] == "llama3":
            self._frequencies = _slow_long_waves(self._frequencies, rope, self.max_tokens)
        self._axes = root.kernels.integers(list(axes))
        self._embeddings = weights.tensor("embed_tokens.weight")
        self._blocks = [
            _Block(weights / f"layers.{index}", heads, shape, eps, qk_norm)
            for index in range(shape.layers)
        ]
        self._norm = Norm(weights / "norm", eps)
        # As in transformers, a head that was saved counts, whatever the config says.
        tied = "lm_head.weight" not in root and _may_tie(root.checkpoint.json("config.json"))
        self._head = None if tied else root.linear("lm_head", exact=True)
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


def _slow_long_waves(frequencies: Tensor, rope: ModelConfig, max_tokens: int) -> Tensor:
    """Llama 3.1's scaling, by how often a wave turns within the context of its first training."""
    context = rope.get("original_max_position_embeddings", max_tokens)
    few, many = rope["low_freq_factor"], rope["high_freq_factor"]
    turns = frequencies * (context / (2 * math.pi))
    kept = ((turns - few) / (many - few)).nan_to_num().clamp(0, 1)
    return torch.lerp(frequencies / rope["factor"], frequencies, kept)


def _may_tie(config: ModelConfig) -> bool:
    """Unless the config denies it. It may say so at either level; old ones leave out a yes."""
    levels = (config, config.get("text_config") or {})
    said = [level["tie_word_embeddings"] for level in levels if "tie_word_embeddings" in level]
    return any(said) or not said
