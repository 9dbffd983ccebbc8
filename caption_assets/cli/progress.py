"""A run's progress on stderr: a bar on a terminal, else a line now and then."""

import datetime
import time
from typing import Self

from rich import progress as bars

from caption_assets.cli.output import console, err, plain
from caption_assets.steps.progress import Failures

_FIRST_LINE_SECONDS, _LINE_EVERY_SECONDS = 5, 30


class TerminalProgress(Failures):
    def __init__(self) -> None:
        super().__init__()
        self.worked = False  # whether any image was resized or captioned
        self._live = console(stderr=True).is_terminal
        self._bar = bars.Progress(
            bars.SpinnerColumn(),
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(bar_width=None),
            bars.TextColumn("{task.fields[figures]}", markup=False),
            console=console(stderr=True),
            transient=True,
            refresh_per_second=2,
            redirect_stdout=False,
        )
        self._task = ""
        self._done = self._total = 0
        self._began = self._printed = self._advanced = 0.0

    def __enter__(self) -> Self:
        if self._live:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._end_task()
        if self._live:
            self._bar.stop()

    def note(self, text: str) -> None:
        err(text)

    def begin(self, task: str, total: int | None = None) -> None:
        self._end_task()
        self._task, self._total = task, total or 0
        self._began = time.monotonic()
        self._printed = self._began + _FIRST_LINE_SECONDS - _LINE_EVERY_SECONDS
        self._bar.add_task(plain(task), total=total, figures=f"0/{total:,}" if total else "")
        if not self._live:
            err(f"{task}...")

    def detail(self, text: str) -> None:
        self._bar.update(self._bar.task_ids[0], completed=self._done, figures=text)
        if not self._live and time.monotonic() - self._printed >= _LINE_EVERY_SECONDS:
            self._printed = time.monotonic()
            err(f"{self._task}: {text}")

    def advance(self, images: int) -> None:
        self.worked = True
        self._done += images
        self._advanced = time.monotonic()
        figures = self._figures()
        if self._done > 0:
            left = (self._total - self._done) * (self._advanced - self._began) / self._done
            figures += f", ETA {_duration(left)}"
        self.detail(figures)

    def _figures(self) -> str:
        rate = self._done / max(self._advanced - self._began, 1e-6)
        return f"{self._done:,}/{self._total:,}, {rate:,.{2 if rate < 100 else 0}f} images/s"

    def _end_task(self) -> None:
        for task in self._bar.task_ids:
            self._bar.remove_task(task)
        if self._done:
            err(f"{self._task}: {self._figures()}, in {_duration(self._advanced - self._began)}")
        self._done = 0


def _duration(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(seconds)))
