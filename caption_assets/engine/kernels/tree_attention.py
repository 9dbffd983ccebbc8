"""Attention for trees of tokens that branch from a cached prefix. It is SDPA on every device."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from caption_assets.engine.kv_cache import KVCache
from caption_assets.engine.questions import Tree


class TreeAttention:
    """A token sees the prefix and its own path. The trees are padded to one size."""

    def __init__(self, cache: KVCache, trees: list[Tree]) -> None:
        self._cache, size = cache, cache.block_size
        sizes = np.array([len(tree.tokens) for tree in trees])[:, None]
        cached = np.array([tree.cached for tree in trees])[:, None]
        width, span = int(sizes.max()), int(cached.max())
        # Padding repeats a real token, as even a masked NaN would spoil the sum.
        rows = sizes.cumsum()[:, None] - sizes + np.minimum(np.arange(width), sizes - 1)
        places = np.minimum(np.arange(span), cached - 1)
        blocks = [np.take(t.block_table, p // size) for t, p in zip(trees, places, strict=True)]
        mask = np.zeros((len(trees), 1, width, span + width), bool)
        mask[..., :span] = (np.arange(span) < cached)[:, None, None]
        for own, tree in zip(mask[:, 0, :, span:], trees, strict=True):
            lengths = list(map(len, tree.paths))
            own[np.repeat(np.arange(len(lengths)), lengths), np.concatenate(tree.paths)] = True
        real = np.flatnonzero(np.arange(width) < sizes)
        self._rows, self._blocks, self._offsets, self._mask, self._real = (
            cache.kernels.send(torch.from_numpy(array))
            for array in (rows, np.stack(blocks), places % size, mask, real)
        )

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        keys, values = (  # [trees, heads, prefix and tree, head_size]
            torch.cat([stored[layer][self._blocks, :, self._offsets], new[self._rows]], 1)
            .transpose(1, 2)
            .repeat_interleave(q.shape[1] // k.shape[1], 1)
            for stored, new in ((self._cache.keys, k), (self._cache.values, v))
        )
        queries = q[self._rows].transpose(1, 2)
        out = F.scaled_dot_product_attention(queries, keys, values, self._mask)
        return out.transpose(1, 2).flatten(0, 1)[self._real].flatten(1)
