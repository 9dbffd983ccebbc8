"""Copies pixels to a GPU on a stream of their own, while it computes on earlier ones."""

import torch
from torch import Tensor

from caption_assets.engine.hardware import Hardware


class Uploader:
    def __init__(self, hardware: Hardware) -> None:
        self._device = hardware.device
        self._stream = torch.cuda.Stream(self._device) if hardware.copies == "pinned" else None

    def stage(self, pixels: Tensor) -> Tensor:
        """For the loader threads: only a copy from pinned memory runs in the background."""
        if self._stream is None or not pixels.is_cpu:
            return pixels
        with torch.cuda.device(self._device):  # or a new thread would open a context on GPU 0
            return pixels.contiguous().pin_memory()

    def upload(self, tiles: list[Tensor]) -> list[Tensor]:
        if self._stream is None:
            return [tile.to(self._device) for tile in tiles]
        with torch.cuda.stream(self._stream):
            copies = [tile.to(self._device, non_blocking=True) for tile in tiles]
        compute = torch.cuda.current_stream(self._device)
        compute.wait_stream(self._stream)
        for copy in copies:
            copy.record_stream(compute)  # so its memory is not reused while compute reads it
        return copies
