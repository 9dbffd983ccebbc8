"""Preallocated keys and values: one slot for each sequence in flight."""

from dataclasses import dataclass

import torch

from caption_assets.engine.hardware import Hardware


@dataclass(frozen=True)
class CacheShape:
    layers: int
    kv_heads: int
    head_size: int

    def bytes_per_token(self, dtype: torch.dtype) -> int:
        return self.layers * 2 * self.kv_heads * self.head_size * dtype.itemsize


class KVCache:
    def __init__(self, hardware: Hardware, shape: CacheShape, slots: int, capacity: int) -> None:
        self.capacity = capacity  # tokens in a slot
        # Zeros, because a masked position is still multiplied, and 0 * NaN is NaN.
        self._data = torch.zeros(
            (2, shape.layers, slots, shape.kv_heads, capacity, shape.head_size),
            dtype=hardware.dtype,
            device=hardware.device,
        )
        self.keys = self._data[0].unbind()  # per layer: [slots, kv_heads, capacity, head_size]
        self.values = self._data[1].unbind()

    def move(self, source: int, target: int, length: int) -> None:
        """Copies the first `length` tokens of one slot to another."""
        self._data[:, :, target, :, :length] = self._data[:, :, source, :, :length]
