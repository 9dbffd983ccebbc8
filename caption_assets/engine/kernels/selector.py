"""Turns fast paths on, each only after it has agreed with the plain one on this machine."""

import dataclasses
import functools
import importlib.util
import platform
import time
from collections.abc import Callable

import torch

from caption_assets.engine.kernels.config import KernelConfig, Verdict, has_fast_bf16
from caption_assets.engine.kernels.linear import Linear
from caption_assets.engine.kernels.probes import (
    Probe,
    noise,
    probe_between_products,
    probe_cached,
    probe_copies,
    probe_decode,
    probe_linear,
    probe_packed,
    probe_tiles,
)
from caption_assets.engine.kernels.quantize_probes import (
    ROUNDING_TOLERANCE,
    probe_fp8,
    probe_fp8_rounding,
)
from caption_assets.engine.model import Model
from caption_assets.engine.requirements import require_fp8, require_quantize
from caption_assets.errors import UsageError, describe


def product_seconds(kernels: KernelConfig, rows: int) -> float:
    """The best of a few timings of a layer of typical size."""
    layer = Linear(kernels, noise(kernels, 1536, 768), noise(kernels, 1536))
    x = noise(kernels, rows, 768)
    times = []
    for _ in range(8):
        started = time.perf_counter()
        layer(x)
        times.append(time.perf_counter() - started)
    return min(times)


_MIN_GAIN = 1.1
_MIN_INT8_GAIN = 0.9  # of a lone product; a tower's are fused, and gain more


class KernelSelector:
    """`kernels` starts plain and gains the paths that pass. `verdicts` says why."""

    def __init__(self, kernels: KernelConfig, warn: Callable[[str], None] = lambda _: None) -> None:
        self.kernels = dataclasses.replace(kernels, report=self._record)
        self.verdicts: list[Verdict] = []
        self._warn = warn

    def choose(self, quantize: str = "none", attention: str = "auto") -> None:
        """All that must be settled before the weights are loaded. `quantize` is used or refused."""
        device = self.kernels.device.type
        require_quantize(quantize, device, self.kernels.describe()["dtype"])
        if device == "cpu":
            self._choose_for_cpu()
        elif device == "cuda":
            self._choose_for_cuda(attention)
        if quantize != "none" and not self.offer_quantize(quantize):
            raise UsageError(
                f"quantize = {quantize} does not work on this {'CPU' if device == 'cpu' else 'GPU'}"
                f": {self.verdicts[-1].reason}. Give --quantize none."
            )

    def offer_quantize(self, quantize: str) -> bool:
        if quantize == "int8":
            return self.offer("quantize", "int8", probe_linear, 0.05, timed_rows=512)
        capability = torch.cuda.get_device_capability(self.kernels.device)
        require_fp8(torch.cuda.get_device_name(self.kernels.device), capability)
        self._offer_triton("fp8_rounding", probe_fp8_rounding, capability, ROUNDING_TOLERANCE)
        return self.offer("quantize", "fp8", probe_fp8, 0.08)  # rounding alone makes 4%

    def choose_decode(self, model: Model, path: str = "graphs") -> None:
        if self.kernels.device.type == "cuda" or path == "static":
            # Rounding grows with depth, and padding changes which kernels run.
            tolerance = 1e-3 if self.kernels.dtype == torch.float32 else 0.1
            self.offer("decode", path, functools.partial(probe_decode, model), tolerance)

    @torch.inference_mode()
    def offer(
        self,
        kernel: str,
        path: str,
        probe: Probe,
        tolerance: float | None = None,
        timed_rows: int = 0,
    ) -> bool:
        """Uses the path if the probe's relative error with it stays within `tolerance`.

        With `timed_rows`, a product of so many rows must also be faster with it. A slow
        `quantize` only gets a warning, since captions must be made as their fingerprint says.
        """
        tolerance = tolerance or (1e-4 if self.kernels.dtype == torch.float32 else 0.02)
        fast = dataclasses.replace(self.kernels, **{kernel: path})  # type: ignore[arg-type]
        expected = probe(self.kernels)
        try:
            errors = [
                (got.float().cpu() - want.float().cpu()).norm() / want.float().norm().item()
                for got, want in zip(probe(fast), expected, strict=True)
            ]
            error = float(torch.stack(errors).max())
            # Written so that NaN is a disagreement.
            fault = None if error <= tolerance else f"it is off by {error:.1%}"
        except Exception as failure:  # a kernel can fail in any way, from import to launch
            fault = f"it failed ({describe(failure)[:300]})"
        if fault:
            self._drop(kernel, path, fault)
            return False
        reason = f"it agrees with the plain path to {error:.0e}"
        if timed_rows:
            seconds = [product_seconds(each, timed_rows) for each in (self.kernels, fast)]
            reason = f"it is {seconds[0] / seconds[1]:.1f} times as fast here"
            if seconds[0] < (_MIN_INT8_GAIN if kernel == "quantize" else _MIN_GAIN) * seconds[1]:
                if kernel != "quantize":
                    self._skip(kernel, path, reason)
                    return False
                self._warn(f"quantize = {path} gains nothing: {reason}.")
        self.kernels = fast
        self.verdicts.append(Verdict(kernel, path, True, reason))
        return True

    def _choose_for_cpu(self) -> None:
        bf16 = self.kernels.dtype == torch.bfloat16 and has_fast_bf16(self.kernels.device)
        if platform.machine() != "x86_64" or not torch.backends.mkldnn.is_available():
            self._skip("linear", "onednn", "it needs an x86 CPU")
        elif not torch.cpu._is_avx512_supported():
            self._skip("linear", "onednn", "it is slower on a CPU without AVX-512")
        elif not bf16 and self.kernels.dtype != torch.float32:
            self._skip("linear", "onednn", "this CPU lacks the dtype")
        else:
            self.offer("linear", "onednn", probe_linear)
        if self.kernels.linear == "plain" and self.kernels.dtype == torch.float32:
            self.offer("linear", "split", probe_linear, timed_rows=16)
        if bf16 and not torch.cpu._is_amx_tile_supported():
            self.offer("tile_attention", "blocked", probe_tiles)
        else:
            self._skip("tile_attention", "blocked", "it helps only in bfloat16 without AMX")
        if self.kernels.dtype == torch.float32:
            self.offer("decode_attention", "embedding-bag", probe_cached)
        else:
            self._skip("decode_attention", "embedding-bag", "it would round scores to 16 bits")

    def _choose_for_cuda(self, attention: str) -> None:
        capability = torch.cuda.get_device_capability(self.kernels.device)
        narrow = self.kernels.dtype != torch.float32
        self.offer("copies", "pinned", probe_copies)
        self.offer("linear", "cublaslt", probe_linear)
        self._offer_triton("pointwise", probe_between_products, capability)
        if attention != "auto":
            return
        self._offer_triton("decode_attention", probe_cached, capability)
        self.choose_attention(capability >= (8, 0) and narrow)
        if capability >= (9, 0) and narrow:
            self.offer("tile_attention", "cudnn", probe_tiles)
        else:
            self._skip("tile_attention", "cudnn", "it needs Hopper or newer, and a 16-bit dtype")

    def _offer_triton(
        self, kernel: str, probe: Probe, capability: tuple[int, int], tolerance: float | None = None
    ) -> None:
        if capability < (8, 0) or importlib.util.find_spec("triton") is None:
            self._skip(kernel, "triton", "it needs Ampere or newer, and Triton")
        else:
            self.offer(kernel, "triton", probe, tolerance)

    def choose_attention(self, possible: bool) -> None:
        """flash-attn when it is installed, else torch's kernel, else SDPA."""
        for path, module in (("flash-attn", "flash_attn"), ("varlen", "torch.nn.attention.varlen")):
            if not possible:
                self._skip("packed_attention", path, "it needs Ampere or newer, and a 16-bit dtype")
            elif importlib.util.find_spec(module) is None:
                self._skip("packed_attention", path, f"{module} is not installed")
            elif self.offer("packed_attention", path, probe_packed):
                return

    def _record(self, verdict: Verdict) -> None:
        if not verdict.used:
            self._drop(verdict.kernel, verdict.path, verdict.reason)
            return
        chosen: dict = {verdict.kernel: verdict.path}
        self.kernels = dataclasses.replace(self.kernels, **chosen)
        self.verdicts.append(verdict)

    def _skip(self, kernel: str, path: str, reason: str) -> None:
        self.verdicts.append(Verdict(kernel, path, False, reason))

    def _drop(self, kernel: str, path: str, reason: str) -> None:
        self._skip(kernel, path, reason)
        self._warn(f"Not using {kernel} = {path}: {reason}.")
