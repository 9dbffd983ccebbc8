"""Small fixed problems on which a fast path must agree with the plain one."""

import time
from collections.abc import Callable

import torch
from torch import Tensor

from caption_assets.engine.attention import packed_attention, tile_attention
from caption_assets.engine.decode import decode_step
from caption_assets.engine.hardware import Hardware
from caption_assets.engine.kv_cache import KVCache
from caption_assets.engine.linear import Linear
from caption_assets.engine.model import Model
from caption_assets.engine.uploads import Uploader

Probe = Callable[[Hardware], list[Tensor]]


def _noise(hardware: Hardware, *shape: int) -> Tensor:
    return hardware.place(torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))))


def linear(hardware: Hardware) -> list[Tensor]:
    weight, bias = _noise(hardware, 200, 256) / 16, _noise(hardware, 200)
    layers = [Linear(hardware, weight), Linear(hardware, weight, bias, gelu=True)]
    return [layer(_noise(hardware, *rows, 256)) for layer in layers for rows in ([1], [2, 67])]


def tiles(hardware: Hardware) -> list[Tensor]:
    return [tile_attention(hardware, _noise(hardware, 2, 49, 3, 3, size)) for size in (64, 72)]


def packed(hardware: Hardware) -> list[Tensor]:
    """The families' head sizes, grouped heads, and each way that the engine lays segments out."""
    results = []
    for queries, keys, causal, kv_heads, size in (
        ([64, 16, 4, 324], [64, 16, 4, 324], False, 4, 80),
        ([150, 1, 37], [150, 1, 37], True, 4, 64),
        ([140, 5, 33], [155, 735, 48], True, 2, 128),
    ):
        q = _noise(hardware, sum(queries), 4, size)
        k, v = _noise(hardware, sum(keys), 2, kv_heads, size).unbind(1)  # strided, as in a model
        results.append(packed_attention(hardware, queries, keys, causal=causal)(q, k, v))
    return results


def copies(hardware: Hardware) -> list[Tensor]:
    uploader = Uploader(hardware)
    pixels = torch.arange(6 << 18).remainder(251).to(torch.uint8).view(2, 3, 512, 512)
    return [*uploader.upload(list(uploader.stage(pixels))), hardware.integers([3, 1, 2])]


def decode(model: Model, hardware: Hardware) -> list[Tensor]:
    """The model's own steps. The first three share a graph, so it must pick up new inputs."""
    start = len(model.prefix)
    cache = KVCache(hardware, model.decoder.cache_shape, 4, start + 64)
    step = decode_step(model, cache)
    return [
        step([(10 + 7 * row + n, start + n, start + n + row) for row in range(rows)]).clone()
        for n, rows in enumerate((4, 3, 3, 1))
    ]


def product_seconds(hardware: Hardware) -> float:
    """The best of a few timings of a layer of typical size."""
    layer = Linear(hardware, _noise(hardware, 1024, 768), _noise(hardware, 1024))
    x = _noise(hardware, 512, 768)
    times = []
    for _ in range(8):
        started = time.perf_counter()
        layer(x)
        times.append(time.perf_counter() - started)
    return min(times)
