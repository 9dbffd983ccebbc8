"""Measures free memory, and recognises its lack."""

import contextlib
import gc
import re
from collections.abc import Iterator

import psutil
import torch

from caption_assets.engine.kernels.config import KernelConfig
from caption_assets.errors import UsageError

_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|_ALLOC_FAILED|bad_alloc")


def free_bytes(device: torch.device) -> int:
    release(device)
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory()
    return psutil.virtual_memory().available


def release(device: torch.device) -> None:
    """Hands unused memory back to the device."""
    if device.type != "cpu":
        gc.collect()
        getattr(torch, device.type).empty_cache()


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and bool(_OUT_OF_MEMORY.search(str(error)))
    )


@contextlib.contextmanager
def explaining_shortage(kernels: KernelConfig) -> Iterator[None]:
    """For loading weights, which no smaller batch can help."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        half = ", use --dtype float16" if kernels.dtype == torch.float32 else ""
        raise UsageError(
            f"The model's weights do not fit in the memory of {kernels.device}. "
            f"Stop other programs that use it{half}, or choose a smaller model."
        ) from None
