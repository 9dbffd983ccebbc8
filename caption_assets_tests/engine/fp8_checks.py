"""`python -m caption_assets_tests.engine.fp8_checks interpret|compile` checks the Triton kernel.

In a process of its own, as Triton reads TRITON_INTERPRET on import.
"""

import sys
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import interpreter

from caption_assets.engine.kernels.config import KernelConfig
from caption_assets.engine.kernels.quantize_probes import probe_fp8_rounding
from caption_assets.engine.kernels.selector import KernelSelector

PLAIN = KernelConfig(torch.device("cpu"), torch.bfloat16)


def interpret():
    """With torch's cast to fp8: the interpreter's loses the carry when it rounds 3.9 up to 4."""
    convert = interpreter._convert_float

    def cast(values, source, target, rounding):
        if not target.is_fp8():
            return convert(values, source, target, rounding)
        return torch.tensor(values).to(torch.float8_e4m3fn).view(torch.uint8).numpy()

    interpreter._convert_float = cast
    selector = KernelSelector(KernelConfig(PLAIN.device, torch.float32))  # it cannot add bfloat16
    assert selector.offer("fp8_rounding", "triton", probe_fp8_rounding), selector.verdicts


def compile_for(capability):
    driver = mock.Mock()
    driver.get_current_device.return_value = capability  # Triton caches by device
    driver.get_current_target.return_value = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(driver)
    built, run = [], triton.JITFunction.run

    def build(kernel, *arguments, warmup, **options):
        built.append(run(kernel, *arguments, warmup=True, **options).asm)

    with mock.patch.object(triton.JITFunction, "run", build):
        probe_fp8_rounding(KernelConfig(PLAIN.device, PLAIN.dtype, fp8_rounding="triton"))
    assert built
    for code in built:
        assert f".target sm_{capability}" in code["ptx"] and code["cubin"]
        assert "cvt.rn.satfinite.e4m3x2" in code["ptx"]  # to the nearest


if __name__ == "__main__":
    if sys.argv[1] == "interpret":
        interpret()
    else:
        compile_for(89)
        compile_for(90)
