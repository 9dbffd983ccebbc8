"""Sizes the three phases for a device."""

import torch

from caption_assets.engine.hardware import Hardware
from caption_assets.engine.scheduler import Budget


def choose_budget(hardware: Hardware, slots: int | None = None) -> Budget:
    """Call with the weights loaded: the cache gets a share of the memory that is left."""
    if hardware.device.type == "cuda":
        slots = slots or 256
        free, _ = torch.cuda.mem_get_info(hardware.device)
        return Budget(
            slots=slots,
            prefill_tokens=8192,
            prefill_tiles=64,
            vision_tiles=16,
            window=64,
            refill=max(1, slots // 8),
            cache_bytes=int(free * 0.6),
        )
    # One tile keeps a few cores busy, and its activations stay in their cache. A short window
    # keeps one rank from holding images that another could start on.
    tiles = 4 if hardware.device.type == "mps" else max(1, torch.get_num_threads() // 8)
    return Budget(
        slots=slots or 32,
        prefill_tokens=1024,
        prefill_tiles=16,
        vision_tiles=tiles,
        window=max(4, tiles),
        refill=1,
        cache_bytes=(768 << 20) if slots is None else 1 << 62,
    )
