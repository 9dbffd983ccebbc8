"""Attention kernels: within square tiles, and within segments that are laid end to end."""

import contextlib
import functools
import inspect
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from caption_assets.engine.kernels.config import KernelConfig

# [queries, heads, head_size], and k and v of [keys, kv_heads, head_size] -> the shape of q
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def tile_attention(kernels: KernelConfig, qkv: Tensor) -> Tensor:
    """[tiles, patches, 3, heads, head_size] -> [tiles, patches, heads * head_size]"""
    if kernels.tile_attention == "blocked":
        return _blocked(qkv)
    q, k, v = qkv.permute(2, 0, 3, 1, 4)
    # cuDNN plans once for each count of tiles, and takes only such heads.
    cudnn = kernels.tile_attention == "cudnn" and q.shape[-1] % 8 == 0 and q.shape[-1] <= 128
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION) if cudnn else contextlib.nullcontext():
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


def packed_attention(
    kernels: KernelConfig, queries: Sequence[int], keys: Sequence[int], *, causal: bool
) -> Attend:
    """Plans attention for segments of these lengths, once for all layers.

    With `causal`, a segment's last query is its last key.
    """
    bucketed = functools.cache(lambda: _bucketed(kernels, queries, keys, causal))
    if kernels.packed_attention == "sdpa":
        return bucketed()
    kernel = _flash_attn if kernels.packed_attention == "flash-attn" else _varlen
    bounds = [kernels.send(torch.tensor(_starts(n), dtype=torch.int32)) for n in (queries, keys)]
    layout = (*bounds, max(queries), max(keys))

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        fits = q.shape[-1] % 8 == 0 and q.shape[-1] <= 256
        return kernel(q, k, v, layout, causal) if fits else bucketed()(q, k, v)

    return attend


def _starts(lengths: Sequence[int]) -> list[int]:
    return [0, *itertools.accumulate(lengths)]


def _flash_attn(q: Tensor, k: Tensor, v: Tensor, layout: tuple, causal: bool) -> Tensor:
    from flash_attn import flash_attn_varlen_func

    return flash_attn_varlen_func(q, k, v, *layout, causal=causal)


def _varlen(q: Tensor, k: Tensor, v: Tensor, layout: tuple, causal: bool) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    known = _parameters(varlen_attn)  # they differ between torch's releases
    options: dict = {}
    if causal:
        options = {"window_size": (-1, 0)} if "window_size" in known else {"is_causal": True}
    if "enable_gqa" in known:
        options["enable_gqa"] = True  # also keeps it from cuDNN, which plans for each shape
    else:
        k, v = (_repeat_heads(x, q.shape[1]) for x in (k, v))
    out = varlen_attn(q, k, v, *layout, **options)
    assert isinstance(out, Tensor)
    return out


@functools.cache
def _parameters(function: Callable) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)


def _repeat_heads(x: Tensor, heads: int) -> Tensor:
    return x if x.shape[1] == heads else x.repeat_interleave(heads // x.shape[1], 1)


def _bucketed(
    kernels: KernelConfig, queries: Sequence[int], keys: Sequence[int], causal: bool
) -> Attend:
    """One SDPA call for each distinct length, with no padding."""
    starts = defaultdict(list)
    for *lengths, query, key in zip(queries, keys, _starts(queries), _starts(keys), strict=False):
        starts[tuple(lengths)].append((query, key))
    buckets = []
    for (length, key_length), pairs in starts.items():
        first = torch.tensor(pairs)
        mask = None
        if causal and length != key_length:
            mask = torch.ones(length, key_length, dtype=torch.bool).tril(key_length - length)
            mask = kernels.send(mask)
        rows = kernels.send(first[:, :1] + torch.arange(length))
        buckets.append((rows, kernels.send(first[:, 1:] + torch.arange(key_length)), mask))

    def sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        """[segments, length, heads, head_size]"""
        q, k, v = (_repeat_heads(x.transpose(1, 2), q.shape[2]) for x in (q, k, v))
        out = F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal and mask is None)
        return out.transpose(1, 2)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if len(buckets) == 1:
            q, k, v = (x.unflatten(0, (len(queries), -1)) for x in (q, k, v))
            return sdpa(q, k, v, buckets[0][2]).flatten(0, 1)
        out = q.new_empty(q.shape)
        for rows, key_rows, mask in buckets:
            out[rows] = sdpa(q[rows], k[key_rows], v[key_rows], mask)
        return out

    return attend
