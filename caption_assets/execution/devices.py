"""Finds this machine's GPUs without torch, and lays ranks out on them."""

import contextlib
import os
import re
import subprocess
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from caption_assets.config.schema import Compute
from caption_assets.system.locks import Lock, waiting_for
from caption_assets.system.processes import compute_cores

_LOCKS = Path("/tmp")  # not TMPDIR, on which users and jobs need not agree


@dataclass(frozen=True)
class Gpu:
    uuid: str
    name: str
    memory_mib: int
    has_bf16: bool = True


@dataclass(frozen=True)
class Layout:
    device: str
    ranks: int
    threads: int  # for each rank
    gpus: tuple[Gpu, ...] = ()

    @property
    def sharing(self) -> int:
        """How many ranks use one device's memory, at most."""
        return -(-self.ranks // max(1, len(self.gpus)))

    def busy_cores(self, loaders: int | None) -> int:
        """How many its ranks keep busy. On a GPU those are their loaders' and one more each."""
        if not self.gpus:
            return self.ranks * self.threads
        wanted = self.ranks * (1 + (loaders or min(8, self.threads)))
        return min(wanted, 3 * self.ranks * self.threads // 4)  # or resizing could not keep up

    def environment(self) -> dict[str, str]:
        variables = {"OMP_NUM_THREADS": str(self.threads), "MKL_NUM_THREADS": str(self.threads)}
        if self.gpus:
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(gpu.uuid for gpu in self.gpus)
        return variables


def visible_gpus() -> list[Gpu]:
    """NVIDIA GPUs, as limited by CUDA_VISIBLE_DEVICES. Its numbers are nvidia-smi's."""
    gpus = [
        Gpu(uuid, name, int(memory) if memory.isdigit() else 0, not re.match(r"[0-7]\.", level))
        for uuid, memory, level, name in _query("uuid", "memory.total", "compute_cap", "name")
    ]
    # An old driver refuses the whole query, as it does not know compute_cap.
    gpus = gpus or [Gpu(uuid, name, 0) for uuid, name in _query("uuid", "name")]
    if (wanted := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return gpus
    visible = []
    for word in (word.strip() for word in wanted.split(",")):
        matches = [
            gpu
            for index, gpu in enumerate(gpus)
            if word == str(index) or (word.startswith("GPU-") and gpu.uuid.startswith(word))
        ]
        if word.startswith("MIG-"):
            matches = [Gpu(word, "MIG slice", 0)]
        if not matches:
            break  # as CUDA does at the first entry that it cannot use
        visible.append(matches[0])
    return visible


def _query(*fields: str) -> list[list[str]]:
    """A row for each GPU. Only the last field may hold a comma."""
    command = ["nvidia-smi", f"--query-gpu={','.join(fields)}", "--format=csv,noheader,nounits"]
    try:
        output = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)
    except (OSError, subprocess.SubprocessError):
        return []
    lines = [line for line in output.stdout.splitlines() if line.startswith("GPU-")]
    return [line.split(", ", len(fields) - 1) for line in lines]


def lay_out(compute: Compute, images: int) -> Layout:
    """One rank per GPU, or one on the CPU, unless `workers` says otherwise."""
    asked = compute.launcher == "local" or compute.slurm_asks_for_gpus
    unreserved = compute.gpus_per_node == 0 and not asked
    device = "cpu" if unreserved and compute.device == "auto" else compute.device
    gpus = visible_gpus() if device in ("auto", "cuda") else []
    ranks = max(1, min(compute.workers or len(gpus) or 1, images))
    cores = min(compute_cores(), compute.cpus_per_node or compute_cores())
    # With "auto", a rank that cannot use its GPU would go on with the CPU.
    return Layout("cuda" if gpus else device, ranks, max(1, cores // ranks), tuple(gpus[:ranks]))


def take_gpus(layout: Layout, held: contextlib.ExitStack) -> Iterator[list[str]]:
    """Adds each GPU's lock to `held`. While it waits, it yields any notes for the user.

    A Dagster pool would not do: it counts slots, not devices, and only within one project.
    """
    for gpu in sorted(layout.gpus, key=lambda gpu: gpu.uuid):  # one order, so no deadlock
        path = _LOCKS / f"caption-assets-{gpu.uuid.replace('/', '-')}.lock"
        try:
            lock = held.enter_context(Lock(path))
        except PermissionError:  # only its owner could delete it, so stopping would help nobody
            yield [
                f"Cannot open {path}, so this run does not wait for others on {gpu.name}. "
                "The file's owner can delete it."
            ]
            continue
        notes = [waiting_for(f"another run on {gpu.name} ({gpu.uuid})")]
        while not lock.take():
            yield notes
            notes = []


@contextlib.contextmanager
def reserve(layout: Layout, note: Callable[[str], None]) -> Iterator[None]:
    """Waits until no other project uses these GPUs."""
    with contextlib.ExitStack() as held:
        for notes in take_gpus(layout, held):
            for text in notes:
                note(text)
            time.sleep(0.05)
        yield
