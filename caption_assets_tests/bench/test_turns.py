import contextlib
import math
import subprocess
import sys
import time
from dataclasses import dataclass

import psutil
import pytest

from caption_assets.bench import heat
from caption_assets.bench.turns import Processes, end_group, take_turns
from caption_assets.config.schema import CaptionerSettings
from caption_assets.execution.devices import Gpu, Layout
from caption_assets.steps.progress import Progress
from caption_assets_tests.support.commands import gone, wait_for

TICK = 0.01
# The host's speed at each second. The contenders below take it about five minutes.
DRIFTS = {
    "slowing": lambda now: 1 - now / 900,
    "recovering": lambda now: 0.7 + now / 900,
    "a neighbour starts": lambda now: 1 if now < 150 else 0.7,
    "waves": lambda now: 1 + 0.2 * math.sin(now / 45),
}


@dataclass
class Host:
    speed: object
    now: float = 0.0


@dataclass
class Simulated:
    host: Host
    work: float  # seconds at full speed
    expected_seconds: float
    pausable: bool = True
    seconds: float = 0.0

    def run_for(self, seconds):
        assert self.work > 0
        assert self.pausable or seconds is None
        end = self.host.now + (seconds or math.inf)
        while self.work > 0 and self.host.now < end:
            self.work -= TICK * self.host.speed(self.host.now)
            self.host.now += TICK
            self.seconds += TICK
        return self.work <= 0


def error_of_the_ratio(drift, run, misjudged=1.0):
    host = Host(DRIFTS[drift])
    slow, fast = Simulated(host, 150, 150 * misjudged), Simulated(host, 100, 100)
    run([slow, fast, Simulated(host, 12, 12)])
    return abs(slow.seconds / fast.seconds / 1.5 - 1)


@pytest.mark.parametrize("drift", DRIFTS)
def test_turns_cancel_a_drift_that_spoils_one_run_after_another(drift):
    spoilt = error_of_the_ratio(drift, lambda runners: [each.run_for(None) for each in runners])
    assert spoilt > 0.14
    assert error_of_the_ratio(drift, take_turns) < 0.005
    for misjudged in (0.8, 1.25):
        assert error_of_the_ratio(drift, take_turns, misjudged) < spoilt / 2.5


def test_a_server_runs_whole_where_a_steady_drift_is_at_its_mean():
    host = Host(DRIFTS["slowing"])
    ours, server = Simulated(host, 150, 150), Simulated(host, 75, 1, pausable=False)
    take_turns([ours, server])
    assert ours.seconds / server.seconds == pytest.approx(2, rel=0.03)


def test_on_a_gpu_each_contender_has_left_before_the_next_loads(monkeypatch):
    events = []

    def load(trial, stack):
        events.append(f"load {trial.name}")
        stack.callback(events.append, f"end {trial.name}")

    monkeypatch.setattr(heat, "_Contender", load)
    monkeypatch.setattr(heat, "_time", lambda loaded, *_: dict.fromkeys(loaded))
    layout = Layout("cuda", 1, 1, (Gpu("GPU-test-turns", "a card", 1000),))
    alike = {"model": "m", "settings": CaptionerSettings(name="m", model="m"), "images": []}
    heat.run_trials({c: heat.Trial(name=c, layout=layout, **alike) for c in "BC"}, Progress())
    assert events == ["load B", "end B", "load C", "end C"]


# It spins, as torch's threads do, and has a child that it leaves behind, as a loader may be.
SPINNER = """
import pathlib, subprocess, sys, time
from caption_assets.bench.turns import running_clock

clock = running_clock(pathlib.Path(sys.argv[1]))
child = subprocess.Popen(["sleep", "300"])
print(child.pid, flush=True)
input()
started = clock()
while clock() - started < 0.3:
    pass
"""


def spinner(pause_file):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    process = subprocess.Popen(
        [sys.executable, "-c", SPINNER, pause_file], process_group=0, **pipes
    )
    family = [process.pid, int(process.stdout.readline())]
    runner = Processes([process], 1, pause_file=pause_file)
    process.stdin.write(b"go\n")
    return process, runner, family


def stopped(pids):
    with contextlib.suppress(psutil.NoSuchProcess):
        return all(psutil.Process(pid).status() == psutil.STATUS_STOPPED for pid in pids)
    return False


def test_between_its_turns_a_process_and_its_clock_stand_still(tmp_path):
    process, runner, family = spinner(tmp_path / "paused")
    try:
        while not runner.run_for(0.05):
            wait_for(lambda: any(map(gone, family)) or stopped(family))  # it may be exiting
            time.sleep(0.15)
    finally:
        runner.kill()
    assert process.returncode == 0
    assert runner.seconds >= 0.29  # had its clock run on, three turns would have done
    wait_for(lambda: all(map(gone, family)), 30)


def test_a_stopped_contender_ends_with_its_children(tmp_path):
    process, _, family = spinner(tmp_path / "paused")
    with process:
        wait_for(lambda: stopped(family))
        end_group(process)
    wait_for(lambda: all(map(gone, family)), 30)


def test_no_stopped_process_outlives_a_killed_benchmark(tmp_path):
    script = (
        f"import pathlib, signal, sys, {__name__} as test\n"
        "signal.signal(signal.SIGHUP, signal.SIG_DFL)\n"  # under nohup, they would wake and go on
        "kept = test.spinner(pathlib.Path(sys.argv[1]))\n"
        "print(*kept[2], flush=True)\n"
        "input()"
    )
    command = [sys.executable, "-c", script, tmp_path / "paused"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, start_new_session=True, **pipes) as benchmark:
        family = [int(pid) for pid in benchmark.stdout.readline().split()]
        wait_for(lambda: stopped(family))
        benchmark.kill()
    assert len(family) == 2
    wait_for(lambda: all(map(gone, family)), 30)
