"""What a long call shows while it works."""

import io
import random
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from rich.console import Console

from caption_assets.api import progress as module
from caption_assets.api.progress import TerminalProgress
from caption_assets.steps.progress import Outcome
from caption_assets_tests.support.commands import wait_for


@pytest.fixture
def screen(monkeypatch):
    """Sends progress to a pipe or a terminal, and returns a function that reads all of it."""

    def attach(terminal=False):
        text = io.StringIO()
        options = {"force_terminal": terminal, "force_interactive": terminal, "width": 120}
        stream = Console(file=text, markup=False, highlight=False, **options)
        monkeypatch.setattr(module, "console", lambda stderr: stream)
        return text.getvalue

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(module, "HEARTBEAT_SECONDS", 0.02)
    return attach


def test_a_pipe_hears_of_every_phase_though_nothing_calls_the_listener(screen):
    read = screen()

    def shows(pattern):
        wait_for(lambda: re.search(f"(?m)^{pattern}$", read()), 20)

    with TerminalProgress() as progress:
        shows(r"Working: [\d:]+ elapsed")
        progress.begin("Scanning")
        shows(r"Scanning: [\d:]+ elapsed")
        progress.detail("3 of 9 files")
        lane = progress.lane()
        lane.begin("Captioning", 7)
        lane.set_total(10)
        lane.advance(4)
        shows(r"Scanning: 3 of 9 files, .* \| Captioning: 4/10, .* images/s, ETA .* elapsed")
        progress.end()
        shows(r"Captioning: 4/10, .* elapsed")
    assert re.search(r"(?m)^Captioning: 4/10, .* images/s, in [\d:]+$", read())
    assert "heartbeat" not in [thread.name for thread in threading.enumerate()]


def test_a_terminal_has_a_bar_for_each_lane_and_names_stay_text(screen):
    read = screen(terminal=True)
    with TerminalProgress() as progress:
        progress.begin("Scanning [bold]\x1b[2J")
        progress.lane().begin("Captioning", 10)
        both = r"Scanning \[bold\]\\x1b\[2J .* elapsed.*\n.*Captioning .* 0/10, [\d:]+ elapsed"
        wait_for(lambda: re.search(both, read()), 20)
    assert "\x1b[2J" not in read()


def test_lanes_on_many_threads_keep_their_own_counts_and_share_the_rest(screen):
    read = screen()

    def work(number):
        steps = random.Random(number).choices([-2, 1, 5], k=2000)
        lane = progress.lane()
        lane.begin(f"Lane {number}", 10_000)
        for step in steps:
            lane.advance(step)
        lane.note(f"note {number}")
        lane.outcome(Outcome("resize", "resize", str(number), error="no"))
        lane.end()
        lane.end()
        return sum(steps)

    with TerminalProgress() as progress, ThreadPoolExecutor(8) as pool:
        assert not progress.worked
        sums = list(pool.map(work, range(8)))
    ended = re.findall(r"(?m)^Lane (\d): ([\d,]+)/10,000, [^|\n]*, in [\d:]+$", read())
    assert sorted(ended) == [(str(number), f"{total:,}") for number, total in enumerate(sums)]
    assert len(re.findall(r"(?m)^note \d$", read())) == len(progress.failures) == 8
    assert progress.worked


def test_a_quiet_one_prints_nothing_and_still_knows_what_happened(screen):
    read = screen()
    with TerminalProgress(quiet=True) as progress:
        (lane := progress.lane()).begin("Resizing", 2)
        lane.advance(2)
        lane.note("hello")
    assert (read(), progress.worked) == ("", True)
