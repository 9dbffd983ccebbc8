"""Attention over the paged cache: for prompts laid end to end, and for one new token of each."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from caption_assets.engine.kernels import pointwise
from caption_assets.engine.kernels.attention import packed_attention
from caption_assets.engine.kv_cache import Attention, KVCache

# How many numbers the plain path gathers at a time. On a CPU they stay in its cache.
_GATHERED_ON_CPU, _GATHERED_ON_GPU = 1 << 19, 1 << 26


class Segment(NamedTuple):
    """One prompt of a prefill."""

    block_table: list[int]
    length: int
    cached: int = 0  # of its first tokens are in the cache, and not among the inputs
    bidirectional: int = 0  # of its first tokens all see each other. Only if none are cached


class PrefillAttention:
    def __init__(self, cache: KVCache, segments: list[Segment]) -> None:
        self._cache, kernels = cache, cache.kernels
        lengths = [segment.length for segment in segments]
        places = np.concatenate([np.arange(length) for length in lengths])
        blocks = [np.repeat(s.block_table, cache.block_size)[: s.length] for s in segments]
        slot_mapping = np.stack([np.concatenate(blocks), places % cache.block_size])
        new = places >= np.repeat([segment.cached for segment in segments], lengths)

        def send(array: np.ndarray) -> Tensor:
            return kernels.send(torch.from_numpy(np.ascontiguousarray(array)))

        self._new = send(slot_mapping[:, new])
        self._all = None if new.all() else send(slot_mapping)
        causal = [s.length - s.cached - s.bidirectional for s in segments]
        self._causal = packed_attention(kernels, causal, lengths, causal=True)
        self._bidirectional = None
        if fronts := [segment.bidirectional for segment in segments if segment.bidirectional]:
            self._bidirectional = packed_attention(kernels, fronts, fronts, causal=False)
            in_front = (places < np.repeat([s.bidirectional for s in segments], lengths))[new]
            self._front, self._back = (send(np.flatnonzero(x)) for x in (in_front, ~in_front))

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        cache = self._cache
        pointwise.store(cache.kernels, cache.keys[layer], k, *self._new)
        pointwise.store(cache.kernels, cache.values[layer], v, *self._new)
        keys, values = k, v
        if self._all is not None:
            blocks, offsets = self._all
            keys, values = (x[layer][blocks, :, offsets] for x in (cache.keys, cache.values))
        if self._bidirectional is None:
            return self._causal(q, keys, values).flatten(1)
        out, front = q.new_empty(q.shape), self._front
        out[front] = self._bidirectional(q[front], k[front], v[front])
        out[self._back] = self._causal(q[self._back], keys, values)
        return out.flatten(1)


def decode_attention(cache: KVCache, block_tables: Tensor, places: Tensor, span: int) -> Attention:
    """One new token for each row of `block_tables`, stored at `places`, which are below `span`.

    What a table holds after the block of its place is never read.
    """
    if cache.kernels.decode_attention == "sdpa":
        return _GatheredDecode(cache, block_tables, places, span)
    if cache.kernels.decode_attention == "embedding-bag":
        return _BagDecode(cache, block_tables, places, span)
    attend, places = pointwise.triton().attend, places.contiguous()
    return lambda layer, q, k, v: attend(
        q, k, v, cache.keys[layer], cache.values[layer], block_tables, places
    )


class _TorchDecode:
    def __init__(self, cache: KVCache, block_tables: Tensor, places: Tensor, span: int) -> None:
        self._cache = cache
        size, kv_heads = cache.block_size, cache.shape.kv_heads
        every = torch.arange(span, device=places.device)
        self._future = (every > places[:, None])[:, None, None]  # [rows, 1, 1, span]
        # The new token stands in for those to come, as even a masked NaN would spoil the sum.
        read = every.minimum(places[:, None])
        blocks, offsets = block_tables.gather(1, read // size), read % size
        self._new = blocks[:, -1].contiguous(), offsets[:, -1].contiguous()
        heads = torch.arange(kv_heads, device=places.device)[:, None]
        # [rows, kv_heads, span]: where each token is in a layer's [all tokens, head_size]
        self._slots = (blocks[:, None] * kv_heads + heads) * size + offsets[:, None]

    def _store(self, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        cache = self._cache
        pointwise.store(cache.kernels, cache.keys[layer], k, *self._new)
        pointwise.store(cache.kernels, cache.values[layer], v, *self._new)
        return cache.keys[layer], cache.values[layer]


class _GatheredDecode(_TorchDecode):
    """The plain path: copies a few sequences' tokens out of their blocks, and calls SDPA."""

    def __init__(self, cache: KVCache, block_tables: Tensor, places: Tensor, span: int) -> None:
        super().__init__(cache, block_tables, places, span)
        mask = torch.zeros_like(self._future, dtype=cache.kernels.dtype)
        self._mask = mask.masked_fill_(self._future, -torch.inf)
        most = _GATHERED_ON_CPU if places.is_cpu else _GATHERED_ON_GPU
        self._rows = max(1, most // (span * cache.shape.kv_heads * cache.shape.head_size))

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        stored = [x.flatten(0, 2) for x in self._store(layer, k, v)]
        # The heads that share a KV head become its rows of queries, so nothing is repeated.
        q = q.reshape(len(q), k.shape[1], -1, k.shape[2])
        outs = []
        for start in range(0, len(q), self._rows):
            rows = slice(start, start + self._rows)
            keys, values = (F.embedding(self._slots[rows], x) for x in stored)
            outs.append(F.scaled_dot_product_attention(q[rows], keys, values, self._mask[rows]))
        return torch.cat(outs).flatten(1)


class _BagDecode(_TorchDecode):
    """For a CPU: reads the blocks where they lie, and only those that are filled.

    `embedding_bag` sums chosen rows of a table, each with a weight. A block's scores are such a sum
    of its keys' columns, weighted by the query. The result is one of values, weighted by softmax.
    """

    def __init__(self, cache: KVCache, block_tables: Tensor, places: Tensor, span: int) -> None:
        self._width = -(-span // cache.block_size)  # blocks
        super().__init__(cache, block_tables, places, self._width * cache.block_size)
        self._places = places
        self._heads = 0

    def _plan(self, heads: int) -> None:
        """For all layers. A part is one block of one query head."""
        size, shape = self._cache.block_size, self._cache.shape
        slots = self._slots.int().repeat_interleave(heads // shape.kv_heads, 1).view(-1, size)
        counts = (self._places // size + 1).repeat_interleave(heads)
        self._parts = (torch.arange(self._width) < counts[:, None]).flatten().nonzero()[:, 0]
        self._query_of_part = self._parts // self._width
        self._value_rows = slots.index_select(0, self._parts)
        self._value_offsets = ((counts.cumsum(0) - counts) * size).int()
        columns = torch.arange(shape.head_size, dtype=torch.int32)
        self._key_rows = self._value_rows[:, :1] // size * shape.head_size + columns
        self._heads = heads

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        (rows, heads, head_size), size = q.shape, self._cache.block_size
        if heads != self._heads:
            self._plan(heads)
        keys, values = self._store(layer, k, v)
        queries = (q * head_size**-0.5).view(-1, head_size).index_select(0, self._query_of_part)
        parts = F.embedding_bag(
            self._key_rows, keys.mT.view(-1, size), mode="sum", per_sample_weights=queries
        )
        scores = q.new_empty((rows * heads * self._width, size)).index_copy_(0, self._parts, parts)
        scores = scores.view(rows, 1, heads, -1).masked_fill_(self._future, -torch.inf)
        weights = scores.softmax(-1).view(-1, size).index_select(0, self._parts)
        out = F.embedding_bag(
            self._value_rows.view(-1),
            values.view(-1, head_size),
            self._value_offsets,
            mode="sum",
            per_sample_weights=weights.view(-1),
        )
        return out.view(rows, -1)
