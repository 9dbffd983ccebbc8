"""Packed attention against its definition. Stand-ins with the GPU kernels' signatures run here."""

import dataclasses
import importlib.machinery
import itertools
import sys
import types

import pytest
import torch
import torch.nn.attention.varlen
from hypothesis import given
from hypothesis import strategies as st

from caption_assets.engine.kernels.attention import packed_attention
from caption_assets.engine.kernels.config import KernelConfig
from caption_assets.engine.kernels.paged_attention import decode_attention
from caption_assets.engine.kernels.selector import KernelSelector
from caption_assets.engine.kv_cache import CacheShape, KVCache

PLAIN = KernelConfig(torch.device("cpu"), torch.float32)


def by_definition(q, k, v, query_bounds, key_bounds, causal, from_the_top=False):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    outs = []
    for (a, b), (c, d) in zip(*map(itertools.pairwise, (query_bounds, key_bounds)), strict=True):
        scores = torch.einsum("qhd,khd->hqk", q[a:b], k[c:d]) / q.shape[-1] ** 0.5
        if causal:
            offset = 0 if from_the_top else int((d - c) - (b - a))
            scores = scores + torch.full(scores.shape[1:], -torch.inf).triu(offset + 1)
        outs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), v[c:d]))
    return torch.cat(outs)


@given(
    segments=st.lists(st.tuples(st.integers(1, 4), st.integers(0, 2)), min_size=1, max_size=8),
    causal=st.booleans(),
    kv_heads=st.sampled_from([1, 2, 4]),
)
def test_buckets_give_each_segments_own_attention(segments, causal, kv_heads):
    torch.manual_seed(0)
    queries, keys = [n for n, _ in segments], [n + more for n, more in segments]
    q, (k, v) = torch.randn(sum(queries), 4, 6), torch.randn(2, sum(keys), kv_heads, 6)
    bounds = ([0, *itertools.accumulate(lengths)] for lengths in (queries, keys))
    got = packed_attention(PLAIN, queries, keys, causal=causal)(q, k, v)
    torch.testing.assert_close(got, by_definition(q, k, v, *bounds, causal))


@pytest.mark.parametrize("path", ["sdpa", "embedding-bag"])
@given(
    lengths=st.lists(st.integers(1, 20), min_size=1, max_size=6), kv_heads=st.sampled_from([1, 4])
)
def test_paged_decode_reads_each_sequences_own_tokens_and_no_stale_ones(path, lengths, kv_heads):
    torch.manual_seed(0)
    kernels = dataclasses.replace(PLAIN, decode_attention=path)
    cache = KVCache(kernels, CacheShape(1, kv_heads, 6), 30, block_size=4)
    tables = torch.randperm(30).view(6, 5)[: len(lengths)]
    q, (k, v) = torch.randn(len(lengths), 4, 6), torch.randn(2, sum(lengths), kv_heads, 6)
    bounds = [0, *itertools.accumulate(lengths)]
    for stored, tokens in ((cache.keys[0], k), (cache.values[0], v)):
        stored.fill_(torch.nan)
        for table, start, length in zip(tables, bounds, lengths, strict=False):
            for place in range(length - 1):
                stored[table[place // 4], :, place % 4] = tokens[start + place]
    last = torch.tensor(bounds[1:]) - 1
    attention = decode_attention(cache, tables, torch.tensor(lengths) - 1, max(lengths))
    expected = by_definition(q, k, v, range(len(lengths) + 1), bounds, causal=False)
    torch.testing.assert_close(attention(0, q, k[last], v[last]), expected.flatten(1))


def varlen_2_10(q, k, v, cu_q, cu_k, max_q, max_k, is_causal=False):
    assert q.shape[1] == k.shape[1]
    return by_definition(q, k, v, cu_q, cu_k, is_causal)


def varlen_2_12(q, k, v, cu_q, cu_k, max_q, max_k, *, window_size=(-1, -1), enable_gqa=False):
    assert enable_gqa or q.shape[1] == k.shape[1]
    assert (cu_q.dtype, max_q, max_k) == (torch.int32, cu_q.diff().max(), cu_k.diff().max())
    return by_definition(q, k, v, cu_q, cu_k, window_size == (-1, 0))


@pytest.fixture
def install_flash(monkeypatch):
    def install(**options):
        module = types.ModuleType("flash_attn")
        module.__spec__ = importlib.machinery.ModuleSpec("flash_attn", None)
        module.flash_attn_varlen_func = lambda q, k, v, cu_q, cu_k, *_, causal: by_definition(
            q, k, v, cu_q, cu_k, causal, **options
        )
        monkeypatch.setitem(sys.modules, "flash_attn", module)

    return install


def chosen():
    warnings = []
    (selector := KernelSelector(PLAIN, warnings.append)).choose_attention(possible=True)
    return selector.kernels.packed_attention, warnings


def test_flash_attn_comes_first(install_flash):
    install_flash()
    assert chosen() == ("flash-attn", [])


@pytest.mark.parametrize("varlen", [varlen_2_10, varlen_2_12])
def test_a_flash_attn_that_disagrees_gives_way_to_torchs_kernel(install_flash, monkeypatch, varlen):
    install_flash(from_the_top=True)  # as releases before 2.1 align the mask
    monkeypatch.setattr(torch.nn.attention.varlen, "varlen_attn", varlen)
    path, [warning] = chosen()
    assert path == "varlen"
    assert "flash-attn: it is off by" in warning


def test_a_kernel_that_fails_gives_way_to_sdpa():
    path, warnings = chosen()  # the real kernels, which refuse a CPU
    assert path == "sdpa"
    assert "varlen: it failed" in warnings[-1]


def test_an_odd_head_size_bypasses_the_kernel():
    q = torch.randn(5, 2, 6)
    varlen = dataclasses.replace(PLAIN, packed_attention="varlen")
    got = packed_attention(varlen, [2, 3], [2, 3], causal=True)(q, q, q)
    torch.testing.assert_close(got, by_definition(q, q, q, [0, 2, 5], [0, 2, 5], True))
