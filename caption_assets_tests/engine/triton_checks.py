"""`python -m` this with `interpret` or `compile`. Triton settles which as it is imported."""

import sys
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from caption_assets.engine.kernels import probes, triton_kernels
from caption_assets.engine.kernels.config import KernelConfig
from caption_assets.engine.kernels.selector import KernelSelector

CPU = torch.device("cpu")
PROBES = {"pointwise": probes.probe_between_products, "decode_attention": probes.probe_cached}


def interpret():
    selector = KernelSelector(KernelConfig(CPU, torch.float32))
    for kernel, probe in PROBES.items():
        assert selector.offer(kernel, "triton", probe), selector.verdicts


def compile_for(capability, dtype):
    """Builds each kernel as a launch with the probes' arguments would, and launches none."""
    driver = mock.Mock()
    driver.get_current_device.return_value = capability  # Triton caches by device
    driver.get_current_target.return_value = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(driver)
    built, run = set(), triton.JITFunction.run

    def build(kernel, *arguments, warmup, **options):
        compiled = run(kernel, *arguments, warmup=True, **options)
        assert f".target sm_{capability}" in compiled.asm["ptx"] and compiled.asm["cubin"]
        assert compiled.metadata.shared <= 99 << 10  # all that a consumer card has
        built.add(kernel.__name__)

    with mock.patch.object(triton.JITFunction, "run", build):
        for probe in PROBES.values():
            probe(KernelConfig(CPU, dtype, pointwise="triton", decode_attention="triton"))
    written = vars(triton_kernels).items()
    kernels = {name for name, each in written if isinstance(each, triton.JITFunction)}
    assert built == kernels - {"normalized"}  # which is part of another


if __name__ == "__main__":
    if sys.argv[1] == "interpret":
        interpret()
    else:
        for capability in (80, 90):
            compile_for(capability, getattr(torch, sys.argv[2]))
