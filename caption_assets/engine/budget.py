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
            lanes=1,
            window=64,
            refill=max(1, slots // 8),
            cache_bytes=int(free * 0.6),
        )
    cpu = hardware.device.type == "cpu"
    threads = torch.get_num_threads()
    lanes = max(n for n in range(1, 9) if threads % n == 0) if cpu else 1
    return Budget(
        slots=slots or 32,
        prefill_tokens=1024,
        prefill_tiles=16,
        vision_tiles=1 if cpu else 4,  # one tile's activations stay in the cache
        lanes=lanes,
        window=max(4, lanes),  # short, so that a rank holds no images that another could start on
        refill=lanes,
        cache_bytes=(768 << 20) if slots is None else 1 << 62,
    )
