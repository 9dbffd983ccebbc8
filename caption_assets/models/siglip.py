"""The SigLIP vision tower, for square tiles of its native size."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from caption_assets.engine.attention import vision_attention
from caption_assets.models.layers import LayerNorm, Weights


class _Block:
    def __init__(self, weights: Weights, heads: int, eps: float) -> None:
        self._hardware = weights.hardware
        self._heads = heads
        self._norm1 = LayerNorm(weights / "layer_norm1", eps)
        self._norm2 = LayerNorm(weights / "layer_norm2", eps)
        self._qkv = (weights / "self_attn").linear("q_proj", "k_proj", "v_proj")
        self._out = weights.linear("self_attn.out_proj")
        self._up = weights.linear("mlp.fc1", gelu=True)
        self._down = weights.linear("mlp.fc2")
        self.parameters = sum(x.parameters for x in (self._qkv, self._out, self._up, self._down))

    def __call__(self, x: Tensor) -> Tensor:
        qkv = self._qkv(self._norm1(x)).unflatten(-1, (3, self._heads, -1))
        x += self._out(vision_attention(self._hardware, qkv))
        x += self._down(self._up(self._norm2(x)))
        return x


class SiglipTower:
    def __init__(self, weights: Weights, config: Mapping[str, Any]) -> None:
        if config["hidden_act"] != "gelu_pytorch_tanh":
            raise weights.checkpoint.unsupported(f"the activation {config['hidden_act']}")
        self._patch = config["patch_size"]
        self.grid = config["image_size"] // self._patch  # patches along a side
        self._embed = weights.linear("embeddings.patch_embedding")
        # A whole tile uses each position once and in order, so no ids need computing.
        self._positions = weights.tensor("embeddings.position_embedding.weight")
        eps = config["layer_norm_eps"]
        self._blocks = [
            _Block(weights / f"encoder.layers.{index}", config["num_attention_heads"], eps)
            for index in range(config["num_hidden_layers"])
        ]
        self._norm = LayerNorm(weights / "post_layernorm", eps)

        patches, width = self._positions.shape
        parameters = self._embed.parameters + sum(block.parameters for block in self._blocks)
        self.flops = 2 * parameters * patches + 4 * len(self._blocks) * patches**2 * width

    def __call__(self, pixels: Tensor) -> Tensor:
        """[tiles, 3, side, side], normalised -> [tiles, grid * grid, width]"""
        grid, patch = self.grid, self._patch
        pixels = pixels[:, :, : grid * patch, : grid * patch]  # 27 patches of 14 leave 6 px of 384
        patches = pixels.reshape(-1, 3, grid, patch, grid, patch).permute(0, 2, 4, 1, 3, 5)
        x = self._embed(patches.reshape(-1, grid * grid, 3 * patch * patch)) + self._positions
        for block in self._blocks:
            x = block(x)
        return self._norm(x)
