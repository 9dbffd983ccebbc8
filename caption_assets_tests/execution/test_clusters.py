"""The same job on a real Slurm and a real Ray."""

import signal

import pytest

from caption_assets.config.schema import Compute
from caption_assets.execution.slurm import sbatch_options
from caption_assets_tests.support import clusters, inline
from caption_assets_tests.support.commands import gone, wait_for
from caption_assets_tests.support.projects import project, statuses, table

pytestmark = pytest.mark.slow


@pytest.fixture(params=["slurm", pytest.param("ray", marks=pytest.mark.acceptance)])
def cluster(request, control, tmp_path_factory, monkeypatch):
    with getattr(clusters, request.param)(tmp_path_factory.mktemp("c"), monkeypatch) as running:
        yield running


def test_nodes_share_the_work_and_it_survives_a_cancel_and_a_lost_node(
    cli, cluster, photos, control, tmp_path, monkeypatch
):
    monkeypatch.setenv("SLURM_CPU_BIND", "mask_cpu:0xf00")  # as within an allocation
    inline.run(expected := project(tmp_path / "expected", photos), monkeypatch)
    control.take("calls")
    project(cli.project, photos, more=f"[compute]\n{cluster.settings}")

    def start():
        control.take("loads")
        process = cli.start("run")
        wait_for(lambda: len(control.read("loads")) == 2 or process.poll() is not None, 240)
        assert process.poll() is None, process.communicate()[0]
        assert len(cluster.jobs()) == 2
        return process, control.read("loads")

    cli("prepare")  # or the shards could reach the nodes in another order
    control.set(wait="cat")  # each node has a shard that holds a cat
    process, loads = start()
    wait_for(lambda: len(control.read("calls")) == 8)
    process.send_signal(signal.SIGINT)
    assert "Stopped" in process.communicate(timeout=120)[0]
    wait_for(lambda: not cluster.jobs() and all(gone(load["pid"]) for load in loads), 30)
    assert statuses(cli.project) == {"ok": 8, "pending": 4}
    resizers = {log.read_text() for log in (cli.project / "logs").glob("*-resize.log")}
    assert len(resizers) == 2  # each names its process

    process, loads = start()
    cluster.lose(loads[0])
    wait_for(lambda: gone(loads[0]["pid"]))
    control.set()
    output = process.communicate(timeout=240)[0]
    assert process.returncode == 0, output
    assert "Trying again" in output
    assert table(cli.project) == table(expected)
    assert len(control.read("calls")) == 12
    assert not cluster.jobs()


@pytest.mark.acceptance
def test_a_job_that_slurm_refuses_is_a_clear_error(cli, photos, tmp_path_factory, monkeypatch):
    with clusters.slurm(tmp_path_factory.mktemp("c"), monkeypatch) as cluster:
        more = f'[compute]\n{cluster.settings}\n[compute.slurm]\npartition = "no; touch $HOME/x"'
        project(cli.project, photos, more=more)
        ran = cli("prepare", code=2)
    assert "Slurm refused the job" in ran.err
    assert "invalid partition specified: no; touch $HOME/x" in ran.err


def test_the_users_way_of_asking_for_gpus_replaces_ours():
    def asked(gpus, **settings):
        options = sbatch_options(Compute(**settings), gpus)
        return {k: v for k, v in options.items() if k not in ("time", "no-requeue", "signal")}

    assert asked(True, gpus_per_node=2) == {"gpus-per-node": 2, "cpus-per-task": 16}
    theirs = {"gres": "gpu:a100:2", "cpus_per_gpu": 4, "partition": "gpu"}
    assert asked(True, slurm=theirs) == {
        "gres": "gpu:a100:2",
        "cpus-per-gpu": 4,
        "partition": "gpu",
    }
    resizing = asked(False, slurm=theirs, slurm_resize={"partition": "cpu"})
    assert resizing == {"cpus-per-task": 8, "partition": "cpu"}
    assert asked(False, slurm={"gres": "gpu:2,tmpdisk:9G"})["gres"] == "tmpdisk:9G"
    with pytest.raises(ValueError, match="remove nodes"):
        Compute(slurm={"nodes": 4})
