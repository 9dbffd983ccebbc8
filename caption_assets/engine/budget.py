"""Sizes the three phases for the memory that is free once the weights are loaded."""

import torch

from caption_assets.engine.kernels.config import KernelConfig
from caption_assets.engine.kv_cache import CacheShape
from caption_assets.engine.lanes import count_lanes
from caption_assets.engine.model import Footprint
from caption_assets.engine.scheduler import Budget
from caption_assets.engine.sequence import BLOCK_SIZE

# Shares of the free memory. The rest is for fragmentation, graphs and libraries' workspaces.
_CACHE, _ACTIVATIONS, _LOGITS = 0.65, 0.15, 0.05
_LOGIT_BYTES = 32  # for each word and sequence: sampling holds several copies, and sorts one
_CPU_CACHE_BYTES = 768 << 20
_TOKENS_PER_SEQUENCE, _LEAST_TOKENS = 2048, 32_768  # a larger cache would lie unused
_LONG_REPLY = 128  # tokens, above which decoding is much of a CPU's work


def choose_budget(
    kernels: KernelConfig,
    footprint: Footprint,
    cache: CacheShape,
    free: int,
    sequences: int | None = None,
    max_new_tokens: int = 0,
) -> Budget:
    """The sizes beyond which the device gains nothing, cut down to what fits in `free` bytes.

    `sequences` replaces the preferred number in flight.
    """
    preferred, tokens, patches = {
        "cuda": (512, 16_384, 32_768),
        "mps": (32, 2048, 4096),
        "cpu": (32, 1024, 1),  # a pass of one tile keeps its activations in the cache
    }[kernels.device.type]
    numbers = int(free * _ACTIVATIONS) // kernels.dtype.itemsize
    cache_bytes = int(free * _CACHE)
    cpu, cuda = kernels.device.type == "cpu", kernels.device.type == "cuda"
    if cpu and sequences is None:  # the memory is the whole machine's, so take a modest part
        factor = 2 if max_new_tokens > _LONG_REPLY else 1
        preferred *= factor
        cache_bytes = min(cache_bytes, factor * max(_CPU_CACHE_BYTES, footprint.per_token << 16))
    fit = int(free * _LOGITS) // (footprint.vocabulary * _LOGIT_BYTES)
    sequences = max(1, min(sequences or preferred, fit))
    cache_tokens = min(
        cache_bytes // cache.bytes_per_token(kernels.dtype),
        max(_LEAST_TOKENS, sequences * _TOKENS_PER_SEQUENCE),
    )
    lanes = count_lanes(torch.get_num_threads()) if cpu else 1
    return Budget(
        sequences=sequences,
        prefill_tokens=max(1, min(tokens, numbers // footprint.per_token)),
        prefill_tiles=256 if cuda else 16,
        vision_patches=max(1, min(patches, numbers // footprint.per_patch)),
        lanes=lanes,
        # Short on a CPU, so that a rank holds no images that another could start on.
        window=128 if cuda else max(4, lanes),
        refill=max(1, sequences // 8) if cuda else max(4, lanes),  # fewer make slow products
        cache_blocks=cache_tokens // BLOCK_SIZE,
        ahead=128 if cuda else 0,
        lookahead=cuda,
    )
