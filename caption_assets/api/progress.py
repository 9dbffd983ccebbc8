"""Shows progress: live bars on a terminal, and elsewhere a line every few seconds.

Users' text is never read as markup or as terminal control codes.
"""

import contextlib
import copy
import datetime
import functools
import re
import sys
import threading
import time
import warnings
from dataclasses import dataclass, field
from typing import Self

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from caption_assets.steps.progress import Failures

HEARTBEAT_SECONDS = 8.0
_IDLE_SECONDS = 1  # before a terminal shows that something is going on, if no task has begun
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


@functools.cache
def console(stderr: bool = False) -> Console:
    """A notebook gets plain lines on stdout: bars need widgets, and stderr is shown in red."""
    notebook = Console().is_jupyter
    stream = Console(
        stderr=stderr and not notebook,
        force_terminal=False if notebook else None,  # a kernel sets FORCE_COLOR
        force_jupyter=False,
        markup=False,
        highlight=False,
        emoji=False,
    )
    if not stream.is_terminal:
        stream.width = 100_000  # a pipe gets whole lines
    return stream


def silence_widget_warning() -> None:
    """In a notebook without ipywidgets, tqdm warns when the Hub's client first imports it."""
    if "ipykernel" in sys.modules:
        with warnings.catch_warnings(action="ignore"):
            import tqdm.auto  # noqa: F401


def plain(value: object) -> str:
    """A value as text that is safe to print."""
    text = "" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


@dataclass(eq=False)
class _Task:
    title: str
    total: int | None = None
    done: int = 0
    detail: str = ""
    began: float = field(default_factory=time.monotonic)
    seconds: float = 0  # from its beginning to its last advance

    def count(self) -> str:
        rate = self.done / max(self.seconds, 1e-6)
        share = f"{self.done:,}/{self.total:,}" if self.total else f"{self.done:,}"
        return f"{share}, {rate:,.{2 if rate < 100 else 0}f} images/s"

    def figures(self) -> str:
        elapsed, done = f"{_duration(time.monotonic() - self.began)} elapsed", self.done
        if self.detail:
            return f"{self.detail}, {elapsed}"
        if done <= 0:
            return f"0/{self.total:,}, {elapsed}" if self.total else elapsed
        if not self.total:
            return f"{self.count()}, {elapsed}"
        left = max(0, self.total - done) * self.seconds / done
        return f"{self.count()}, ETA {_duration(left)}, {elapsed}"


class _Display:
    """The open tasks of all lanes, and the thread that shows them."""

    def __init__(self, quiet: bool) -> None:
        self.worked = False
        # Guards the tasks. Nothing prints while it is held, as rich has locks of its own.
        self.lock = threading.Lock()
        self.tasks: list[_Task] = []
        self.live = not quiet and console(stderr=True).is_interactive
        self._quiet = quiet
        self._idle = _Task("Working")
        self._spinner = Spinner("dots", style="progress.spinner")
        self._running = contextlib.ExitStack()

    def start(self) -> None:
        if self.live:
            bars = Live(
                get_renderable=self._bars,
                console=console(stderr=True),
                transient=True,
                refresh_per_second=2,
                redirect_stdout=False,
            )
            self._running.enter_context(bars)
        elif not self._quiet:
            stopped = threading.Event()
            thread = threading.Thread(
                target=self._heartbeat, args=[stopped], name="heartbeat", daemon=True
            )
            thread.start()
            self._running.callback(thread.join)
            self._running.callback(stopped.set)

    def stop(self) -> None:
        with self._running:
            for task in list(self.tasks):
                self.close(task)

    def close(self, task: _Task | None) -> None:
        with self.lock:
            if task is None or task not in self.tasks:
                return
            self.tasks.remove(task)
        if task.done > 0:
            self.print(f"{task.title}: {task.count()}, in {_duration(task.seconds)}")

    def print(self, text: str) -> None:
        if not self._quiet:
            console(stderr=True).print(plain(text), soft_wrap=True)

    def _heartbeat(self, stopped: threading.Event) -> None:
        while not stopped.wait(HEARTBEAT_SECONDS):
            tasks = list(self.tasks) or [self._idle]
            with contextlib.suppress(OSError):  # as on a full disk, which the work will report
                self.print(" | ".join(f"{task.title}: {task.figures()}" for task in tasks))

    def _bars(self) -> Table:
        grid, tasks = Table.grid(padding=(0, 1), expand=True), list(self.tasks)
        for ratio in (None, None, 1, None):  # the bar takes what the text leaves
            grid.add_column(ratio=ratio)
        if not tasks and time.monotonic() - self._idle.began >= _IDLE_SECONDS:
            tasks = [self._idle]
        for task in tasks:
            bar = ProgressBar(task.total or None, max(0, task.done))
            grid.add_row(self._spinner, Text(plain(task.title)), bar, Text(plain(task.figures())))
        return grid


class TerminalProgress(Failures):
    """Shows a call's progress on stderr within a `with` block, and keeps its failures.

    Any thread may call it. One that is `quiet` prints nothing.
    """

    def __init__(self, quiet: bool = False) -> None:
        super().__init__()
        self._display = _Display(quiet)
        self._task: _Task | None = None

    def __enter__(self) -> Self:
        self._display.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._display.stop()

    @property
    def worked(self) -> bool:
        """Whether any lane has counted an image."""
        return self._display.worked

    def lane(self) -> Self:
        lane = copy.copy(self)  # shares the display and the failures
        lane._task = None
        return lane

    def note(self, text: str) -> None:
        self._display.print(text)

    def begin(self, task: str, total: int | None = None) -> None:
        with self._display.lock:
            last, self._task = self._task, _Task(task, total)
            self._display.tasks.append(self._task)
        self._display.close(last)
        if not self._display.live:
            self._display.print(f"{task}...")

    def set_total(self, images: int) -> None:
        if task := self._task:
            task.total = images

    def end(self) -> None:
        with self._display.lock:
            last, self._task = self._task, None
        self._display.close(last)

    def detail(self, text: str) -> None:
        if task := self._task:
            task.detail = text

    def advance(self, images: int) -> None:
        with self._display.lock:
            self._display.worked = True
            if task := self._task:
                task.done += images
                task.detail, task.seconds = "", time.monotonic() - task.began


def _duration(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(seconds)))
