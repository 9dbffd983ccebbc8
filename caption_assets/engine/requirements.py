"""What a device and a build of torch must offer, and the messages if not. Imports no torch."""

import re

from caption_assets.errors import UsageError

OR_THE_CPU = "Or give --device cpu: --device auto takes the CPU only where there is no GPU."
_BUILDS = "https://pytorch.org/get-started/locally/"
_OLDEST_DRIVER = {"11": 450, "12": 525, "13": 580}  # by CUDA's major version, from NVIDIA's notes


def require_quantize(quantize: str, device: str, dtype: str) -> None:
    """It is in the fingerprint, so captions made without it must never be stored under it."""
    if quantize == "int8" and device in ("cuda", "mps"):
        raise UsageError(
            f"quantize = int8 runs only on a CPU, and the device is {device}. "
            "Give --quantize none, or --device cpu."
        )
    if quantize == "fp8" and device in ("cpu", "mps"):
        raise UsageError(
            f"quantize = fp8 runs only on an NVIDIA GPU, and the device is {device}. "
            f"Give --quantize none{', or --quantize int8' if device == 'cpu' else ''}."
        )
    # With a scale for each token, bfloat16 is the one output that every torch gives on every GPU.
    if dtype in {"int8": ["float16"], "fp8": ["float16", "float32"]}.get(quantize, []):
        raise UsageError(
            f"quantize = {quantize} does not run in {dtype}. Give --quantize none, or --dtype auto."
        )


def require_fp8(gpu: str, capability: tuple[int, int]) -> None:
    if capability < (8, 9):
        raise UsageError(
            "quantize = fp8 needs an Ada, Hopper or newer GPU (compute capability 8.9), and "
            f"{gpu} has {capability[0]}.{capability[1]}. Give --quantize none, or leave this GPU "
            "out of CUDA_VISIBLE_DEVICES."
        )


def cuda_advice(torch_version: str, cuda_version: str | None) -> str:
    """For a torch that finds no CUDA device."""
    if cuda_version is None:
        return (
            f"torch {torch_version} is built without CUDA, and cannot use an NVIDIA driver. "
            f"Install a CUDA build of torch and torchvision from {_BUILDS}"
        )
    oldest = _OLDEST_DRIVER.get(cuda_version.partition(".")[0])
    driver = f"NVIDIA driver {oldest} or newer" if oldest else "an NVIDIA driver for that version"
    return (
        f"torch {torch_version} is built for CUDA {cuda_version}, which needs {driver}. Update the "
        "driver, or install torch and torchvision for the CUDA version that nvidia-smi shows, "
        f"from {_BUILDS}"
    )


def require_kernels(gpu: str, capability: tuple[int, int], architectures: list[str]) -> None:
    """`architectures` are the build's, such as sm_86 (machine code) and compute_90 (PTX).

    Machine code runs on later minor versions, and PTX on any later GPU.
    """
    built = [
        (kind, (int(major), int(minor)))
        for kind, major, minor in re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(architectures))
    ]
    runs = any(
        level <= capability and (kind == "compute" or level[0] == capability[0])
        for kind, level in built
    )
    if built and not runs:  # a ROCm build names its architectures in another way
        age = "an older" if capability < min(level for _, level in built) else "a newer"
        raise UsageError(
            f"{gpu} needs a build of torch with kernels for sm_{capability[0]}{capability[1]}, and "
            f"this one has {', '.join(architectures)}. Install torch and torchvision for {age} "
            f"CUDA from {_BUILDS}, or leave this GPU out of CUDA_VISIBLE_DEVICES. {OR_THE_CPU}"
        )
