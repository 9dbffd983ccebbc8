"""The launches of one stage that run side by side, one on each node."""

import contextlib
import os
import pkgutil
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Generic, Self, TypeVar

from caption_assets.config.schema import Compute
from caption_assets.errors import UsageError, describe
from caption_assets.launch.base import Launch, Launcher, Task
from caption_assets.system.packages import install_command
from caption_assets.worker.events import FATAL, Event

LAUNCHERS = {
    "local": "caption_assets.launch.local:LocalLauncher",
    "slurm": "caption_assets.launch.slurm:SlurmLauncher",
    "ray": "caption_assets.launch.ray_cluster:RayLauncher",
}
_POLL_SECONDS = 0.05

T = TypeVar("T")


class Fleet(Generic[T]):
    """Each launch has a `T` of the caller's. Leaving the block stops all that still run."""

    def __init__(self, compute: Compute, scratch: Path) -> None:
        self._compute = compute
        self._scratch = scratch
        self._launcher: Launcher | None = None  # a cluster is not reached until it is needed
        self._running: dict[Launch, T] = {}
        self._rested = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.ExitStack() as stack:  # in reverse, and each whatever the others raise
            if self._launcher:
                stack.callback(self._launcher.close)
            for launch in self._running:
                stack.callback(launch.close)
            for launch in self._running:
                stack.callback(launch.cancel)

    @property
    def busy(self) -> bool:
        return bool(self._running)

    @property
    def ready(self) -> bool:
        """Whether another launch may start now."""
        room = self._launcher is None or len(self._running) < self._launcher.nodes
        return room and time.monotonic() >= self._rested

    def rest(self, seconds: float) -> None:
        self._rested = max(self._rested, time.monotonic() + seconds)

    @property
    def nodes(self) -> int:
        return self._connect().nodes

    def free(self) -> int:
        return self.nodes - len(self._running)

    def start(self, task: Task, mine: T, *, gpus: bool) -> None:
        self._running[self._connect().start(task, gpus=gpus)] = mine

    def poll(self) -> Iterator[tuple[T, Event]]:
        """Waits a moment if nothing has happened. Raises what another launch would not cure."""
        quiet = True
        for launch, mine in list(self._running.items()):
            for event in launch.poll():
                quiet = False
                if event.kind in FATAL:
                    raise FATAL[event.kind](event.message)
                if event.kind == "ended":
                    launch.close()
                    del self._running[launch]
                yield mine, event
        if quiet:
            time.sleep(_POLL_SECONDS)

    def _connect(self) -> Launcher:
        if self._launcher is None:
            name = self._compute.launcher
            # Read when Ray is imported. Under `uv run`, it would upload the current folder.
            os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
            try:
                factory = pkgutil.resolve_name(LAUNCHERS[name])
            except ImportError as error:
                package = {"slurm": "submitit", "ray": "ray"}[name]
                raise UsageError(
                    f"The {name} launcher is not installed ({describe(error)}). "
                    f"Install it with: {install_command(package)}"
                ) from None
            self._launcher = factory(self._compute, self._scratch)
        return self._launcher


def shares(items: Sequence[T], count: int, size: Callable[[T], int]) -> list[list[T]]:
    """At most `count` lists of about equal size, each in the order of `items`."""
    lists: list[list[int]] = [[] for _ in range(min(count, len(items)))]
    totals = [0] * len(lists)
    for index in sorted(range(len(items)), key=lambda index: -size(items[index])):
        lightest = totals.index(min(totals))
        lists[lightest].append(index)
        totals[lightest] += size(items[index])
    return [[items[index] for index in sorted(each)] for each in lists if each]
