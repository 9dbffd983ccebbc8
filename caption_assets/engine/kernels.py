"""Turns fast paths on, each only after it has agreed with the plain one on this machine."""

import dataclasses
import functools
import importlib.util
import platform
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from caption_assets.engine import pointwise
from caption_assets.engine.attention import packed_attention, tile_attention
from caption_assets.engine.decode import decode_step
from caption_assets.engine.hardware import Hardware, has_fast_bf16
from caption_assets.engine.kv_cache import CacheShape, KVCache, decode_attention
from caption_assets.engine.linear import Linear
from caption_assets.engine.model import Model
from caption_assets.engine.requirements import require_int8
from caption_assets.engine.uploads import Uploader
from caption_assets.errors import UsageError, describe

Probe = Callable[[Hardware], list[Tensor]]


def _noise(hardware: Hardware, *shape: int) -> Tensor:
    return hardware.place(torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))))


def probe_linear(hardware: Hardware) -> list[Tensor]:
    outputs = 200 + -200 % torch.get_num_threads()  # so that they can be split among the threads
    weight, bias = _noise(hardware, outputs, 256) / 16, _noise(hardware, outputs)
    layers = [Linear(hardware, weight), Linear(hardware, weight, bias, gelu=True)]
    return [layer(_noise(hardware, *rows, 256)) for layer in layers for rows in ([1], [2, 67])]


def probe_between_products(hardware: Hardware) -> list[Tensor]:
    """At widths that are no powers of two, and on heads that are part of a wider tensor."""
    x, weight = _noise(hardware, 5, 1152) + 1, _noise(hardware, 1152)
    results = [
        pointwise.norm(hardware, x, None, weight, None, 1e-5),
        pointwise.norm(hardware, x, x.flip(0), weight, weight.flip(0), 1e-5),
        pointwise.gate(hardware, _noise(hardware, 3, 2 * 1100)),
    ]
    qkv, cache = _noise(hardware, 5, 9, 80), _noise(hardware, 3, 3, 7, 80)
    pointwise.Rotation(hardware, _noise(hardware, 5, 24).float())(qkv[:, :6])
    slots, places = hardware.integers([1, 1, 1, 2, 2]), hardware.integers([2, 3, 4, 0, 6])
    pointwise.store(hardware, cache, qkv[:, 3:6], slots, places)
    return [*results, x, qkv, cache]


def probe_cached(hardware: Hardware) -> list[Tensor]:
    """A decode step's attention, with and without grouped heads, and the cache after it."""
    results = []
    for heads, kv_heads, size in ((3, 3, 64), (10, 2, 128)):
        cache = KVCache(hardware, CacheShape(1, kv_heads, size), 5, 150)
        keys, values = cache.keys[0], cache.values[0]
        keys[:], values[:] = _noise(hardware, 2, *keys.shape)
        qkv = _noise(hardware, 4, heads + 2 * kv_heads, size).split([heads, kv_heads, kv_heads], 1)
        attention = decode_attention(cache, hardware.integers([149, 0, 64, 17]), 150)
        results += [attention(0, *qkv), keys, values]
    return results


def probe_tiles(hardware: Hardware) -> list[Tensor]:
    return [tile_attention(hardware, _noise(hardware, 2, 49, 3, 3, size)) for size in (64, 72)]


def probe_packed(hardware: Hardware) -> list[Tensor]:
    """The families' head sizes, grouped heads, and each way that the engine lays segments out."""
    results = []
    for queries, keys, causal, kv_heads, size in (
        ([64, 16, 4, 324], [64, 16, 4, 324], False, 4, 80),
        ([150, 1, 37], [150, 1, 37], True, 4, 64),
        ([140, 5, 33], [155, 735, 48], True, 2, 128),
    ):
        q = _noise(hardware, sum(queries), 4, size)
        k, v = _noise(hardware, sum(keys), 2, kv_heads, size).unbind(1)  # strided, as in a model
        results.append(packed_attention(hardware, queries, keys, causal=causal)(q, k, v))
    return results


def probe_copies(hardware: Hardware) -> list[Tensor]:
    uploader = Uploader(hardware)
    pixels = torch.arange(6 << 18).remainder(251).to(torch.uint8).view(2, 3, 512, 512)
    return [*uploader.upload(list(uploader.stage(pixels))), hardware.integers([3, 1, 2])]


def probe_decode(model: Model, hardware: Hardware) -> list[Tensor]:
    """The model's own steps. The first three share a graph, so it must pick up new inputs."""
    start = len(model.prefix)
    cache = KVCache(hardware, model.decoder.cache_shape, 4, start + 64)
    step = decode_step(model, cache)
    return [
        step([(10 + 7 * row + n, start + n, start + n + row) for row in range(rows)]).clone()
        for n, rows in enumerate((4, 3, 3, 1))
    ]


def product_seconds(hardware: Hardware, rows: int) -> float:
    """The best of a few timings of a layer of typical size."""
    layer = Linear(hardware, _noise(hardware, 1536, 768), _noise(hardware, 1536))
    x = _noise(hardware, rows, 768)
    times = []
    for _ in range(8):
        started = time.perf_counter()
        layer(x)
        times.append(time.perf_counter() - started)
    return min(times)


_MIN_GAIN = 1.1


@dataclass(frozen=True)
class Verdict:
    kernel: str  # a field of Hardware
    path: str
    used: bool
    reason: str


class Kernels:
    """`hardware` starts plain and gains the paths that pass. `verdicts` says why."""

    def __init__(self, hardware: Hardware, warn: Callable[[str], None] = lambda _: None) -> None:
        self.hardware = hardware
        self.verdicts: list[Verdict] = []
        self._warn = warn

    def choose(self, quantize: str = "none", attention: str = "auto") -> None:
        """All that must be settled before the weights are loaded. int8 is used or refused."""
        device = self.hardware.device.type
        if quantize == "int8":
            require_int8(device, self.hardware.describe()["dtype"])
        if device == "cpu":
            self._choose_for_cpu()
        elif device == "cuda":
            self._choose_for_cuda(attention)
        if quantize == "int8" and not self.offer_int8():
            raise UsageError(
                f"quantize = int8 does not work on this CPU: {self.verdicts[-1].reason}. "
                "Give --quantize none."
            )

    def offer_int8(self) -> bool:
        return self.offer("quantize", "int8", probe_linear, 0.05, timed_rows=512)

    def choose_decode(self, model: Model, path: str = "graphs") -> None:
        if self.hardware.device.type == "cuda" or path == "static":
            # Rounding grows with depth, and padding changes which kernels run.
            tolerance = 1e-3 if self.hardware.dtype == torch.float32 else 0.1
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
        tolerance = tolerance or (1e-4 if self.hardware.dtype == torch.float32 else 0.02)
        fast = dataclasses.replace(self.hardware, **{kernel: path})  # type: ignore[arg-type]
        expected = probe(self.hardware)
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
            seconds = [product_seconds(each, timed_rows) for each in (self.hardware, fast)]
            reason = f"it is {seconds[0] / seconds[1]:.1f} times as fast here"
            if seconds[0] < _MIN_GAIN * seconds[1]:
                if kernel != "quantize":
                    self._skip(kernel, path, reason)
                    return False
                self._warn(f"quantize = {path} gains nothing: {reason}.")
        self.hardware = fast
        self.verdicts.append(Verdict(kernel, path, True, reason))
        return True

    def _choose_for_cpu(self) -> None:
        bf16 = self.hardware.dtype == torch.bfloat16 and has_fast_bf16(self.hardware.device)
        if platform.machine() != "x86_64" or not torch.backends.mkldnn.is_available():
            self._skip("linear", "onednn", "it needs an x86 CPU")
        elif not torch.cpu._is_avx512_supported():
            self._skip("linear", "onednn", "it is slower on a CPU without AVX-512")
        elif not bf16 and self.hardware.dtype != torch.float32:
            self._skip("linear", "onednn", "this CPU lacks the dtype")
        else:
            self.offer("linear", "onednn", probe_linear)
        if self.hardware.linear == "plain" and self.hardware.dtype == torch.float32:
            self.offer("linear", "split", probe_linear, timed_rows=16)
        if bf16 and not torch.cpu._is_amx_tile_supported():
            self.offer("tile_attention", "blocked", probe_tiles)
        else:
            self._skip("tile_attention", "blocked", "it helps only in bfloat16 without AMX")

    def _choose_for_cuda(self, attention: str) -> None:
        capability = torch.cuda.get_device_capability(self.hardware.device)
        narrow = self.hardware.dtype != torch.float32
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

    def _offer_triton(self, kernel: str, probe: Probe, capability: tuple[int, int]) -> None:
        if capability < (8, 0) or importlib.util.find_spec("triton") is None:
            self._skip(kernel, "triton", "it needs Ampere or newer, and Triton")
        else:
            self.offer(kernel, "triton", probe)

    def choose_attention(self, possible: bool) -> None:
        """flash-attn when it is installed, else torch's kernel, else SDPA."""
        for path, module in (("flash-attn", "flash_attn"), ("varlen", "torch.nn.attention.varlen")):
            if not possible:
                self._skip("packed_attention", path, "it needs Ampere or newer, and a 16-bit dtype")
            elif importlib.util.find_spec(module) is None:
                self._skip("packed_attention", path, f"{module} is not installed")
            elif self.offer("packed_attention", path, probe_packed):
                return

    def _skip(self, kernel: str, path: str, reason: str) -> None:
        self.verdicts.append(Verdict(kernel, path, False, reason))

    def _drop(self, kernel: str, path: str, reason: str) -> None:
        self._skip(kernel, path, reason)
        self._warn(f"Not using {kernel} = {path}: {reason}.")
