"""The catalog follows the store. Workers run in this process."""

import re
import shlex
import shutil

import dagster as dg
import pytest

from caption_assets import CaptionProject, RunFailed
from caption_assets.defs import sync as syncing
from caption_assets.defs.definitions import build_definitions
from caption_assets.defs.instance import open_instance
from caption_assets.defs.planning import range_tags
from caption_assets.defs.specs import OWN
from caption_assets.project import Project
from caption_assets.store.parquet import tuples
from caption_assets_tests.support import fakes, inline
from caption_assets_tests.support.catalog import latest_check, scored_project, shard_checks, shown
from caption_assets_tests.support.pictures import write_photos

ASSETS = (
    *("raw_shards", "resized_images", "captions/echo", "captions/shout"),
    *("image_embeddings", "scores", "merged_captions", "quality_stats"),
)
KEYS = [f"{label}/{n}.jpg" for label in ("ant", "bee", "cat") for n in range(4)]


class Catalog:
    def __init__(self, folder, photos):
        self.folder, self.photos = folder, photos
        self.api = CaptionProject(folder)
        self.instance = open_instance(Project.open(folder))

    def edit(self, old, new):
        file = self.folder / "captions.toml"
        assert old in file.read_text()
        file.write_text(file.read_text().replace(old, new))

    def left(self):
        """The assets that are not all green. There is one exactly if `status` has work left."""
        rows = {name: shown(self.instance, name) for name in ASSETS}
        left = {name: row for name, row in rows.items() if set(row) != {"M"}}
        assert bool(left) == bool(self.api.status(scan=False).next_run)
        for name in ASSETS:
            assert latest_check(self.instance, name, "up_to_date").passed == (name not in left)
        return left

    def sync(self):
        while not syncing.sync(self.folder, self.instance):
            pass
        return self.left()

    def scan(self):
        self.job("scan").execute_in_process(instance=self.instance)
        return self.left()

    def job(self, name="caption"):
        return build_definitions(Project.open(self.folder)).resolve_job_def(name)

    def events(self):
        return self.instance.event_log_storage.get_maximum_record_id()


@pytest.fixture(autouse=True)
def _in_process(monkeypatch, control):
    inline.use(monkeypatch)
    monkeypatch.setattr(syncing, "_REPORT_SECONDS", 1e6)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A project that is done, with its photos and Dagster's history, for tests to copy."""
    root = tmp_path_factory.mktemp("finished")
    write_photos(root / "photos", *KEYS)
    with pytest.MonkeyPatch.context() as patch:
        inline.use(patch)
        patch.setattr(syncing, "_REPORT_SECONDS", 1e6)
        patch.setenv(fakes.VARIABLE, str(tmp_path_factory.mktemp("control")))
        CaptionProject(scored_project(root / "project", "../photos")).run(quiet=True)
    return root


@pytest.fixture
def catalog(finished, tmp_path):
    root = shutil.copytree(finished, tmp_path / "copy")
    with (made := Catalog(root / "project", root / "photos")).instance:
        yield made


def downstream(row, *also):
    return dict.fromkeys([*also, "scores", "merged_captions"], row) | {"quality_stats": "."}


def test_a_finished_project_is_green_and_a_second_look_writes_nothing(catalog, monkeypatch):
    assert catalog.left() == {}
    assert shard_checks(catalog.instance, "merged_captions", "mean_score") == {
        "SUCCEEDED": [0, 1, 2]
    }
    before = catalog.events()
    seen = syncing.sync_if_changed(catalog.folder, catalog.instance, OWN, None)
    assert catalog.events() == before
    monkeypatch.delattr(syncing, "Graph")  # no footer is read
    assert syncing.sync_if_changed(catalog.folder, catalog.instance, OWN, seen) == seen


def test_a_new_prompt_shows_work_left_and_the_old_one_none(catalog, control):
    runs = catalog.instance.get_runs()
    logged = len(catalog.instance.all_logs(runs[0].run_id))
    echo = OWN.asset("captions/echo")
    history = catalog.instance.fetch_materializations(echo, limit=9).records
    for _ in range(2):
        catalog.edit("a {label}", "the {label}")
        assert catalog.sync() == downstream("...", "captions/echo")
        assert shard_checks(catalog.instance, "captions/echo", "failed_rate") == {}
        catalog.edit("the {label}", "a {label}")
        assert catalog.sync() == {}
    assert shard_checks(catalog.instance, "captions/echo", "failed_rate") == {
        "SUCCEEDED": [0, 1, 2]
    }
    assert catalog.instance.fetch_materializations(echo, limit=9).records == history
    assert not control.read("calls")
    assert catalog.instance.get_runs() == runs
    assert len(catalog.instance.all_logs(runs[0].run_id)) == logged


def change_config(text):
    return lambda catalog: catalog.edit("[score]", f"{text}\n[score]")


def delete(pattern):
    return lambda catalog: next(catalog.folder.glob(pattern)).unlink()


def name_labels(catalog):
    (catalog.folder / "names.txt").write_text("bee honeybee\n")
    catalog.edit('name = "s"', 'name = "s"\nlabels = "names.txt"')


CAPTIONS = ("captions/echo", "captions/shout")
PIXELS = ("resized_images", *CAPTIONS, "image_embeddings")


@pytest.mark.parametrize(
    ("change", "left"),
    [
        (change_config("[resize]\nsize = 32"), downstream("...", *PIXELS)),
        (change_config("[final]\nstrip_openers = false"), {"quality_stats": "."}),
        (change_config("[compute]\nmax_attempts = 7"), {}),
        (name_labels, downstream("...", *CAPTIONS)),
        (delete("store/merged/000001.*"), {"merged_captions": "M.M", "quality_stats": "."}),
        (delete("store/scores/*/000002.*"), downstream("MM.", "image_embeddings")),
        (delete("store/resized/*/000000.*"), downstream(".MM", *PIXELS)),
        (delete("captions.duckdb"), {"quality_stats": "."}),
    ],
    ids=["size", "final", "compute", "labels", "merged", "scores", "resized", "tables"],
)
def test_polling_notices_whatever_changed(catalog, change, left):
    seen = syncing.sync_if_changed(catalog.folder, catalog.instance, OWN, None)
    change(catalog)
    syncing.sync_if_changed(catalog.folder, catalog.instance, OWN, seen)
    assert catalog.left() == left


def test_a_scan_shows_the_shards_of_removed_and_changed_photos(catalog):
    (catalog.photos / "ant/0.jpg").unlink()
    assert catalog.scan() == downstream(".MM")
    shutil.rmtree(catalog.photos / "cat")  # a whole shard
    (catalog.photos / "bee/0.jpg").write_bytes((catalog.photos / "bee/1.jpg").read_bytes())
    left = catalog.scan()
    assert (left["merged_captions"], left["captions/echo"]) == ("....", "MMM.")
    catalog.api.run(quiet=True)
    assert catalog.left() == {}
    assert catalog.api.table().num_rows == 7


def test_an_edit_reaches_the_preview_of_the_tables(catalog, cli, tmp_path):
    cli.project = catalog.folder
    (tmp_path / "edits.csv").write_text("key,caption\nant/0.jpg,Corrected\n")
    cli("edit", tmp_path / "edits.csv")
    assert catalog.sync() == {}
    event = catalog.instance.get_latest_materialization_event(OWN.quality)
    assert "Corrected" in event.asset_materialization.metadata["final_captions"].value


def test_a_prepared_project_has_all_its_captions_left(tmp_path, photos):
    with (catalog := Catalog(scored_project(tmp_path / "project", photos), photos)).instance:
        catalog.api.prepare(quiet=True)
        assert catalog.left() == downstream("...", *CAPTIONS, "image_embeddings")


def test_a_renamed_captioner_leaves_the_catalog_and_keeps_its_captions(catalog):
    catalog.edit('name = "shout"', 'name = "loud"')
    syncing.sync(catalog.folder, catalog.instance)
    assert shown(catalog.instance, "captions/loud") == "MMM"
    event = catalog.instance.get_latest_materialization_event(OWN.asset("captions/loud"))
    assert "CAT" in event.asset_materialization.metadata["preview"].value
    assert OWN.asset("captions/shout") not in catalog.instance.get_asset_keys()


def test_a_new_limit_is_checked_again(catalog):
    catalog.edit("[score]", "[checks]\nmin_mean_score = 0.9\n[score]")
    assert catalog.sync() == {}
    assert shard_checks(catalog.instance, "merged_captions", "mean_score") == {"FAILED": [0, 1, 2]}


@pytest.mark.parametrize("ending", ["report_run_failed", "report_run_canceled"])
def test_a_run_that_ends_before_it_reports_leaves_done_shards_green(catalog, ending):
    instance, job = catalog.instance, catalog.job()
    run = instance.create_run_for_job(job, tags=range_tags("000000", "000001"))
    syncing.sync(catalog.folder, instance)
    assert shown(instance, "captions/echo") == "RRM"
    getattr(instance, ending)(run)
    assert catalog.sync() == {}
    assert shard_checks(instance, "captions/echo", "failed_rate") == {"SUCCEEDED": [0, 1, 2]}


def test_reporting_that_runs_out_of_time_goes_on_but_withdrawing_never_waits(catalog, monkeypatch):
    catalog.instance.wipe_assets([OWN.asset("raw_shards")])
    catalog.edit("a {label}", "the {label}")
    monkeypatch.setattr(syncing, "_REPORT_SECONDS", -1)
    assert syncing.sync_if_changed(catalog.folder, catalog.instance, OWN, None) is None
    assert shown(catalog.instance, "captions/echo") == "..."
    monkeypatch.setattr(syncing, "_REPORT_SECONDS", 1e6)
    assert catalog.sync() == downstream("...", "captions/echo")


def test_a_failure_names_its_images_and_selects_its_assets_for_a_retry(catalog, control):
    instance = catalog.instance
    catalog.edit("a {label}", "the {label}")
    control.set(refuse="the bee")
    with pytest.raises(RunFailed):
        catalog.api.run(quiet=True)
    assert catalog.sync() == downstream("MFM", "captions/echo")
    for asset in (OWN.asset("captions/echo"), OWN.quality):
        [record] = instance.fetch_observations(asset, limit=1).records
        assert r"bee\/3\.jpg" in record.asset_observation.metadata["failed_images"].value

    [run] = instance.get_runs(limit=1)
    [failure] = instance.all_logs(run.run_id, dg.DagsterEventType.STEP_FAILURE)
    assert '"From asset failure"' in failure.dagster_event.step_failure_data.error.message
    plan = instance.get_execution_plan_snapshot(run.execution_plan_snapshot_id)
    assets, _ = instance.run_domain.get_keys_to_reexecute(run.run_id, plan)
    assert {key.to_user_string() for key in assets} == {
        "captions/echo",
        "scores",
        "merged_captions",
    }

    catalog.edit("the {label}", "a {label}")
    assert "captions/echo" not in catalog.sync()
    assert "FAILED" not in shard_checks(instance, "captions/echo", "failed_rate")


def test_checks_run_with_no_partition_and_skip_what_is_not_made(catalog):
    next(catalog.folder.glob("store/merged/000001.*")).unlink()
    checks = {
        dg.AssetCheckKey(OWN.asset("merged_captions"), n) for n in ("rows_reconcile", "up_to_date")
    }
    job = catalog.job().get_subset(asset_selection=set(), asset_check_selection=checks)
    result = job.execute_in_process(instance=catalog.instance)
    assert [(e.check_name, e.partition, e.passed) for e in result.get_asset_check_evaluations()][
        :3
    ] == [("rows_reconcile", shard, True) for shard in ("000000", "000002", None)]
    assert catalog.left() == {"merged_captions": "M.M", "quality_stats": "."}


def test_each_asset_lists_real_columns_and_commands_that_work(catalog, cli):
    graph = build_definitions(Project.open(catalog.folder)).resolve_asset_graph()
    event = catalog.instance.get_latest_materialization_event(OWN.quality).asset_materialization
    assert next(iter(event.metadata)) == "final_captions"
    listed = [("final_captions", event.metadata["columns_of_final_captions"].value)]
    for name in set(ASSETS) - {"image_embeddings"}:
        node = graph.get(dg.AssetKey.from_user_string(name))
        schemas = [value for value in node.metadata.values() if isinstance(value, dg.TableSchema)]
        listed += [(node.metadata["dagster/table_name"], schema) for schema in schemas]
        commands = re.findall(r"^    caption-assets (.*)\\\n(.*)", node.description, re.MULTILINE)
        assert commands
        for command in commands:
            *words, _, cli.project = shlex.split("".join(command))
            assert "key" in cli(*words).out
    assert len(listed) == 7
    for table, schema in listed:
        real = catalog.api.sql(f"select column_name, column_type from (describe {table})")
        assert {(c.name, c.type) for c in schema.columns} == set(tuples(real))


def test_a_host_loses_no_history_and_gets_a_failed_check(catalog, tmp_path):
    definitions = catalog.api.definitions("photos")
    sensor = definitions.resolve_sensor_def("photos_sync_catalog")
    (tmp_path / "home").mkdir()
    with dg.DagsterInstance.local_temp(str(tmp_path / "home")) as host:

        def tick():
            assert not sensor.evaluate_tick(dg.build_sensor_context(instance=host)).run_requests
            return latest_check(host, "photos/captions/echo", "up_to_date")

        assert tick().passed
        catalog.edit("a {label}", "the {label}")
        assert "3 of 3 shards have work left: 000000, 000001, 000002" in tick().description
        assert shown(host, "photos/captions/echo", "photos_shards") == "MMM"
        assert shown(host, "photos/quality_stats") == "M"
        assert not latest_check(host, "photos/quality_stats", "up_to_date").passed
        catalog.edit("the {label}", "a {label}")
        assert tick().passed


def test_a_run_in_its_own_copy_of_the_project_asks_for_a_shared_volume(tmp_path, photos):
    scanned, copy = (CaptionProject(scored_project(tmp_path / n, photos)) for n in "ab")
    (tmp_path / "home").mkdir()
    with dg.DagsterInstance.local_temp(str(tmp_path / "home")) as host:
        scanned.definitions().resolve_job_def("captions_scan").execute_in_process(instance=host)
        job = copy.definitions().resolve_job_def("captions_caption")
        with pytest.raises(dg.Failure, match=r"000000 is not in the store.*a shared volume"):
            job.execute_in_process(instance=host, partition_key="000000")
        assert shown(host, "captions/quality_stats") == "."
