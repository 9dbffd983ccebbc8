"""Runs each task in an actor that takes a node of a running Ray cluster."""

import contextlib
import logging
import signal
import threading
import time
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError

from caption_assets.config.schema import Compute
from caption_assets.errors import Unavailable, describe
from caption_assets.execution.launcher import Inbox, Task, run_task
from caption_assets.execution.worker.events import Event

_GRACE_SECONDS = 30
_PATIENCE_SECONDS = 20


class RayLauncher:
    def __init__(self, compute: Compute, scratch: Path) -> None:
        self._connected = not ray.is_initialized()
        if self._connected:
            _connect(compute.ray_address)
        sizes = [n["Resources"] for n in ray.nodes() if n["Alive"] and n["Resources"].get("CPU")]
        if compute.device != "cpu":
            sizes = [size for size in sizes if size.get("GPU")] or sizes
        # By default a task asks for as much as the smallest node has, and so gets one to itself.
        cpus, gpus = (min((s.get(kind, 0) for s in sizes), default=0) for kind in ("CPU", "GPU"))
        self._cpus = compute.cpus_per_node or cpus or 1
        self._gpus = gpus if compute.gpus_per_node is None else compute.gpus_per_node
        if compute.device == "cpu":
            self._gpus = 0
        self.nodes = compute.nodes or len(sizes) or 1

    def start(self, task: Task, *, gpus: bool) -> "_Launch":
        return _Launch(task, self._cpus, self._gpus if gpus else 0)

    def close(self) -> None:
        if self._connected:
            ray.shutdown()


def _connect(address: str) -> None:
    handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise Unavailable(
            f"Cannot reach a Ray cluster at {address}: {describe(error)[:300]} "
            "Start one with `ray start --head`, or set ray_address under [compute]. This machine "
            "must be one of its nodes: `ray start --address HOST:6379 --num-cpus 0` joins it."
        ) from None
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)  # Ray's would exit without stopping the run


class _Node:
    """The actor. It dies with its driver, and its ranks with it."""

    def __init__(self, task: Task) -> None:
        self._inbox = Inbox()
        self._polls = run_task(task, self._inbox)

    def placed(self) -> list[Event]:
        """Answers at once, while the first poll may download a model."""
        return []

    def poll(self, lines: list[str]) -> list[Event]:
        self._inbox += lines
        time.sleep(0.25)
        return next(self._polls, [])

    def stop(self) -> None:
        self._polls.close()


class _Launch:
    def __init__(self, task: Task, cpus: float, gpus: float) -> None:
        node: Any = ray.remote(_Node)
        self._actor = node.options(num_cpus=cpus, num_gpus=gpus, max_restarts=0).remote(task)
        self._wanted = f"a Ray node with {cpus:g} free CPUs and {gpus:g} GPUs"
        self._reply = self._actor.placed.remote()
        self._unsent: list[str] = []
        self._stopping: Any = None
        self._placed = False
        self._patience = time.monotonic() + _PATIENCE_SECONDS

    def send(self, line: str) -> None:
        self._unsent.append(line)

    def poll(self) -> list[Event]:
        try:
            if not ray.wait([self._reply], timeout=0)[0]:
                if self._placed or time.monotonic() < self._patience:
                    return []
                self._patience = float("inf")
                return [Event("note", message=f"waiting for {self._wanted}")]
            events = ray.get(self._reply)
        except (RayError, ConnectionError) as error:  # the second from a ray:// client
            lost = Event("ended", message=f"a Ray node was lost ({type(error).__name__})")
            return [Event("output", message=f"{error}\n"), lost]
        self._placed = True
        self._reply, self._unsent = self._actor.poll.remote(self._unsent), []
        return events

    def cancel(self) -> None:
        if self._placed:
            self._stopping = self._actor.stop.remote()

    def close(self) -> None:
        if self._stopping:
            with contextlib.suppress(RayError):
                ray.get(self._stopping, timeout=_GRACE_SECONDS)
        ray.kill(self._actor)
