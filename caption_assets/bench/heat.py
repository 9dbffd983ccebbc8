"""Loads contenders, each in its own processes, and times in one heat those that fit together."""

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import psutil
from pydantic import BaseModel

from caption_assets.bench.turns import Processes, end_group, take_turns
from caption_assets.bench.workloads import TYPICAL_TOKENS
from caption_assets.config.schema import CaptionerSettings
from caption_assets.errors import UsageError
from caption_assets.execution.devices import Layout, reserve
from caption_assets.steps.progress import Progress

_PROBE_SHARE, _PROBE_LEAST_SECONDS = 0.05, 1.0  # of a heat's time


class Question(NamedTuple):
    template: str  # the captioner's `prompt`
    prompt: str  # as it reads for this image
    tokens: int  # its `max_new_tokens`


Asked = list[tuple[str, list[Question]]]  # each resized file, and what is asked of it


class Trial(BaseModel):
    name: str
    model: str
    settings: CaptionerSettings
    images: Asked
    layout: Layout
    reply_tokens: float = TYPICAL_TOKENS  # a guess at their mean, which sizes the turns
    probe_seconds: float = 0.0  # if set, it measures the matmul rate for so long, and no images


class Ready(BaseModel):
    """What a process says once it is loaded and warm."""

    expected_seconds: float
    device: str | None  # None for a server


class Measurement(BaseModel):
    """What is None cannot be seen of a server."""

    name: str
    images: int
    images_per_second: float
    load_seconds: float
    warm_up_seconds: float
    prompt_tokens: float  # per image, over all its prompts
    output_tokens: float
    phase_seconds: dict[str, float] | None = None  # per image
    padding_share: float | None = None  # of the prefill's tokens
    idle_share: float | None = None  # of the decode steps' rows
    peak_memory_bytes: int | None = None
    peak_device_bytes: int | None = None
    flops_per_image: float | None = None
    matmul_flops: float | None = None  # per second: a CPU's mean over the heat, or a GPU's best
    provenance: dict[str, str]
    warnings: list[str]
    captions: list[str]  # an image's stand side by side


def run_trials(trials: Mapping[str, Trial], progress: Progress) -> dict[str, Measurement]:
    """Both are keyed by the contender's label.

    On a GPU, a heat is of one contender: a stopped process would keep its memory there, and its
    queued kernels would run off the clock.
    """
    results: dict[str, Measurement] = {}
    waiting = list(trials)
    while waiting:
        with contextlib.ExitStack() as stack:
            heat: dict[str, _Contender] = {}
            while waiting:
                trial = trials[label := waiting.pop(0)]
                stack.enter_context(reserve(trial.layout, progress.note))
                progress.begin(f"Loading {label}: {trial.name}")
                heat[label] = _Contender(trial, stack)
                if trial.layout.gpus or heat[label].device not in ("cpu", None):
                    break
                if waiting and not _room_for_another([each.memory for each in heat.values()]):
                    progress.note(
                        f"There is no memory for {waiting[0]} beside {', '.join(heat)}. It is "
                        "timed after them, so the host's drift can show in their ratios."
                    )
                    break
            results |= _time(heat, stack, progress)
    return results


def _room_for_another(sizes: list[int]) -> bool:
    """Each may grow to twice its size when warm, as batches follow the warm-up's one image."""
    return psutil.virtual_memory().available >= sum(sizes) + 2 * max(sizes)


def _memory(pid: int) -> int:
    """Of a process and its loaders, in bytes. Forked loaders share most of theirs with it."""
    total = (process := psutil.Process(pid)).memory_info().rss
    for loader in process.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            total += loader.memory_full_info().uss
    return total


def _time(
    heat: Mapping[str, "_Contender"], stack: contextlib.ExitStack, progress: Progress
) -> dict[str, Measurement]:
    """On a CPU, a probe of the matmul rate takes turns with the contenders."""
    progress.begin(f"Timing {', '.join(heat)}")
    on_cpu = [contender for contender in heat.values() if contender.device == "cpu"]
    probes = []
    if on_cpu:
        seconds = _PROBE_SHARE * sum(contender.expected_seconds for contender in on_cpu)
        probe = {"name": "matmul probe", "probe_seconds": max(_PROBE_LEAST_SECONDS, seconds)}
        probes.append(_Contender(on_cpu[0].trial.model_copy(update=probe), stack))
    take_turns([*heat.values(), *probes], lambda share: progress.detail(f"about {share:.0%}"))
    results = {label: contender.measurement() for label, contender in heat.items()}
    for label, result in results.items():
        if heat[label] in on_cpu:
            result.matmul_flops = float(probes[0].results()[0])
        for warning in result.warnings:
            progress.note(f"{label}: {warning}")
    return results


class _Contender(Processes):
    """A trial's ranks: loaded, warm and stopped. They end with `stack`."""

    def __init__(self, trial: Trial, stack: contextlib.ExitStack) -> None:
        self.trial = trial
        folder = tempfile.TemporaryDirectory(prefix="caption-assets-bench-")
        self._folder = Path(stack.enter_context(folder))
        (self._folder / "trial.json").write_text(trial.model_dump_json(), encoding="utf-8")
        self._ranks = [self._start(rank, stack) for rank in range(trial.layout.ranks)]
        ready = [self._wait_until_warm(rank) for rank in range(trial.layout.ranks)]
        self.device = ready[0].device
        self.memory = sum(_memory(rank.pid) for rank in self._ranks)
        expected = max(each.expected_seconds for each in ready)
        super().__init__(self._ranks, expected, self.device == "cpu", self._folder / "paused")
        for process in self._ranks:
            assert process.stdin
            process.stdin.write(b"go\n")  # read in its first turn

    def run_for(self, seconds: float | None) -> bool:
        ended = super().run_for(seconds)
        for rank, process in enumerate(self._ranks):
            if process.returncode:
                raise self._failure(rank)
        return ended

    def results(self) -> list[bytes]:
        return [(self._folder / f"result-{rank}").read_bytes() for rank in range(len(self._ranks))]

    def measurement(self) -> Measurement:
        """Each rank does all the images, starting together. The rate counts until the last ends."""
        results = [Measurement.model_validate_json(result) for result in self.results()]
        slowest = min(results, key=lambda result: result.images_per_second)
        slowest.images *= len(results)
        slowest.images_per_second *= len(results)
        return slowest

    def _start(self, rank: int, stack: contextlib.ExitStack) -> subprocess.Popen[bytes]:
        with (self._folder / "log").open("ab") as log:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.contender", self._folder, str(rank)],
                env={**os.environ, **self.trial.layout.environment()},
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                process_group=0,
            )
        stack.enter_context(process)
        stack.callback(end_group, process)  # its loaders too
        return process

    def _wait_until_warm(self, rank: int) -> Ready:
        output = self._ranks[rank].stdout
        assert output
        if not (line := output.readline()):
            raise self._failure(rank)
        return Ready.model_validate_json(line)

    def _failure(self, rank: int) -> Exception:
        code, result = self._ranks[rank].wait(), self._folder / f"result-{rank}"
        if code == 2 and result.exists():
            return UsageError(f"{self.trial.name}: {result.read_text(encoding='utf-8')}")
        last = (self._folder / "log").read_text(errors="replace").strip().rpartition("\n")[2]
        return ChildProcessError(
            f"'{self.trial.name}' ended with code {code}: {last}. "
            "If memory ran out, lower --slow-images or --images."
        )
