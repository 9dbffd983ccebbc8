"""Real processes, stopped in the middle of their work."""

import signal
from pathlib import Path

import dagster as dg
import psutil
import pytest

from caption_assets.defs.instance import open_instance
from caption_assets.project import Project
from caption_assets_tests.support.commands import gone, wait_for
from caption_assets_tests.support.kills import survive

pytestmark = pytest.mark.slow
OK = "select count(*) as n from captions where status = 'ok'"


@pytest.fixture
def running(cli, echo_flags, control):
    """A run whose two ranks are in the middle of one shard, with some of it committed."""
    control.set(delay=1.5)
    process = cli.start("run", *echo_flags[:5], "--shard-size", 100, "--workers", 2)
    try:
        wait_for(lambda: len(control.read("loads")) == 2 and cli.stamps("chunks/*/*/*.parquet"))
        control.set()
        yield process, psutil.Process(process.pid).children(recursive=True)
    finally:
        process.kill()
        process.communicate()


@pytest.mark.acceptance
def test_kills_of_a_rank_torchrun_and_the_parent_change_nothing(cli, control, monkeypatch):
    done, _ = survive(cli, control, monkeypatch, kills=3, images=300)
    assert done.keys() == {"rank", "torchrun", "parent"}


def test_ranks_commit_and_die_with_a_killed_parent(cli, control, running):
    process, family = running
    job = next(
        Path(m.cmdline()[-1]) for m in family if "caption_assets.execution.worker" in m.cmdline()
    )
    process.kill()
    process.wait()
    wait_for(lambda: all(gone(member.pid) for member in family), 30)
    assert 0 < cli.sql(OK)[0]["n"] <= len(control.read("calls")) < 12  # `sql` builds the tables
    cli("run")
    assert cli.sql(OK) == [{"n": 12}]
    assert not job.exists()
    assert len(control.read("calls")) <= 14  # each rank may have been ending one as it died
    with open_instance(Project.open(cli.project)) as instance:
        statuses = {run.status for run in instance.get_runs()}
        assert statuses == {dg.DagsterRunStatus.SUCCESS, dg.DagsterRunStatus.FAILURE}


@pytest.mark.parametrize(
    "number",
    [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.acceptance)],
    ids=lambda n: n.name,
)
def test_an_interrupt_keeps_what_is_finished(cli, control, running, number):
    process, family = running
    before = len(control.read("calls"))
    process.send_signal(number)
    output, _ = process.communicate(timeout=60)
    assert process.returncode == 1
    assert "Stopped" in output
    assert "Traceback" not in output
    # The pool's resource trackers end only once they see that their parent has.
    wait_for(lambda: all(gone(member.pid) for member in family), 30)
    assert before <= cli.sql(OK)[0]["n"] < 12


@pytest.mark.acceptance
def test_terminate_in_the_ui_stops_a_run_of_the_cli(cli, running):
    process, _ = running
    with open_instance(Project.open(cli.project)) as instance:
        [run] = instance.get_runs(dg.RunsFilter(job_name="caption"))
        instance.run_launcher.terminate(run.run_id)  # as the button does
        assert "Stopped" in process.communicate(timeout=60)[0]
        assert instance.get_run_by_id(run.run_id).status == dg.DagsterRunStatus.CANCELED
    assert cli.sql(OK)[0]["n"] < 12
