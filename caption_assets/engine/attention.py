"""Attention for the three phases: vision, prefill and decode."""

from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from caption_assets.engine.hardware import Hardware
from caption_assets.engine.kv_cache import KVCache


def vision_attention(hardware: Hardware, qkv: Tensor) -> Tensor:
    """Full attention within each tile.

    [tiles, patches, 3, heads, head_size] -> [tiles, patches, heads * head_size]
    """
    if hardware.vision_attention == "blocked":
        return _blocked(qkv)
    q, k, v = qkv.permute(2, 0, 3, 1, 4)
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


def _blocked(qkv: Tensor) -> Tensor:
    """One head per thread at a time, so that its scores stay in the cache."""
    tiles, patches, _, heads, head_size = qkv.shape
    q, k, v = qkv.permute(2, 0, 3, 1, 4).contiguous().flatten(1, 2)
    q *= head_size**-0.5
    out = torch.empty_like(q)
    step = torch.get_num_threads()
    for start in range(0, len(q), step):
        block = slice(start, start + step)
        scores = torch.bmm(q[block], k[block].transpose(1, 2))
        torch.bmm(torch.softmax(scores, -1, out=scores), v[block], out=out[block])
    return out.view(tiles, heads, patches, head_size).transpose(1, 2).flatten(2)


class Attention(Protocol):
    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Stores k and v, and attends. [tokens, heads, head_size] -> [tokens, width]"""


class PrefillAttention:
    """Causal attention over prompts laid end to end, which fill consecutive slots."""

    def __init__(self, cache: KVCache, first_slot: int, lengths: list[int]) -> None:
        self._cache = cache
        self._lengths = lengths
        device = cache.keys[0].device
        self._positions = torch.cat([torch.arange(length) for length in lengths]).to(device)
        slots = torch.arange(first_slot, first_slot + len(lengths))
        self._slots = slots.repeat_interleave(torch.tensor(lengths)).to(device)

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        self._cache.keys[layer][self._slots, :, self._positions] = k
        self._cache.values[layer][self._slots, :, self._positions] = v
        split = [x.transpose(0, 1)[None].split(self._lengths, 2) for x in (q, k, v)]
        outs = [
            F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)[0]
            for query, key, value in zip(*split, strict=True)
        ]
        return torch.cat([out.transpose(0, 1) for out in outs]).flatten(1)


class DecodeAttention:
    """One new token for each of the first slots, stored at `positions`, all below `span`."""

    def __init__(self, cache: KVCache, positions: Tensor, span: int) -> None:
        self._cache = cache
        self._positions = positions
        self._span = span
        self._slots = torch.arange(len(positions), device=positions.device)
        future = torch.arange(span, device=positions.device) > positions[:, None, None, None]
        self._mask = torch.zeros_like(future, dtype=cache.keys[0].dtype)  # [slots, 1, 1, span]
        self._mask.masked_fill_(future, -torch.inf)

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        keys, values = self._cache.keys[layer], self._cache.values[layer]
        keys[self._slots, :, self._positions] = k
        values[self._slots, :, self._positions] = v
        count, kv_heads, head_size = k.shape
        # The heads that share a KV head become its rows of queries, so nothing is repeated.
        out = F.scaled_dot_product_attention(
            q.reshape(count, kv_heads, -1, head_size),
            keys[:count, :, : self._span],
            values[:count, :, : self._span],
            attn_mask=self._mask,
        )
        return out.reshape(count, -1)
