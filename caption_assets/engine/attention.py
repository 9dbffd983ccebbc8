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
    q, k, v = qkv.permute(2, 0, 3, 1, 4)
    if hardware.vision_attention == "blocked":
        out = _blocked(q, k, v)
    else:
        out = F.scaled_dot_product_attention(q, k, v)
    return out.transpose(1, 2).flatten(2)


def _blocked(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """One head per thread at a time, so that its scores stay in the cache."""
    shape = q.shape
    q, k, v = (x.flatten(0, 1).contiguous() for x in (q * shape[-1] ** -0.5, k, v))
    out = torch.empty_like(q)
    step = max(2, torch.get_num_threads())
    for start in range(0, len(q), step):
        heads = slice(start, start + step)
        scores = torch.bmm(q[heads], k[heads].transpose(1, 2))
        torch.bmm(torch.softmax(scores, -1, out=scores), v[heads], out=out[heads])
    return out.view(shape)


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
