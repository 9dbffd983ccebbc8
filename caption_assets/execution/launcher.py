"""Runs a step's tasks side by side, one on each node, and carries their work and events."""

import contextlib
import functools
import os
import pkgutil
import time
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Generic, Protocol, Self, TypeVar

from caption_assets.config.schema import Compute
from caption_assets.errors import UsageError, describe
from caption_assets.execution.worker.events import Event, error_event
from caption_assets.system.packages import install_command

Inbox = deque[str]  # a task's work, as a line of JSON for each shard and then `NO_MORE_WORK`
NO_MORE_WORK = ""
DROP = "drop "  # and a captioner's name: a line that may come at any time, as that one has stopped
Polls = Generator[list[Event], None, None]
# Can be pickled. Each poll returns soon with what has happened, and closing it stops the work.
Task = Callable[[Inbox], Polls]


class Launch(Protocol):
    """One task on one node."""

    def send(self, line: str) -> None:
        """Adds to the task's inbox."""

    def poll(self) -> list[Event]:
        """What has happened since the last call. The last event of all is `ended`."""

    def cancel(self) -> None:
        """Asks it to commit what it has and stop."""

    def close(self) -> None:
        """Waits a little for it to end, and leaves nothing running."""


class Launcher(Protocol):
    """Built as `Launcher(compute, scratch folder)`."""

    nodes: int

    def start(self, task: Task, *, gpus: bool) -> Launch: ...

    def close(self) -> None: ...


def run_task(task: Task, inbox: Inbox) -> Polls:
    """Turns the task's errors into events, and adds `ended`."""
    try:
        with contextlib.closing(task(inbox)) as polls:
            yield from polls
    except Exception as error:
        yield [Event("output", message=traceback.format_exc()), error_event(error)]
    yield [Event("ended")]


class LocalLauncher:
    nodes = 1

    def __init__(self, compute: Compute, scratch: Path) -> None:
        pass

    def start(self, task: Task, *, gpus: bool) -> "_Launch":
        return _Launch(task)

    def close(self) -> None:
        pass


class _Launch:
    def __init__(self, task: Task) -> None:
        self._inbox = Inbox()
        self._polls = run_task(task, self._inbox)

    def send(self, line: str) -> None:
        self._inbox.append(line)

    def poll(self) -> list[Event]:
        return next(self._polls)

    def cancel(self) -> None:
        self._polls.close()

    def close(self) -> None:
        pass


LAUNCHERS = {
    "local": "caption_assets.execution.launcher:LocalLauncher",
    "slurm": "caption_assets.execution.slurm:SlurmLauncher",
    "ray": "caption_assets.execution.ray_cluster:RayLauncher",
}

T = TypeVar("T")


class Launchers:
    """Those of one run. Its steps share them, as a process can join a cluster only once."""

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._connected: dict[str, Launcher] = {}

    def get(self, compute: Compute) -> Launcher:
        if (name := compute.launcher) not in self._connected:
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
            self._connected[name] = factory(compute, self._scratch)
        return self._connected[name]

    def close(self) -> None:
        while self._connected:
            self._connected.popitem()[1].close()


class Fleet(Generic[T]):
    """A dispatcher's launches, each with a `T` of its own. Leaving the block stops them all."""

    def __init__(self, launchers: Launchers, compute: Compute) -> None:
        self._connect = functools.partial(launchers.get, compute)  # not until it is needed
        self._running: dict[Launch, T] = {}
        self._rested = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.ExitStack() as stack:  # in reverse, and each whatever the others raise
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
        room = not self._running or len(self._running) < self.nodes
        return room and time.monotonic() >= self._rested

    def rest(self, seconds: float) -> None:
        self._rested = max(self._rested, time.monotonic() + seconds)

    @property
    def nodes(self) -> int:
        return self._connect().nodes

    @property
    def running(self) -> list[T]:
        return list(self._running.values())

    def start(self, task: Task, mine: T, *, gpus: bool) -> None:
        self._running[self._connect().start(task, gpus=gpus)] = mine

    def send(self, mine: T, line: str) -> None:
        next(launch for launch, each in self._running.items() if each is mine).send(line)

    def poll(self) -> Iterator[tuple[T, Event]]:
        """What has happened since the last call."""
        for launch, mine in list(self._running.items()):
            for event in launch.poll():
                if event.kind == "ended":
                    launch.close()
                    del self._running[launch]
                yield mine, event
