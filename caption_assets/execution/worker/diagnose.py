"""Prints, as JSON, the devices that a worker would find and the kernels that it would use."""

import dataclasses
import json
from typing import Any

import torch

from caption_assets.backends.native import probe_images
from caption_assets.engine import memory
from caption_assets.engine.kernels.config import Verdict, choose_device
from caption_assets.engine.kernels.int8_tower import probe_openvino
from caption_assets.engine.kernels.selector import KernelSelector
from caption_assets.errors import UsageError, describe


def diagnose() -> dict[str, Any]:
    wanted = [("cuda", index) for index in range(torch.cuda.device_count())]
    wanted += [("mps", 0)] * torch.backends.mps.is_available() + [("cpu", 0)]
    devices, problems = [], []
    for kind, index in wanted:
        try:
            devices.append(_examine(kind, index))
        except Exception as error:  # a broken driver must not hide the other devices
            problems.append(f"{kind}:{index} cannot be used: {describe(error)}")
    return {"devices": devices, "problems": problems}


def _examine(kind: str, index: int) -> dict[str, Any]:
    kernels = choose_device(kind, "auto", index)
    selector = KernelSelector(kernels)
    selector.choose()
    if kind == "cpu" and selector.offer_quantize("int8"):
        probe_openvino(selector.kernels)
    name = torch.backends.cpu.get_cpu_capability() if kind == "cpu" else "Apple GPU"
    if kind == "cuda":
        name = torch.cuda.get_device_name(index)
        selector.offer("images", "device", probe_images, 0.03)
        try:
            selector.offer_quantize("fp8")
        except UsageError:
            selector.verdicts.append(Verdict("quantize", "fp8", False, "it needs Ada or newer"))
    return {
        "device": str(kernels.device),
        "name": name,
        "free_bytes": memory.free_bytes(kernels.device),
        "dtype": kernels.describe()["dtype"],
        "kernels": [dataclasses.asdict(verdict) for verdict in selector.verdicts],
    }


if __name__ == "__main__":
    print(json.dumps(diagnose()))
