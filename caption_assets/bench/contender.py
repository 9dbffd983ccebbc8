"""Times one contender or the matmul rate, in a process whose peak memory is its own."""

import itertools
import os
import resource
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from caption_assets.backends.base import Placement, Request, Result
from caption_assets.backends.load import load_captioner
from caption_assets.bench.heat import Measurement, Ready, Trial
from caption_assets.bench.turns import running_clock
from caption_assets.engine.kernels.config import KernelConfig, choose_device
from caption_assets.engine.kernels.linear import Linear
from caption_assets.engine.kernels.selector import KernelSelector
from caption_assets.errors import Unavailable, UsageError
from caption_assets.replies import clean_reply


def measure(trial: Trial, rank: int, wait_for_start: Callable[[Ready], None]) -> Measurement:
    requests = [
        Request(index, Path(file).read_bytes(), prompt, index)
        for index, (file, prompt) in enumerate(trial.images)
    ]
    layout, warnings = trial.layout, list[str]()
    placement = Placement(layout.device, rank, layout.threads, layout.sharing, warnings.append)
    started = time.perf_counter()
    captioner: Any = load_captioner(trial.model, trial.settings, placement)
    load_seconds = time.perf_counter() - started

    def timed(chosen: list[Request]) -> tuple[list[Result], float]:
        started = time.perf_counter()
        results = sorted(captioner.caption(chosen), key=lambda result: result.id)
        if error := next((result.error for result in results if result.error), None):
            raise UsageError(f"An image failed: {error}")
        return results, time.perf_counter() - started

    kernels: KernelConfig | None = getattr(captioner, "kernels", None)
    accelerated = kernels is not None and kernels.device.type != "cpu"
    few = requests[: 1024 if accelerated else 1]
    if accelerated and trial.settings.engine == "transformers":
        # Its batches are independent, so a few of them give its rate.
        batch = trial.settings.batch_size or 1
        few, requests = requests[:batch], requests[: 3 * batch]
    _, warm_up_seconds = timed(few)
    seconds = warm_up_seconds
    if kernels and not accelerated and len(requests) > 4:
        _, seconds = timed(few)  # it sizes the turns, and a first call may be far slower
    device = kernels.device.type if kernels else None
    wait_for_start(Ready(expected_seconds=seconds * len(requests) / len(few), device=device))
    if kernels:
        captioner.stats.reset()
    results, seconds = timed(requests)
    count = len(results)
    measurement = Measurement(
        name=trial.name,
        images=count,
        images_per_second=count / seconds,
        load_seconds=load_seconds,
        warm_up_seconds=warm_up_seconds,
        prompt_tokens=sum(result.prompt_tokens or 0 for result in results) / count,
        output_tokens=sum(result.output_tokens or 0 for result in results) / count,
        provenance=captioner.provenance,
        warnings=warnings,
        captions=[
            clean_reply(result.caption or "", one_sentence=trial.settings.first_sentence)
            for result in results
        ],
    )
    if kernels is None:
        return measurement
    if accelerated:  # an exact split by phase makes the host wait, so it gets a pass of its own
        captioner.stats.reset(kernels.synchronize)
        _, seconds = timed(requests)
    stats = captioner.stats
    phases = stats.seconds | {"other": seconds - sum(stats.seconds.values())}
    measurement.phase_seconds = {phase: spent / count for phase, spent in phases.items()}
    measurement.padding_share = stats.padding_tokens / max(1, stats.prefill_tokens)
    measurement.idle_share = stats.idle_rows / max(1, stats.decode_rows)
    measurement.peak_memory_bytes = peak_memory()
    if kernels.device.type == "cuda":
        measurement.peak_device_bytes = torch.cuda.max_memory_allocated()
    measurement.flops_per_image = stats.flops / count or None
    if accelerated:
        captioner = None  # makes room for the products
        products = timed_products(KernelConfig(kernels.device, kernels.dtype))
        measurement.matmul_flops = max(f / s for f, s in itertools.islice(products, 20))
    return measurement


def peak_memory() -> int:
    if sys.platform == "linux":  # there, getrusage starts from the parent's peak
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def probe_matmul(trial: Trial, wait_for_start: Callable[[Ready], None]) -> float:
    """The CPU's mean FLOP/s over this process's turns."""
    products = timed_products(choose_device("cpu", trial.settings.dtype))
    next(products)
    wait_for_start(Ready(expected_seconds=trial.probe_seconds, device="cpu"))
    all_flops = all_seconds = 0.0
    while all_seconds < trial.probe_seconds:
        flops, seconds = next(products)
        all_flops, all_seconds = all_flops + flops, all_seconds + seconds
    return all_flops / all_seconds


def timed_products(plain: KernelConfig) -> Iterator[tuple[int, float]]:
    """The FLOP and the seconds of one large square product after another, unquantised."""
    (selector := KernelSelector(plain)).choose()
    side = 2048 if plain.device.type == "cpu" else 8192
    linear = Linear(selector.kernels, torch.randn(side, side))
    x = plain.place(torch.randn(side, side))
    while True:
        start = time.perf_counter()
        linear(x)
        plain.synchronize()
        yield 2 * side**3, time.perf_counter() - start


def main() -> int:
    folder, rank = Path(sys.argv[1]), int(sys.argv[2])
    trial = Trial.model_validate_json((folder / "trial.json").read_bytes())
    result_file = folder / f"result-{rank}"
    parent = os.dup(1)
    os.dup2(2, 1)  # what libraries print must not pass for our signal
    # Replaced for the whole process, as the captioners time their own phases.
    time.perf_counter = running_clock(folder / "paused")

    def wait_for_start(ready: Ready) -> None:
        os.write(parent, f"{ready.model_dump_json()}\n".encode())
        if not sys.stdin.readline():
            sys.exit("The benchmark has ended.")

    try:
        if trial.probe_seconds:
            result = str(probe_matmul(trial, wait_for_start))
        else:
            result = measure(trial, rank, wait_for_start).model_dump_json()
    except (UsageError, Unavailable) as refusal:
        result_file.write_text(str(refusal), encoding="utf-8")
        return 2
    result_file.write_text(result, encoding="utf-8")
    return 0


if __name__ == "__main__":
    sys.exit(main())
