"""Steps overlap, and share one fault policy."""

import errno
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from caption_assets import sql
from caption_assets.execution.devices import Gpu, Layout
from caption_assets.steps import dispatch, merge, resize, resize_pool
from caption_assets_tests.support import inline
from caption_assets_tests.support.commands import wait_for
from caption_assets_tests.support.projects import Notes, project, statuses


@pytest.fixture
def folder(tmp_path, photos, control):
    return project(tmp_path / "project", photos, more="[compute]\nretry_seconds = 0")


@pytest.fixture
def before_resizing(monkeypatch):
    def hook(function):
        real = resize.resize_shard

        def hooked(workspace, shard, *others):
            function(shard, *others)
            real(workspace, shard, *others)

        monkeypatch.setattr(resize, "resize_shard", hooked)

    return hook


def test_each_shard_is_captioned_and_merged_before_the_next_is_resized_with_one_load(
    folder, control, before_resizing, monkeypatch
):
    @before_resizing
    def wait_for_the_one_before(shard, *_):
        wait_for(lambda: len(list(folder.glob("store/merged/*.parquet"))) >= int(shard.key), 30)

    control.set(hold=50)  # a model that would rather wait for a full batch
    assert inline.run(folder, monkeypatch) == []
    assert statuses(folder) == {"ok": 12}
    assert (len(control.read("loads")), len(control.read("calls"))) == (1, 12)


def test_a_model_with_nothing_to_reuse_loads_while_the_first_shard_is_resized(
    folder, control, before_resizing, monkeypatch
):
    before_resizing(lambda *_: wait_for(lambda: control.read("loads"), 30))
    assert inline.run(folder, monkeypatch) == []
    assert len(control.read("loads")) == 1


def test_a_launch_is_sent_more_as_it_gets_through_its_backlog(folder, control, monkeypatch):
    monkeypatch.setattr(dispatch, "_MOST_BACKLOG", 2)
    monkeypatch.setattr(dispatch, "_PLANNED_IMAGES", 1)
    assert inline.run(folder, monkeypatch) == []
    assert (len(control.read("loads")), len(control.read("calls"))) == (1, 12)


@pytest.mark.parametrize(("faults", "captioned"), [(2, 12), (3, 9)])
def test_resizing_has_as_many_attempts_as_captioning(
    folder, before_resizing, monkeypatch, faults, captioned
):
    errors = [OSError(errno.EIO, "hiccup")] * faults

    @before_resizing
    def fail(shard, *_):
        if shard.key == "000001" and errors:
            raise errors.pop()

    problems = inline.run(folder, monkeypatch, progress=(notes := Notes()))
    assert statuses(folder) == {"ok": captioned}
    assert notes.text.count("hiccup. Trying again") == 2
    assert problems[:1] == ["Shard 000001, resize: OSError: [Errno 5] hiccup"] * (faults == 3)


def test_a_short_outage_of_the_source_fails_no_shard(
    tmp_path, photos, control, before_resizing, monkeypatch
):
    folder = project(
        tmp_path / "p", photos, "a", "[compute]\nretry_seconds = 0.1", "shard_size = 1"
    )
    times = []

    @before_resizing
    def be_away_for_longer_than_all_retries_wait(*_):
        times.append(time.monotonic())
        if times[-1] - times[0] < 0.6:
            raise OSError(errno.EIO, "away")

    assert inline.run(folder, monkeypatch) == []


def test_resizing_hears_how_many_cores_the_workers_need(
    folder, control, before_resizing, monkeypatch
):
    heard = []

    @before_resizing
    def listen(shard, advance, reserved_cores):
        if shard.key == "000001":
            heard.append(wait_for(reserved_cores, 30))
            control.set()
            wait_for(lambda: not reserved_cores(), 30)

    control.set(wait="ant")
    assert inline.run(folder, monkeypatch) == []
    assert heard[0] > 0


@pytest.mark.parametrize(("reserved", "most"), [(5, 3), (8, 1)])
def test_resizing_takes_only_the_cores_that_are_left(reserved, most):
    cores, working, seen = resize_pool._Cores(8), set(), []

    def work(_):
        with cores.take(lambda: reserved):
            working.add(threading.get_ident())
            wait_for(lambda: seen or len(working) >= most, 30)
            time.sleep(0.02)
            seen.append(len(working))
            working.remove(threading.get_ident())

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert max(seen) == most


def test_a_gpus_rank_needs_its_loaders_cores_and_a_cpus_needs_all():
    gpus = (Gpu("GPU-a", "H100", 80_000),)
    assert Layout("cuda", 1, 32, gpus).busy_cores(None) == 9
    assert Layout("cuda", 1, 32, gpus).busy_cores(3) == 4
    assert Layout("cuda", 8, 8, gpus * 8).busy_cores(None) == 48
    assert Layout("cpu", 2, 4).busy_cores(None) == 8


def test_an_interrupt_that_duckdb_has_caught_stops_the_run(cli, folder, monkeypatch):
    def interrupted(*_):
        monkeypatch.setattr(merge, "run_sql", sql.run_sql)
        raise RuntimeError("Query interrupted")

    inline.use(monkeypatch)
    monkeypatch.setattr(merge, "run_sql", interrupted)
    said = cli("run", code=1).err
    assert "Stopped" in said
    assert "Query interrupted" not in said
