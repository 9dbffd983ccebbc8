"""GPU kernels for the steps that memory bounds. Each reads its inputs once, and sums in float32.

Sizes that vary between calls are only in the grid, so a model compiles each kernel once.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_GATE_BLOCK = 1024
_KEY_BLOCK_BYTES = 128  # of each column; a consumer card has little shared memory
_DOT_SIDE = 16  # the least that tl.dot takes


@triton.jit
def normalized(
    x: tl.tensor,
    delta: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    eps: float,
    width: tl.constexpr,
    block: tl.constexpr,
) -> tl.tensor:
    """For a kernel with a program for each row: that row's norm, with zeros after its end."""
    columns = tl.arange(0, block)
    inside = columns < width
    row = tl.program_id(0).to(tl.int64) * width + columns
    values = tl.load(x + row, inside, 0.0)
    if delta is not None:
        values += tl.load(delta + row, inside, 0.0)
        tl.store(x + row, values, inside)
    values = values.to(tl.float32)
    if bias is not None:
        values = tl.where(inside, values - tl.sum(values) / width, 0.0)
    values *= tl.rsqrt(tl.sum(values * values) / width + eps)
    values *= tl.load(weight + columns, inside, 0.0)
    if bias is not None:
        values += tl.load(bias + columns, inside, 0.0)
    return values


@triton.jit
def _norm(
    x: tl.tensor,
    delta: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    eps: float,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, block)
    values = normalized(x, delta, weight, bias, eps, width, block)
    tl.store(out + row * width + columns, values, columns < width)


def norm(
    x: Tensor, delta: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float
) -> Tensor:
    assert x.is_contiguous() and (delta is None or delta.is_contiguous())
    out, width = torch.empty_like(x), x.shape[-1]
    block = triton.next_power_of_2(width)
    _norm[(x.numel() // width,)](x, delta, weight, bias, out, eps, width, block)
    return out


@triton.jit
def _gate(x: tl.tensor, out: tl.tensor, width: tl.constexpr, block: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * block + tl.arange(0, block)
    inside = columns < width
    gates = tl.load(x + 2 * row * width + columns, inside, 0.0).to(tl.float32)
    values = tl.load(x + (2 * row + 1) * width + columns, inside, 0.0)
    tl.store(out + row * width + columns, gates * tl.sigmoid(gates) * values, inside)


def gate(x: Tensor) -> Tensor:
    assert x.is_contiguous()
    width = x.shape[1] // 2
    out = x.new_empty((len(x), width))
    _gate[(len(x), triton.cdiv(width, _GATE_BLOCK))](x, out, width, _GATE_BLOCK)
    return out


@triton.jit
def _rotate(
    x: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    gains: tl.tensor,
    eps: float,
    token_stride: tl.constexpr,
    heads: tl.constexpr,
    head_size: tl.constexpr,
    half: tl.constexpr,
    head_block: tl.constexpr,
    half_block: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    head, pair = tl.arange(0, head_block)[:, None], tl.arange(0, half_block)[None, :]
    inside = (head < heads) & (pair < half)
    c = tl.load(cos + token * half + pair, pair < half, 0.0)
    s = tl.load(sin + token * half + pair, pair < half, 0.0)
    at = x + token * token_stride + head * head_size + pair
    first, second = tl.load(at, inside, 0.0), tl.load(at + half, inside, 0.0)
    if gains is not None:
        first, second = first.to(tl.float32), second.to(tl.float32)
        scale = tl.rsqrt(tl.sum(first * first + second * second, 1) / head_size + eps)[:, None]
        first *= scale * tl.load(gains + head * head_size + pair, inside, 0.0)
        second *= scale * tl.load(gains + head * head_size + half + pair, inside, 0.0)
    tl.store(at, first * c - second * s, inside)
    tl.store(at + half, second * c + first * s, inside)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, gains: Tensor | None, eps: float) -> None:
    tokens, heads, head_size = x.shape
    assert gains is None or (gains.is_contiguous() and head_size == 2 * cos.shape[1])
    assert cos.is_contiguous() and sin.is_contiguous()
    sizes = (_token_stride(x), heads, head_size, cos.shape[1])
    blocks = map(triton.next_power_of_2, (heads, cos.shape[1]))
    _rotate[(tokens,)](x, cos, sin, gains, eps, *sizes, *blocks)


@triton.jit(do_not_specialize_on_alignment=["blocks", "offsets"])
def _store(
    cache: tl.tensor,
    x: tl.tensor,
    blocks: tl.tensor,
    offsets: tl.tensor,
    block_size: tl.constexpr,
    token_stride: tl.constexpr,
    heads: tl.constexpr,
    head_size: tl.constexpr,
    width: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    at = tl.arange(0, width)
    inside = at < heads * head_size
    head = tl.load(blocks + token) * heads + at // head_size
    row = head * block_size + tl.load(offsets + token)
    values = tl.load(x + token * token_stride + at, inside)
    tl.store(cache + row * head_size + at % head_size, values, inside)


def store(cache: Tensor, x: Tensor, blocks: Tensor, offsets: Tensor) -> None:
    tokens, heads, head_size = x.shape
    assert cache.is_contiguous() and blocks.is_contiguous() and offsets.is_contiguous()
    sizes = (_token_stride(x), heads, head_size, triton.next_power_of_2(heads * head_size))
    _store[(tokens,)](cache, x, blocks, offsets, cache.shape[2], *sizes)


@triton.jit(do_not_specialize=["table_stride"], do_not_specialize_on_alignment=["tables"])
def _attend(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    tables: tl.tensor,
    places: tl.tensor,
    out: tl.tensor,
    table_stride: int,
    scale: float,
    block_size: tl.constexpr,
    token_stride: tl.constexpr,
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    head_size: tl.constexpr,
    group_block: tl.constexpr,
    head_block: tl.constexpr,
    key_block: tl.constexpr,
) -> None:
    """One sequence and KV head. The softmax starts from the new token, and then takes the rest."""
    sequence, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    member, column = tl.arange(0, group_block)[:, None], tl.arange(0, head_block)[None, :]
    in_head = column < head_size
    in_group = (member < group) & in_head
    heads = (kv_head * group + member) * head_size + column
    queries = tl.load(q + sequence * token_stride + heads, in_group, 0.0)
    new = sequence * token_stride + kv_head * head_size + column
    key, value = tl.load(k + new, in_head, 0.0), tl.load(v + new, in_head, 0.0)
    place = tl.load(places + sequence).to(tl.int32)
    table = tables + sequence * table_stride

    top = tl.sum(queries.to(tl.float32) * key, 1) * scale
    total = tl.full([group_block], 1.0, tl.float32)
    mixed = tl.zeros([group_block, head_block], tl.float32) + value
    for first in range(0, place, key_block):
        rows = first + tl.arange(0, key_block)
        blocks = tl.load(table + rows // block_size, rows < place, 0)
        slots = (blocks * kv_heads + kv_head) * block_size + rows % block_size
        at, past = slots[:, None] * head_size + column, (rows[:, None] < place) & in_head
        scores = tl.dot(queries, tl.trans(tl.load(keys + at, past, 0.0)), input_precision="ieee")
        scores = tl.where(rows[None, :] < place, scores * scale, float("-inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        weights, fade = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
        seen = tl.load(values + at, past, 0.0)
        mixed = tl.dot(weights.to(seen.dtype), seen, mixed * fade[:, None], input_precision="ieee")
        top, total = higher, total * fade + tl.sum(weights, 1)
    mixed /= total[:, None]
    tl.store(out + sequence * kv_heads * group * head_size + heads, mixed, in_group)
    block = tl.load(table + place // block_size)
    slot = (block * kv_heads + kv_head) * block_size + place % block_size
    tl.store(keys + slot * head_size + column, key, in_head)
    tl.store(values + slot * head_size + column, value, in_head)


def attend(
    q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, tables: Tensor, places: Tensor
) -> Tensor:
    """Stores each sequence's new token and attends, reading only the places that are filled."""
    count, kv_heads, head_size = k.shape
    assert _token_stride(q) == _token_stride(k) == _token_stride(v) and places.is_contiguous()
    group = q.shape[1] // kv_heads
    out = q.new_empty((count, q.shape[1] * head_size))
    blocks = (max(_DOT_SIDE, triton.next_power_of_2(n)) for n in (group, head_size))
    sizes = (q.stride(0), kv_heads, group, head_size, *blocks, _KEY_BLOCK_BYTES // q.itemsize)
    tensors = (q, k, v, keys, values, tables, places, out)
    _attend[(count, kv_heads)](
        *tensors, tables.stride(0), head_size**-0.5, keys.shape[2], *sizes, num_stages=2
    )
    return out


def _token_stride(x: Tensor) -> int:
    """Of [tokens, heads, head_size], which may be a run of heads out of a wider tensor."""
    assert x[0].is_contiguous()
    return x.stride(0)
