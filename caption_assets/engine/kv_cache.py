"""Keys and values in blocks of a few tokens. A sequence's block table lists its own, in order."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from caption_assets.engine.kernels.config import KernelConfig


@dataclass(frozen=True)
class CacheShape:
    layers: int
    kv_heads: int
    head_size: int

    def bytes_per_token(self, dtype: torch.dtype) -> int:
        return self.layers * 2 * self.kv_heads * self.head_size * dtype.itemsize


class KVCache:
    """It is never cleared: no attention lets a place that was not written reach its result."""

    def __init__(
        self, kernels: KernelConfig, shape: CacheShape, blocks: int, block_size: int
    ) -> None:
        self.kernels = kernels
        self.shape = shape
        self.blocks = blocks
        self.block_size = block_size
        self.scratch = blocks  # one more block, which a graph's padding rows write to

        def layers(*block: int) -> list[Tensor]:
            """A tensor for each, as MPS refuses views of very large ones."""
            size = (blocks + 1, shape.kv_heads, *block)
            return [
                torch.empty(size, dtype=kernels.dtype, device=kernels.device)
                for _ in range(shape.layers)
            ]

        # For each layer: [blocks, kv_heads, block_size, head_size]
        self.values = layers(block_size, shape.head_size)
        if kernels.decode_attention == "embedding-bag":  # which reads a block's keys by column
            self.keys = [keys.mT for keys in layers(shape.head_size, block_size)]
        else:
            self.keys = layers(block_size, shape.head_size)

    def copy(self, sources: list[int], targets: list[int]) -> None:
        """All sources are read before any target is written."""
        source, target = self.kernels.integers(sources), self.kernels.integers(targets)
        for layer in (*self.keys, *self.values):
            blocks = layer if layer.is_contiguous() else layer.mT
            blocks[target] = blocks.index_select(0, source)


class Attention(Protocol):
    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Stores k and v, and attends. [tokens, heads, head_size] -> [tokens, width]"""
