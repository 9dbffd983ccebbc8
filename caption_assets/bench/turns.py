"""Lets processes take short turns on the cores, so that a host's drift slows them all alike.

One that waits is stopped by SIGSTOP: its threads cannot spin, and its batches stay as they are.
"""

import contextlib
import os
import signal
import struct
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

ROUND_SECONDS = 2.0  # short beside a host's drift, and long beside refilling the caches
_PAUSED = struct.Struct("d")  # seconds


class Runner(Protocol):
    expected_seconds: float
    pausable: bool  # not if its work goes on while it is stopped, as on a GPU or a server

    def run_for(self, seconds: float | None) -> bool:
        """Runs for one turn, or with None to its end. True if it has ended."""


def take_turns(runners: Sequence[Runner], tell: Callable[[float], None] = lambda _: None) -> None:
    """Runs all to their ends. `tell` hears what share of the expected time has passed.

    Turns are as long as the jobs are expected to be, so that all start and end together. One that
    cannot be paused runs whole half way, where a steady drift is at its mean.
    """
    running = [runner for runner in runners if runner.pausable]
    whole = [runner for runner in runners if not runner.pausable]
    total, passed = sum(runner.expected_seconds for runner in running), 0.0
    while running or whole:
        if whole and (passed >= total / 2 or not running):
            whole.pop(0).run_for(None)
            continue
        share = ROUND_SECONDS / sum(runner.expected_seconds for runner in running)
        running = [each for each in running if not each.run_for(each.expected_seconds * share)]
        passed += ROUND_SECONDS
        tell(min(1.0, passed / total))


class Processes:
    """A `Runner` of processes that were started with `process_group=0`, and their children.

    Should this process be killed, the kernel ends such groups, as it does any that is stopped and
    loses its parent.
    """

    def __init__(
        self,
        processes: Sequence[subprocess.Popen[Any]],
        expected_seconds: float,
        pausable: bool = True,
        pause_file: Path | None = None,  # for `running_clock`
    ) -> None:
        self.expected_seconds = expected_seconds
        self.pausable = pausable
        self.seconds = 0.0  # of its turns so far
        self._processes = processes
        self._pause_file = pause_file
        self._signal(signal.SIGSTOP)
        self._created = time.perf_counter()

    def run_for(self, seconds: float | None) -> bool:
        started = time.perf_counter()
        if self._pause_file:
            with self._pause_file.open("r+b") as stream:
                stream.write(_PAUSED.pack(started - self._created - self.seconds))
        self._signal(signal.SIGCONT)
        try:
            for process in self._processes:
                if process.returncode is None:
                    left = None if seconds is None else started + seconds - time.perf_counter()
                    process.wait(left)
                    _signal_group(process.pid, signal.SIGTERM)  # children that it has left behind
        except subprocess.TimeoutExpired:
            self._signal(signal.SIGSTOP)
        self.seconds += time.perf_counter() - started
        return all(process.returncode is not None for process in self._processes)

    def kill(self) -> None:
        self._signal(signal.SIGKILL)

    def _signal(self, number: int) -> None:
        for process in self._processes:
            if process.returncode is None:  # else its id may be another's by now
                _signal_group(process.pid, number)


def end_group(process: subprocess.Popen[Any]) -> None:
    """Ends a process that was started with `process_group=0`, and its children, stopped or not.

    They get SIGTERM, which multiprocessing's tracker outlives to free their semaphores.
    """
    if process.returncode is None:
        for number in (signal.SIGTERM, signal.SIGCONT):
            _signal_group(process.pid, number)
        process.kill()


def _signal_group(group: int, number: int) -> None:
    # macOS refuses to signal a group whose only member has just ended.
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, number)


def running_clock(pause_file: Path) -> Callable[[], float]:
    """For one of the `Processes`: a `perf_counter` that stands still between its turns."""
    descriptor, now = os.open(pause_file, os.O_RDONLY | os.O_CREAT, 0o600), time.perf_counter

    def clock() -> float:
        while True:
            paused, seconds = os.pread(descriptor, _PAUSED.size, 0), now()
            if paused == os.pread(descriptor, _PAUSED.size, 0):  # else it was stopped in between
                return seconds - (_PAUSED.unpack(paused)[0] if paused else 0.0)

    return clock
