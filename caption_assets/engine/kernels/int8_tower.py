"""Builds a vision tower's encoder in int8 on OpenVINO, and checks it against float32."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from caption_assets.engine.kernels import int8, static_int8
from caption_assets.engine.kernels.config import KernelConfig, Verdict
from caption_assets.engine.kernels.openvino_encoder import OpenVinoEncoder, why_unavailable
from caption_assets.engine.kernels.static_int8 import Block, Layer, Ranges
from caption_assets.errors import describe

# To float32, as a mean over tokens. Captions are known to be as good at SmolVLM2-256M's 0.985.
_LEAST_COSINE = 0.97


@dataclass(frozen=True)
class Calibration:
    ranges: list[Ranges]  # for each block
    expected: Tensor  # the float32 output for the last sample


@dataclass(frozen=True)
class FloatEncoder:
    blocks: Callable[[], Iterable[Block]]  # read one at a time, so that they are never all held
    last_norm: Layer | None
    heads: int
    eps: float


def calibrate(encoder: FloatEncoder, samples: Tensor) -> Calibration:
    """The last of the [samples, tokens, width] is kept for the check, and sets no scale."""
    x, ranges = samples.float(), []
    for block in encoder.blocks():
        x, measured = static_int8.measure(block, x, encoder.heads, encoder.eps)
        ranges.append(measured)
    if encoder.last_norm:
        x = F.layer_norm(x, x.shape[-1:], *encoder.last_norm, encoder.eps)
    return Calibration(ranges, x[-1].clone())


@torch.inference_mode()
def offer_openvino(
    kernels: KernelConfig,
    encoder: FloatEncoder,
    samples: Tensor,
    calibrate: Callable[[FloatEncoder, Tensor], Calibration] = calibrate,
) -> OpenVinoEncoder | None:
    """None if it cannot be used. Either way, `kernels.report` is told why."""
    if reason := why_unavailable():
        kernels.report(Verdict("int8_tower", "openvino", False, reason))
        return None
    try:
        calibration = calibrate(encoder, samples)
        fast = OpenVinoEncoder(
            (
                static_int8.quantize(block, ranges, encoder.heads, int8.weight_limit())
                for block, ranges in zip(encoder.blocks(), calibration.ranges, strict=True)
            ),
            encoder.last_norm,
            shape=(samples.shape[1], samples.shape[2]),
            heads=encoder.heads,
            eps=encoder.eps,
            # Without VNNI, OpenVINO keeps scores in the cache only if they are made from floats.
            int8_scores=int8.has_vnni(),
        )
        cosine = F.cosine_similarity(fast(samples[-1:])[0].float(), calibration.expected).mean()
        used, reason = bool(cosine >= _LEAST_COSINE), f"its cosine to float32 is {cosine:.3f}"
        reason += "" if used else f", and must reach {_LEAST_COSINE}"
    except Exception as failure:  # it can fail in any way, from import to launch
        used, reason = False, f"it failed ({describe(failure)[:300]})"
    kernels.report(Verdict("int8_tower", "openvino", used, reason))
    return fast if used else None


def probe_openvino(kernels: KernelConfig) -> None:
    """Offers it one small random block, for want of a model."""
    generator, width = torch.Generator().manual_seed(0), 64

    def layer() -> Layer:
        return Layer(torch.randn(width, width, generator=generator) / 8, torch.zeros(width))

    norm = Layer(torch.ones(width), torch.zeros(width))
    block = Block(norm, layer(), layer(), layer(), layer(), norm, layer(), layer())
    samples = torch.randn(4, 49, width, generator=generator) / 100  # too small to hide the block
    offer_openvino(kernels, FloatEncoder(lambda: [block], norm, 2, 1e-6), samples)
