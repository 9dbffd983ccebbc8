"""Times one contender, in a process of its own so that its peak memory is its own."""

import resource
import sys
import time
from pathlib import Path
from typing import Any

import torch

from caption_assets.bench.trial import Measurement, Trial
from caption_assets.captioners.base import Placement, Request
from caption_assets.captioners.load import load_captioner
from caption_assets.engine.hardware import Hardware
from caption_assets.engine.linear import Linear
from caption_assets.engine.stats import Stats
from caption_assets.errors import UsageError


def measure(trial: Trial) -> Measurement:
    requests = [
        Request(index, Path(file).read_bytes(), prompt, index)
        for index, (file, prompt) in enumerate(trial.images)
    ]
    started = time.perf_counter()
    captioner: Any = load_captioner(
        trial.model, trial.settings, Placement(trial.device, 0, trial.threads)
    )
    loaded = time.perf_counter()
    hardware: Hardware = captioner.hardware
    list(captioner.caption(requests[: 1 if hardware.device.type == "cpu" else 16]))
    warmed = time.perf_counter()

    stats: Stats = captioner.stats
    stats.reset(hardware.synchronize)
    results = sorted(captioner.caption(requests), key=lambda result: result.id)
    seconds = time.perf_counter() - warmed
    if error := next((result.error for result in results if result.error), None):
        raise UsageError(f"An image failed: {error}")

    count = len(results)
    usage = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    cuda = hardware.device.type == "cuda"
    phases = stats.seconds | {"other": seconds - sum(stats.seconds.values())}
    return Measurement(
        name=trial.name,
        images=count,
        images_per_second=count / seconds,
        load_seconds=loaded - started,
        warm_up_seconds=warmed - loaded,
        phase_seconds={phase: spent / count for phase, spent in phases.items()},
        prompt_tokens=sum(result.prompt_tokens for result in results) / count,
        output_tokens=sum(result.output_tokens for result in results) / count,
        padding_share=stats.padding_tokens / max(1, stats.prefill_tokens),
        idle_share=stats.idle_rows / max(1, stats.decode_rows),
        peak_memory_bytes=usage * (1 if sys.platform == "darwin" else 1024),
        peak_device_bytes=torch.cuda.max_memory_allocated() if cuda else None,
        flops_per_image=stats.flops / count or None,
        matmul_flops=matmul_rate(hardware),
        provenance=captioner.provenance,
        captions=[result.caption for result in results],
    )


def matmul_rate(hardware: Hardware) -> float:
    """FLOP/s of the fastest of several large square products."""
    side = 2048 if hardware.device.type == "cpu" else 8192
    linear = Linear(hardware, torch.randn(side, side))
    x = hardware.place(torch.randn(side, side))
    times = []
    for _ in range(20):
        start = time.perf_counter()
        linear(x)
        hardware.synchronize()
        times.append(time.perf_counter() - start)
    return 2 * side**3 / min(times)


if __name__ == "__main__":
    trial_file, result_file = map(Path, sys.argv[1:])
    try:
        measurement = measure(Trial.model_validate_json(trial_file.read_bytes()))
    except UsageError as refusal:
        result_file.write_text(str(refusal), encoding="utf-8")
        sys.exit(2)
    result_file.write_text(measurement.model_dump_json(), encoding="utf-8")
