"""The device and number format that a model runs in, and the kernels that it uses there."""

import ctypes
import platform
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Literal

import torch

from caption_assets.engine.requirements import OR_THE_CPU, cuda_advice, require_kernels
from caption_assets.errors import UsageError, describe


@dataclass(frozen=True)
class Verdict:
    kernel: str  # a field of KernelConfig
    path: str
    used: bool
    reason: str


@dataclass(frozen=True)
class KernelConfig:
    """The defaults are the plain paths, which work everywhere. `selector.py` picks others."""

    device: torch.device
    dtype: torch.dtype
    linear: Literal["plain", "split", "onednn", "cublaslt"] = "plain"
    quantize: Literal["none", "int8", "fp8"] = "none"
    int8_tower: Literal["torch", "openvino"] = "torch"  # what a SigLIP tower chose in int8
    fp8_rounding: Literal["plain", "triton"] = "plain"
    pointwise: Literal["plain", "triton"] = "plain"
    tile_attention: Literal["sdpa", "blocked", "cudnn"] = "sdpa"
    decode_attention: Literal["sdpa", "triton", "embedding-bag"] = "sdpa"
    packed_attention: Literal["sdpa", "varlen", "flash-attn"] = "sdpa"
    copies: Literal["plain", "pinned"] = "plain"
    decode: Literal["eager", "static", "graphs"] = "eager"  # static is graphs, not captured
    images: Literal["host", "device"] = "host"  # where JPEGs are decoded and resized
    # Tells the selector of a path that only a model can check, as that needs its weights.
    report: Callable[[Verdict], None] = field(default=lambda _: None, compare=False, repr=False)

    def place(self, tensor: torch.Tensor) -> torch.Tensor:
        """A copy of a weight that owns its memory, on the device and in the dtype."""
        return tensor.to(self.device, self.dtype, copy=True)

    def send(self, tensor: torch.Tensor) -> torch.Tensor:
        """To the device. A copy from pinned memory does not wait for the device's queue."""
        if self.copies == "pinned":
            return tensor.pin_memory().to(self.device, non_blocking=True)
        return tensor.to(self.device)

    def integers(self, values: list[int]) -> torch.Tensor:
        return self.send(torch.tensor(values, dtype=torch.long))

    def synchronize(self) -> None:
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)

    def describe(self) -> dict[str, str]:
        return {
            each.name: str(getattr(self, each.name)).removeprefix("torch.")
            for each in fields(self)
            if each.compare
        }


def choose_device(device: str = "auto", dtype: str = "auto", index: int = 0) -> KernelConfig:
    """With the plain kernels. `index` is the GPU to use among the visible ones."""
    chosen = _find_device(device, index)
    if dtype == "auto":
        # Never float16: it is very slow on CPUs, and overflows in some models.
        dtype = "bfloat16" if has_fast_bf16(chosen) else "float32"
    return KernelConfig(chosen, getattr(torch, dtype))


def require_cuda(index: int | None = None) -> None:
    """That this build of torch can compute on the GPU, or with no `index` on all visible ones."""
    if not torch.cuda.is_available():
        reason = ""
        try:
            torch.cuda.init()
        except (RuntimeError, AssertionError) as error:  # the second from a build without CUDA
            reason = f" ({describe(error).partition('. ')[0][:200]})"
        advice = cuda_advice(torch.__version__, torch.version.cuda)
        raise UsageError(f"torch finds no CUDA device{reason}. {advice}. {OR_THE_CPU}")
    count = torch.cuda.device_count()
    for gpu in range(count) if index is None else [index % count]:
        name, capability = torch.cuda.get_device_name(gpu), torch.cuda.get_device_capability(gpu)
        require_kernels(name, capability, torch.cuda.get_arch_list())


def has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device.type == "mps":
        return torch.backends.mps.is_macos_or_newer(14, 0)
    return torch.cpu._is_avx512_bf16_supported()


def keep_freed_memory() -> None:
    """Makes glibc reuse activation buffers; by default it maps and zeroes each one anew."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3  # M_* in malloc.h
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_threshold, 32 << 20)
        libc.mallopt(trim_threshold, 256 << 20)
        libc.mallopt(top_pad, 64 << 20)  # or a thread's heaps are unmapped whenever they are empty


def _find_device(device: str, index: int) -> torch.device:
    available: dict[str, Callable[[], bool]] = {
        "cuda": torch.cuda.is_available,
        "mps": torch.backends.mps.is_available,
        "cpu": lambda: True,
    }
    if device == "auto":
        device = next(name for name, check in available.items() if check())
    elif device == "mps" and not available[device]():
        raise UsageError(
            f"The device is set to mps, but torch {torch.__version__} finds none. "
            "Check the torch build, or use --device auto."
        )
    if device != "cuda":
        return torch.device(device)
    require_cuda(index)
    chosen = torch.device("cuda", index % torch.cuda.device_count())
    torch.cuda.set_device(chosen)
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each shape, and ours vary
    return chosen
