"""Small fixed computations, on which a fast path must agree with the plain one."""

from collections.abc import Callable

import torch
from torch import Tensor

from caption_assets.engine.decode import decode_step
from caption_assets.engine.kernels import pointwise
from caption_assets.engine.kernels.attention import packed_attention, tile_attention
from caption_assets.engine.kernels.config import KernelConfig
from caption_assets.engine.kernels.linear import Linear
from caption_assets.engine.kernels.paged_attention import decode_attention
from caption_assets.engine.kv_cache import CacheShape, KVCache
from caption_assets.engine.model import Model
from caption_assets.engine.sequence import BLOCK_SIZE
from caption_assets.engine.uploads import Uploader

Probe = Callable[[KernelConfig], list[Tensor]]


def noise(kernels: KernelConfig, *shape: int) -> Tensor:
    return kernels.place(torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))))


def probe_linear(kernels: KernelConfig) -> list[Tensor]:
    outputs = 192 * torch.get_num_threads()  # so that each thread can have a panel
    weight, bias = noise(kernels, outputs, 256) / 16, noise(kernels, outputs)
    layers = [Linear(kernels, weight), Linear(kernels, weight, bias, gelu=True)]
    return [layer(noise(kernels, *rows, 256)) for layer in layers for rows in ([1], [2, 67])]


def probe_between_products(kernels: KernelConfig) -> list[Tensor]:
    """At widths that are no powers of two, and on heads that are part of a wider tensor."""
    x, weight = noise(kernels, 5, 1152) + 1, noise(kernels, 1152)
    results = [
        pointwise.norm(kernels, x, None, weight, None, 1e-5),
        pointwise.norm(kernels, x, x.flip(0), weight, weight.flip(0), 1e-5),
        pointwise.gate(kernels, noise(kernels, 3, 2 * 1100)),
    ]
    qkv, cache = noise(kernels, 5, 9, 80), noise(kernels, 3, 3, 7, 80)
    pointwise.Rotation(kernels, noise(kernels, 5, 24).float())(qkv[:, :6])
    blocks, offsets = kernels.integers([1, 1, 1, 2, 2]), kernels.integers([2, 3, 4, 0, 6])
    pointwise.store(kernels, cache, qkv[:, 3:6], blocks, offsets)
    heads = noise(kernels, 5, 7, 80) * 3
    pointwise.Rotation(kernels, noise(kernels, 5, 40).float())(
        heads[:, :5], noise(kernels, 5, 80), 1e-5
    )
    return [*results, x, qkv, cache, heads]


def probe_cached(kernels: KernelConfig) -> list[Tensor]:
    """A decode step's attention, with and without grouped heads, and the cache after it.

    The sequences' blocks lie in no order, and two share their first.
    """
    results = []
    tables = kernels.send(torch.tensor([[7, 2, 9, 4, 1], [5, 0, 0, 0, 0], [7, 8, 3, 0, 0]]))
    places = kernels.integers([4 * BLOCK_SIZE + 21, 0, 2 * BLOCK_SIZE])
    for heads, kv_heads, size in ((3, 3, 64), (10, 2, 128)):
        cache = KVCache(kernels, CacheShape(1, kv_heads, size), 10, BLOCK_SIZE)
        keys, values = cache.keys[0], cache.values[0]
        keys[:], values[:] = noise(kernels, 2, *keys.shape)
        qkv = noise(kernels, 3, heads + 2 * kv_heads, size).split([heads, kv_heads, kv_heads], 1)
        attention = decode_attention(cache, tables, places, 4 * BLOCK_SIZE + 22)
        results += [attention(0, *qkv), keys, values]
    return results


def probe_tiles(kernels: KernelConfig) -> list[Tensor]:
    return [tile_attention(kernels, noise(kernels, 2, 49, 3, 3, size)) for size in (64, 72)]


def probe_packed(kernels: KernelConfig) -> list[Tensor]:
    """The families' head sizes, grouped heads, and each way that the engine lays segments out."""
    results = []
    for queries, keys, causal, kv_heads, size in (
        ([64, 16, 4, 324], [64, 16, 4, 324], False, 4, 80),
        ([150, 1, 37], [150, 1, 37], True, 4, 64),
        ([140, 5, 33], [155, 735, 48], True, 2, 128),
    ):
        q = noise(kernels, sum(queries), 4, size)
        k, v = noise(kernels, sum(keys), 2, kv_heads, size).unbind(1)  # strided, as in a model
        results.append(packed_attention(kernels, queries, keys, causal=causal)(q, k, v))
    return results


def probe_copies(kernels: KernelConfig) -> list[Tensor]:
    uploader = Uploader(kernels)
    pixels = torch.arange(6 << 18).remainder(251).to(torch.uint8).view(2, 3, 512, 512)
    return [*uploader.upload(list(uploader.stage(pixels))), kernels.integers([3, 1, 2])]


def probe_decode(model: Model, kernels: KernelConfig) -> list[Tensor]:
    """The model's own steps. The first three share a graph, so it must pick up new inputs."""
    step = decode_step(model, KVCache(kernels, model.decoder.cache_shape, 4, BLOCK_SIZE), 4)
    return [
        step([[10 + 7 * row + n, n, n + row, 3 - row] for row in range(rows)]).clone()
        for n, rows in enumerate((4, 3, 3, 1))
    ]
