"""Copies pixels to a GPU on a stream of their own, while it computes on earlier ones."""

import contextlib
import threading
from collections.abc import Iterator

import torch
from torch import Tensor

from caption_assets.engine.kernels.config import KernelConfig


class Uploader:
    def __init__(self, kernels: KernelConfig) -> None:
        self._device = kernels.device
        self._stream = torch.cuda.Stream(self._device) if kernels.copies == "pinned" else None
        self._decodes = kernels.images == "device" and self._device.type == "cuda"
        self._loader = threading.local()

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """Gives a loader thread that decodes on the GPU a stream of its own.

        torchvision's decoder writes without waiting for the current stream, so on the engine's it
        could overwrite memory that queued kernels have yet to read.
        """
        if not self._decodes:
            yield
            return
        if not hasattr(self._loader, "stream"):
            # Streams come from a small pool for each priority; the engine's are of the default one.
            self._loader.stream = torch.cuda.Stream(self._device, priority=-1)
        with torch.cuda.device(self._device), torch.cuda.stream(self._loader.stream):
            try:
                yield
            finally:
                self._loader.stream.synchronize()

    def stage(self, pixels: Tensor) -> Tensor:
        """For the loader threads: only a copy from pinned memory runs in the background."""
        if self._stream is None or not pixels.is_cpu:
            return pixels
        with torch.cuda.device(self._device):  # or a new thread would open a context on GPU 0
            return pixels.contiguous().pin_memory()

    def upload(self, tiles: list[Tensor]) -> list[Tensor]:
        pinned = self._stream is not None
        with torch.cuda.stream(self._stream) if pinned else contextlib.nullcontext():
            copies = [tile.to(self._device, non_blocking=pinned) for tile in tiles]
        if self._device.type == "cuda":
            compute = torch.cuda.current_stream(self._device)
            if self._stream is not None:
                compute.wait_stream(self._stream)
            for copy in copies:
                copy.record_stream(compute)  # so its memory is not reused while compute reads it
        return copies
