"""Crashes, bad results, damaged files and full disks."""

import errno
import itertools
import json
import os
import subprocess
import time

import pytest

from caption_assets.config.schema import Compute
from caption_assets.errors import DiskFull
from caption_assets.execution.worker.events import Event
from caption_assets.steps.faults import MOST_ISOLATED, FaultPolicy, LaunchRecord
from caption_assets.system import atomic
from caption_assets_tests.support import inline
from caption_assets_tests.support.commands import wait_for
from caption_assets_tests.support.pictures import write_photos
from caption_assets_tests.support.projects import Notes, project, statuses, table

FAILED = "select key, error from captions where status = 'failed'"


@pytest.fixture
def folder(tmp_path, photos, control):
    return project(tmp_path / "project", photos, more="[compute]\nretry_seconds = 0")


@pytest.fixture
def run(folder, control, monkeypatch):
    """Gives the problems, and the prompts that the model answered."""

    def once(**options):
        problems = inline.run(folder, monkeypatch, **options)
        return problems, [call["prompt"] for call in control.take("calls")]

    return once


def test_an_image_that_crashes_the_worker_fails_alone(folder, photos, control, run):
    write_photos(photos, "asp/0.jpg")
    control.set(crash="asp", hold=6)
    problems, calls = run()
    assert "asp/0.jpg: it crashes the worker: RuntimeError: the model fell over" in problems[0]
    assert (statuses(folder), len(calls)) == ({"ok": 12, "failed": 1}, 12)
    assert len(control.take("loads")) == 4

    assert run(automatic=True)[0] == problems
    assert not control.read("loads")
    assert run() == (problems, [])
    assert len(control.take("loads")) == 1
    control.set()
    assert run() == ([], ["a asp"])


def test_automatic_runs_try_a_refused_image_until_its_attempts_are_used(control, run):
    control.set(refuse="bee")
    assert [len(run(automatic=True)[1]) for _ in range(4)] == [12, 4, 4, 0]
    assert len(run()[1]) == 4


def test_a_model_that_crashes_on_everything_is_stopped(folder, control, run):
    control.set(crash="a ")
    problems, _ = run()
    assert "the fault is hardly theirs" in "".join(problems)
    assert statuses(folder) == {"failed": MOST_ISOLATED, "pending": 12 - MOST_ISOLATED}


def test_the_breaker_stops_at_100_failures_and_a_rerun_goes_further(tmp_path, control, monkeypatch):
    keys = [f"bad/{n}.jpg" for n in range(130)] + [f"good/{n}.jpg" for n in range(30)]
    folder = project(tmp_path / "project", write_photos(tmp_path / "in", *keys), top="")
    control.set(refuse="bad")
    assert "100 of the last 100 images failed" in inline.run(folder, monkeypatch)[0]
    assert statuses(folder) == {"failed": 100, "pending": 60}
    assert "130 of 160 images failed" in inline.run(folder, monkeypatch)[0]
    assert statuses(folder) == {"failed": 130, "ok": 30}


def test_the_wait_doubles_up_to_a_cap_and_progress_clears_it():
    assert [Compute().backoff(n) for n in (0, 1, 2, 3, 9, 10**6)] == [0, 2, 4, 8, 300, 300]
    policy = FaultPolicy(max_attempts=3)
    verdicts = [
        policy.judge(LaunchRecord({"a": 9}, committed, crash="no driver"))
        for committed in (0, 0, 1, 0, 0, 0)
    ]
    assert [verdict.setbacks for verdict in verdicts[:5]] == [1, 2, 0, 1, 2]
    assert [verdict.given_up for verdict in verdicts] == [{}] * 5 + [{"a": "no driver"}]


def test_a_rank_that_stops_in_order_makes_no_suspects():
    policy, record = FaultPolicy(max_attempts=1), LaunchRecord({"a": 9})
    for event in (
        Event("claimed", "a", 2, row=0, pid=1),
        Event("claimed", "a", 3, row=2, pid=2),
        Event("stopped", pid=1),
        Event("crashed", message="killed"),
    ):
        record.update(event)
    assert policy.judge(record).given_up == {}
    assert policy.suspects("a") == {2, 3, 4}


def test_one_lost_node_convicts_no_image():
    policy, guilty = FaultPolicy(max_attempts=1), []
    for _ in range(3):
        (record := LaunchRecord({"a": 1})).update(Event("trying", "a", row=7))
        record.update(Event("ended", message="pre-empted"))
        guilty.append(policy.judge(record).guilty)
    assert guilty == [[], [], [("a", 7)]]


@pytest.mark.parametrize("area", ["resized", "chunks", "captions", "merged"])
def test_a_passing_io_error_costs_no_shard(folder, run, monkeypatch, area):
    sync, errors = atomic._sync, [OSError(errno.EIO, "hiccup")]

    def flaky(path):
        if f"/store/{area}/" in str(path) and ".parquet" in path.name and errors:
            raise errors.pop()
        sync(path)

    monkeypatch.setattr(atomic, "_sync", flaky)
    assert (run()[0], errors) == ([], [])
    assert statuses(folder) == {"ok": 12}


def cut(data):
    return data[: len(data) // 2]


def scribble(data):
    """Over the pages of every column, and not the footer."""
    end = len(data) - 8 - int.from_bytes(data[-8:-4], "little")
    return data[:4] + bytes(byte ^ 0x55 for byte in data[4:end]) + data[end:]


def spoil_pixels(data):
    start = data.index(b"\xff\xd8\xff") + 100
    return data[:start] + bytes(range(64)) + data[start + 64 :]


@pytest.mark.parametrize(
    ("pattern", "damage", "lose", "calls"),
    [
        ("resized/*/000001.parquet", cut, None, 0),
        ("resized/*/000001.parquet", scribble, "merged/000001.parquet", 0),
        ("resized/*/000001.parquet", spoil_pixels, "captions/*/000001.parquet", 3),
        ("captions/*/000001.parquet", cut, None, 3),
        ("captions/*/000001.parquet", scribble, None, 3),
        ("merged/000001.parquet", cut, None, 0),
        ("merged/000001.parquet", scribble, None, 0),
        ("shards/000001.parquet", scribble, None, 0),
        ("scans/000001.json", cut, None, 0),
    ],
)
def test_a_damaged_file_is_named_and_made_again(folder, run, pattern, damage, lose, calls):
    run()
    expected, [file] = table(folder), (folder / "store").glob(pattern)
    file.write_bytes(damage(file.read_bytes()))
    for lost in (folder / "store").glob(lose) if lose else ():
        lost.unlink()
    problems, made = run(progress=(notes := Notes()))
    assert (problems, len(made)) == ([], calls)
    assert f"{file} is damaged" in notes.text
    assert table(folder) == expected
    assert run(progress=(notes := Notes())) == ([], [])
    assert "damaged" not in notes.text


def test_a_lost_record_of_a_change_leaves_no_image_twice(folder, photos, run):
    run()
    (photos / "ant/0.jpg").write_bytes((photos / "bee/0.jpg").read_bytes())
    run()
    os.utime(photos / "ant/0.jpg", (1, 1))
    run()
    expected = table(folder)
    (folder / "store/scans/000002.json").write_text("{")
    assert run() == ([], [])
    assert table(folder) == expected


def test_a_damaged_spec_is_written_again(folder, run):
    run()
    [file] = (folder / "store").glob("captions/*/spec.json")
    expected = json.loads(file.read_text())
    file.write_text("")
    assert run() == ([], [])
    assert json.loads(file.read_text()) == expected


@pytest.mark.parametrize("area", ["shards", "resized", "chunks", "captions", "merged"])
def test_a_full_disk_stops_the_run_and_the_rerun_goes_on(folder, run, monkeypatch, area):
    sync, waits = atomic._sync, itertools.count(0.1, 0.5)

    def full(path):
        if f"/store/{area}/" in str(path):
            time.sleep(next(waits))  # a second writer is still at work when the first fails
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        sync(path)

    with monkeypatch.context() as patch, pytest.raises(DiskFull, match=r"disk is full at .*store"):
        patch.setattr(atomic, "_sync", full)
        run()
    assert not list(folder.rglob("*.tmp"))
    assert run()[0] == []
    assert statuses(folder) == {"ok": 12}


@pytest.mark.acceptance
def test_a_disk_that_really_fills(cli, echo_flags, control, tmp_path):
    cli.project.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=12m", "tmpfs", cli.project]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("needs the right to mount a small file system")
    try:
        control.set(delay=0.5)
        process = cli.start("run", *echo_flags)
        wait_for(lambda: cli.stamps("captions/*/*.parquet"))
        with pytest.raises(OSError, match="No space"):
            (cli.project / "ballast").write_bytes(bytes(12 << 20))
        output = process.communicate(timeout=120)[0]
        assert process.returncode == 1
        assert "The disk is full" in output, output
        assert "Traceback" not in output
        (cli.project / "ballast").unlink()
        control.set()
        control.take("calls")
        cli("run")
        assert statuses(cli.project) == {"ok": 12}
        assert len(control.read("calls")) <= 8
    finally:
        subprocess.run(["umount", "--lazy", cli.project], check=True)


@pytest.mark.acceptance
def test_the_watchdog_ends_a_stalled_rank_and_its_image_is_isolated(cli, photos, control):
    write_photos(photos, "asp/0.jpg")
    project(cli.project, photos, more="[compute]\nstall_seconds = 4\nmax_attempts = 1")
    control.set(hang="asp")
    cli("run", code=1)
    [(key, error)] = cli.pairs(FAILED).items()
    assert key == "asp/0.jpg"
    assert "did nothing for 4 s" in error
    assert statuses(cli.project) == {"ok": 12, "failed": 1}


@pytest.mark.acceptance
def test_two_runs_at_once_do_the_work_once_and_the_tables_follow(cli, photos, control):
    project(cli.project, photos, more="[schedule]\nrefresh_seconds = 1")
    control.set(wait="cat")
    first, second = cli.start("run"), cli.start("run")
    database = cli.project / "captions.duckdb"

    def tables_follow():  # shards are resized side by side, so any may reach the cats first
        done = len(control.read("calls"))
        return database.exists() and statuses(cli.project) == {"ok": done, "pending": 12 - done}

    wait_for(tables_follow)
    control.set()
    outputs = [process.communicate(timeout=180)[0] for process in (first, second)]
    assert (first.returncode, second.returncode) == (0, 0), outputs
    assert len(control.read("calls")) == 12
    assert statuses(cli.project) == {"ok": 12}


@pytest.mark.acceptance
def test_a_run_that_waits_for_another_goes_on_when_that_is_killed(cli, photos, control):
    project(cli.project, photos)
    control.set(wait="cat")
    first = cli.start("run")
    wait_for(lambda: control.read("loads"))
    second = cli.start("run")
    assert any(line.startswith("Waiting for another run") for line in second.stdout)
    first.kill()
    control.set()
    output = second.communicate(timeout=60)[0]
    assert second.returncode == 0, output
    assert statuses(cli.project) == {"ok": 12}
