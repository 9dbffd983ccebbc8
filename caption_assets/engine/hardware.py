"""Chooses the device, number format and kernels that this machine runs best."""

import ctypes
import platform
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch

from caption_assets.errors import UsageError


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    dtype: torch.dtype
    linear: Literal["plain", "onednn"] = "plain"
    vision_attention: Literal["sdpa", "blocked"] = "sdpa"

    def place(self, tensor: torch.Tensor) -> torch.Tensor:
        """A copy of a weight that owns its memory, on the device and in the dtype."""
        return tensor.to(self.device, self.dtype, copy=True)

    def integers(self, values: list[int]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.long, device=self.device)

    def synchronize(self) -> None:
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)

    def describe(self) -> dict[str, str]:
        return {
            "device": str(self.device),
            "dtype": str(self.dtype).removeprefix("torch."),
            "linear": self.linear,
            "vision_attention": self.vision_attention,
        }


def choose_hardware(device: str = "auto", dtype: str = "auto", index: int = 0) -> Hardware:
    """`index` is the GPU to use among the visible ones."""
    chosen = _choose_device(device, index)
    fast_bf16 = _has_fast_bf16(chosen)
    if dtype == "auto":
        # Never float16: it is very slow on CPUs, and overflows in some models.
        dtype = "bfloat16" if fast_bf16 else "float32"
    onednn = (
        chosen.type == "cpu"
        and platform.machine() in ("x86_64", "AMD64")
        and torch.backends.mkldnn.is_available()
        and (dtype == "float32" or (dtype == "bfloat16" and fast_bf16))
    )
    # SDPA's bf16 CPU kernel is fast only with AMX.
    blocked = onednn and dtype == "bfloat16" and not torch.cpu._is_amx_tile_supported()
    return Hardware(
        chosen,
        getattr(torch, dtype),
        linear="onednn" if onednn else "plain",
        vision_attention="blocked" if blocked else "sdpa",
    )


def keep_freed_memory() -> None:
    """Makes glibc reuse activation buffers; by default it maps and zeroes each one anew."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # M_* in malloc.h
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_threshold, 32 << 20)
        libc.mallopt(trim_threshold, 256 << 20)


def _choose_device(device: str, index: int) -> torch.device:
    available: dict[str, Callable[[], bool]] = {
        "cuda": torch.cuda.is_available,
        "mps": torch.backends.mps.is_available,
        "cpu": lambda: True,
    }
    if device == "auto":
        device = next(name for name, check in available.items() if check())
    elif not available[device]():
        raise UsageError(
            f"The device is set to {device}, but torch {torch.__version__} finds none. "
            "Check the driver and the torch build, or use --device auto."
        )
    if device != "cuda":
        return torch.device(device)
    chosen = torch.device("cuda", index % torch.cuda.device_count())
    torch.cuda.set_device(chosen)
    return chosen


def _has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device.type == "mps":
        return torch.backends.mps.is_macos_or_newer(14, 0)
    return torch.cpu._is_avx512_bf16_supported()
