import subprocess
import sys

import dagster as dg
import duckdb
import numpy as np
import pytest
from dagster._core.test_utils import create_run_for_test

import caption_assets
from caption_assets import CaptionProject, RunFailed, UsageError
from caption_assets.defs.planning import in_flight, range_tags
from caption_assets.defs.specs import Names
from caption_assets_tests.support import fakes, inline
from caption_assets_tests.support.pictures import write_photos


@pytest.fixture
def project(tmp_path, photos, control, monkeypatch):
    inline.use(monkeypatch)
    made = CaptionProject(tmp_path / "it's a project")
    made.configure(photos, models=[fakes.MODEL], prompt="a {label}", shard_size=6)
    return made


def test_a_project_runs_and_gives_its_tables(project, photos, capfd):
    assert project.prepare(quiet=True).captioners["echo"]["pending"] == 12
    assert capfd.readouterr() == ("", "")
    assert project.run().next_run == []
    assert "found 12 images" in capfd.readouterr().err
    assert project.table().num_rows == project.table("images").num_rows == 12
    bees = project.sql("select key from images where label = ? order by key", ["bee"])
    assert bees["key"].to_pylist() == [f"bee/{n}.jpg" for n in range(4)]
    with project.connect() as earlier:
        write_photos(photos, "dog/0.jpg")
        project.run()
        assert project.table().num_rows == 13
        assert len(earlier.table("final_captions")) == 12
        with pytest.raises(duckdb.Error, match="read-only"):
            earlier.execute("delete from images")


def test_configure_says_what_changed_and_refuses_what_is_wrong(project):
    assert project.configure(size=64) == ["captions.toml: resize.size: 512 -> 64"]
    assert project.configure(size=64) == []
    assert project.configure(size=np.int64(64)) == []
    for wrong, words in (
        ({"sise": 1}, "sise is no setting"),
        ({"size": "big"}, "resize.size"),
        ({"labels": 5}, "labels must be a str"),
        ({"models": [["a"]]}, "Each model must be"),
        ({"models": "smolvml2-256m"}, "Did you mean smolvlm2-256m"),
    ):
        with pytest.raises(UsageError, match=words):
            project.configure(**wrong)
    with pytest.raises(UsageError, match="no tables"):
        project.table()
    with pytest.raises(UsageError, match="use a letter"):
        project.definitions("2024")
    with pytest.raises(UsageError, match="no project"):
        CaptionProject(project.folder / "other").run()


def test_work_that_is_left_raises_and_the_rest_is_there(project, control):
    control.set(refuse="bee")
    with pytest.raises(RunFailed, match=r"echo failed on shard 000000.*the model said no"):
        project.run()
    assert project.table().num_rows == 8
    with pytest.raises(UsageError, match=r"They are .*final_captions"):
        project.table("images; drop table images")
    with pytest.raises(UsageError, match="nope"):
        project.sql("select nope from images")
    control.set()
    assert project.run().captioners["echo"]["ok"] == 12


def test_two_projects_merge_into_a_code_location_and_change_none_of_it(project, photos, tmp_path):
    other = CaptionProject(tmp_path / "other")
    other.configure(photos / "ant", models=fakes.MODEL)
    for each in (project, other):
        file = each.folder / "captions.toml"
        file.write_text(file.read_text().replace("watch = false", 'watch = true\ncron = "@daily"'))

    @dg.asset(deps=[dg.AssetKey(["captions", "quality_stats"])])
    def counted():
        return project.table().num_rows

    host = dg.Definitions(
        assets=[counted],
        resources={"compute": "mine", "io_manager": dg.FilesystemIOManager(base_dir=str(tmp_path))},
        executor=dg.multiprocess_executor,
    )
    merged = dg.Definitions.merge(host, project.definitions(), other.definitions("ants"))
    dg.Definitions.validate_loadable(merged)
    assert merged.executor is dg.multiprocess_executor

    (tmp_path / "home").mkdir()
    with dg.DagsterInstance.local_temp(str(tmp_path / "home")) as instance:
        tick = dg.build_sensor_context(instance=instance)
        [request] = merged.resolve_sensor_def("ants_new_files").evaluate_tick(tick).run_requests
        dg.validate_run_config(merged.resolve_job_def("ants_scan"), request.run_config)
        for name, last in (("captions", "000001"), ("ants", "000000")):
            merged.resolve_job_def(f"{name}_scan").execute_in_process(instance=instance)
            job = merged.resolve_job_def(f"{name}_caption")
            job.execute_in_process(instance=instance, tags=range_tags("000000", last))
            done = instance.get_materialized_partitions(dg.AssetKey([name, "merged_captions"]))
            assert done == {"000000", last}
        both = [dg.AssetKey(["captions", "quality_stats"]), counted.key]
        job = merged.resolve_implicit_global_asset_job_def()
        result = job.execute_in_process(instance=instance, asset_selection=both)
        assert (result.output_for_node("counted"), other.table("captions").num_rows) == (12, 4)

        create_run_for_test(instance, "ants_caption", tags=range_tags("000000", "000000"))
        busy = {n: in_flight(instance, Names(n), ["000000"]) for n in ("captions", "ants")}
        assert busy == {"captions": set(), "ants": {"000000"}}


def test_every_public_name_exists_and_a_plug_in_imports_little():
    assert all(getattr(caption_assets, name) for name in caption_assets.__all__)
    names = "CaptionerSettings, Placement, Request, Result, SourceImage"
    code = f"from caption_assets import {names}; import sys; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"torch", "dagster", "duckdb", "datasets"}.isdisjoint(loaded)
