"""Times one contender or the matmul rate, in a process whose peak memory is its own."""

import functools
import itertools
import math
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
from caption_assets.bench.heat import Asked, Measurement, Ready, Trial
from caption_assets.bench.marks import marked
from caption_assets.bench.turns import running_clock
from caption_assets.config.schema import CaptionerSettings
from caption_assets.engine.kernels.config import KernelConfig, choose_device
from caption_assets.engine.kernels.linear import Linear
from caption_assets.engine.kernels.selector import KernelSelector
from caption_assets.errors import Unavailable, UsageError
from caption_assets.models.catalog import ENDPOINT, model_type
from caption_assets.models.options import effective
from caption_assets.replies import clean_reply

_WARM_UP_IMAGES, _PHASE_IMAGES = 1024, 4096  # on a GPU
_WARM_UP_TOKENS = 8  # on a CPU
_ROWS_IN_A_STEP = 16  # on a CPU, about so many add as much time as reading the weights takes
_GENERATE_BATCHES = 16  # on a GPU. Loaders cannot work ahead of the first, so it must weigh little


def make_requests(trial: Trial, asked: Asked, mark: str | None = None) -> list[Request]:
    """An image's are side by side. With `mark`, a cache knows none of them from another pass."""
    kind = ENDPOINT if trial.settings.endpoint else model_type(Path(trial.model))

    @functools.cache
    def settings(template: str, tokens: int) -> CaptionerSettings:
        changes = {"prompt": template, "max_new_tokens": tokens}
        return effective(trial.settings.model_copy(update=changes), kind)

    requests: list[Request] = []
    for seed, (file, questions) in enumerate(asked):
        image = Path(file).read_bytes()
        image = marked(image, f"{mark} {seed}") if mark else image
        for template, prompt, tokens in questions:
            own = settings(template, tokens)
            requests.append(Request(len(requests), image, prompt, seed, settings=own))
    return requests


def measure(trial: Trial, rank: int, wait_for_start: Callable[[Ready], None]) -> Measurement:
    layout, warnings = trial.layout, list[str]()
    placement = Placement(layout.device, rank, layout.threads, layout.sharing, warnings.append)
    started = time.perf_counter()
    captioner: Any = load_captioner(trial.model, trial.settings, placement)
    load_seconds = time.perf_counter() - started
    kernels: KernelConfig | None = getattr(captioner, "kernels", None)

    def timed(requests: list[Request]) -> tuple[list[Result], float]:
        started = time.perf_counter()
        results = sorted(captioner.caption(requests), key=lambda result: result.id)
        if error := next((result.error for result in results if result.error), None):
            raise UsageError(f"An image failed: {error}")
        return results, time.perf_counter() - started

    accelerated = kernels is not None and kernels.device.type != "cpu"
    asked, few = trial.images, trial.images[:_WARM_UP_IMAGES]
    if not accelerated:
        [(file, questions)] = asked[:1]
        few = [(file, [q._replace(tokens=min(q.tokens, _WARM_UP_TOKENS)) for q in questions])]
    elif trial.settings.engine == "transformers":
        # Its batches are independent, so a few of them give its rate.
        batch = -(-(trial.settings.batch_size or 1) // len(asked[0][1]))  # in images
        few, asked = asked[:batch], asked[: _GENERATE_BATCHES * batch]
    _, warm_up_seconds = timed(make_requests(trial, few, "warm-up"))
    expected = warm_up_seconds * len(asked) / len(few)
    if kernels and not accelerated and len(asked) > 4:  # a first call may be far slower
        captioner.stats.reset()
        results, seconds = timed(make_requests(trial, few, "sizing"))
        steps = max(result.output_tokens or 0 for result in results) - 1
        decode = captioner.stats.seconds["decode"]
        batch = int(captioner.provenance["batch_size"])
        expected = (seconds - decode) * len(asked)
        expected += decode / max(1, steps) * _decode_cost(asked, batch, trial.reply_tokens)
    requests = make_requests(trial, asked)
    device = kernels.device.type if kernels else None
    wait_for_start(Ready(expected_seconds=expected, device=device))
    if kernels:
        captioner.stats.reset()
    results, seconds = timed(requests)
    count = len(asked)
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
        count = min(count, _PHASE_IMAGES)
        _, seconds = timed(make_requests(trial, asked[:count], "phases"))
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


def _decode_cost(asked: Asked, batch: int, reply_tokens: float) -> float:
    """Roughly, in a CPU's steps of one sequence. It only sizes the turns."""
    sequences = sum(len(questions) for _, questions in asked)
    return reply_tokens * (math.ceil(sequences / batch) + sequences / _ROWS_IN_A_STEP)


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
    # Panels are for few rows. Here they would understate the rate, and flatter each share of it.
    kernels = plain if selector.kernels.linear == "split" else selector.kernels
    linear = Linear(kernels, torch.randn(side, side))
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
