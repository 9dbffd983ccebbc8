"""Whole runs: the CLI, Dagster, workers and DuckDB. torchrun is real where it matters."""

import json
import re

import dagster as dg
import pyarrow.parquet as pq
import pytest

from caption_assets.defs.definitions import build_definitions
from caption_assets.defs.instance import open_instance
from caption_assets.defs.specs import OWN
from caption_assets.project import Project
from caption_assets.system.processes import compute_cores
from caption_assets_tests.support import fakes, inline
from caption_assets_tests.support.pictures import write_photos

pytestmark = pytest.mark.slow
STATUSES = "select status, count(*) from captions group by 1"
KEYS = ["000000", "000001", "000002"]
on_a_thread = pytest.mark.usefixtures("_inline")


@pytest.fixture
def _inline(monkeypatch):
    inline.use(monkeypatch)


def partition_statuses(cli, asset):
    with open_instance(Project.open(cli.project)) as instance:
        partitions = dg.DynamicPartitionsDefinition(name="shards")
        statuses = instance.get_status_by_partition(asset, KEYS, partitions)
        return [statuses[key] and statuses[key].value for key in KEYS]


def test_two_workers_share_the_shards_and_a_second_call_loads_nothing(cli, echo_flags, control):
    control.set(delay=0.25)
    ran = cli("run", *echo_flags, "--workers", 2)
    loads = control.take("loads")
    assert sorted(load["rank"] for load in loads) == [0, 1]
    assert all(load["run"] and load["threads"] == max(1, compute_cores() // 2) for load in loads)
    calls = control.take("calls")
    assert (len(calls), len({call["pid"] for call in calls})) == (12, 2)
    rows = cli.sql("select label, caption from captions join images using (image_id)")
    assert len({row["caption"] for row in rows}) == 12
    assert all(row["caption"].startswith(f"a {row['label']} ") for row in rows)
    assert "echo: 12 captioned" in ran.out
    assert "images/s" in ran.err
    assert not any(noise in ran.err for noise in ("dagster", "DEBUG", "Warning"))
    assert not cli.stamps("chunks/*/*/*")

    before = cli.stamps("**/*.parquet")
    assert "already done" in cli("run", *echo_flags).out
    assert not control.read("loads")
    assert cli.stamps("**/*.parquet") == before
    assert json.loads(cli("status", "--json").out)["next_run"] == []

    with open_instance(Project.open(cli.project)) as instance:
        for asset in (
            OWN.asset("raw_shards"),
            OWN.asset("resized_images"),
            OWN.asset("captions/echo"),
            OWN.asset("merged_captions"),
        ):
            metadata = instance.get_latest_materialization_event(
                asset
            ).asset_materialization.metadata
            assert metadata["dagster/partition_row_count"].value == 4
            assert "jpg" in metadata["preview"].value
            assert asset == OWN.asset("raw_shards") or metadata["images_per_second"].value > 0


def test_one_bad_shard_fails_alone_and_is_retried_alone(cli, echo_flags, photos, control):
    (photos / "bee/3.jpg").rename(write_photos(photos, "bef/0.jpg") / "bef/0.jpg")
    control.set(kill="bef", hold=6)
    cli("prepare", echo_flags[0], "--shard-size", 4)
    cli.edit("max_attempts = 3", "max_attempts = 2")
    ran = cli("run", *echo_flags, code=1)
    assert "echo failed on shard 000001" in ran.err
    assert "bef/0.jpg: it crashes the worker: a worker was ended by SIGKILL" in ran.err
    assert partition_statuses(cli, OWN.asset("resized_images")) == ["MATERIALIZED"] * 3
    for asset in (OWN.asset("captions/echo"), OWN.asset("merged_captions")):
        assert partition_statuses(cli, asset) == ["MATERIALIZED", "FAILED", "MATERIALIZED"]
    assert cli.pairs(STATUSES) == {"ok": 11, "failed": 1}
    with open_instance(Project.open(cli.project)) as instance:
        check = dg.AssetCheckKey(OWN.asset("captions/echo"), "failed_rate")
        history = instance.event_log_storage.get_asset_check_execution_history(check, 10)
        passed = {record.partition: record.status.value == "SUCCEEDED" for record in history}
        assert passed == dict(zip(KEYS, [True, False, True], strict=True))

    control.set()
    control.take("calls")
    before = cli.stamps("**/00000[02].parquet")
    cli("run")
    assert [call["prompt"] for call in control.read("calls")] == ["a bef"]
    assert cli.stamps("**/00000[02].parquet") == before
    assert partition_statuses(cli, OWN.asset("merged_captions")) == ["MATERIALIZED"] * 3
    assert cli.pairs(STATUSES) == {"ok": 12}


@on_a_thread
def test_a_failed_image_is_a_row_and_only_it_is_tried_again(cli, echo_flags, photos, control):
    write_photos(photos, "asp/0.jpg")
    control.set(refuse="asp")
    cli("run", *echo_flags, code=1)
    assert cli.pairs("select key, error from captions where status = 'failed'") == {
        "asp/0.jpg": "the model said no"
    }
    assert "retry 1 images" in cli("status", code=1).out
    control.set()
    control.take("calls")
    cli("run")
    assert len(control.read("calls")) == 1
    assert cli.pairs(STATUSES) == {"ok": 13}


@on_a_thread
def test_a_model_that_cannot_load_is_tried_a_few_times_for_all_shards(cli, echo_flags, control):
    control.set(break_on_load=True)
    ran = cli("run", *echo_flags, code=1)
    assert "shard 000000 and 2 more: RuntimeError: the weights are cursed" in ran.err
    assert len(control.read("loads")) in (3, 4)  # one may have failed before any shard was ready
    assert re.findall(r"Trying again in (\d) s", ran.err) == ["2", "4"]


@on_a_thread
@pytest.mark.acceptance
def test_a_new_prompt_recaptions_and_the_old_one_is_free(cli, echo_flags, control):
    cli("run", *echo_flags)
    first, resized = cli.sql("from captions"), cli.stamps("resized/*/*")
    cli.edit("a {label}", "the {label}")
    assert "caption 12 images with echo: prompt changed" in cli("status", code=1).out
    cli("run")
    assert all(row["caption"].startswith("the ") for row in cli.sql("from captions"))
    assert len(control.take("loads")) == 2
    cli("run", "--prompt", "a {label}")
    assert not control.read("loads")
    assert cli.sql("from captions") == first
    assert cli.stamps("resized/*/*") == resized


@on_a_thread
def test_new_images_and_sources_cost_only_themselves(cli, echo_flags, photos, control, tmp_path):
    cli("run", *echo_flags)
    control.take("calls")
    write_photos(photos, "top.jpg")
    (photos / "ant/0.jpg").unlink()
    (tmp_path / "names.txt").write_text("n1 dog\n")
    cli("run", write_photos(tmp_path / "more", "n1/a.jpg"), "--labels", tmp_path / "names.txt")
    fallback = Project.open(cli.project).config.captioners[0].fallback_prompt
    assert sorted(call["prompt"] for call in control.read("calls")) == sorted([fallback, "a dog"])
    assert cli.pairs(STATUSES) == {"ok": 13}


@on_a_thread
def test_several_models_merge_into_one_table(cli, echo_flags, control):
    control.set(empty="ant", truncate="bee")
    ran = cli(
        "run", *echo_flags, "--model", "python:no.such:Thing", "--model", fakes.OTHER_MODEL, code=2
    )
    assert "Cannot import the plug-in" in ran.err
    quality = {row["captioner"]: row for row in cli.sql("from quality")}
    assert [(row["ok"], row["pending"]) for row in quality.values()] == [(12, 0), (0, 12), (12, 0)]
    assert quality["echo"]["empty_rate"] == pytest.approx(1 / 3)
    flags = "select distinct key[:3], flags from captions where captioner = 'echo'"
    assert cli.pairs(flags) == {"ant": ["empty"], "bee": ["truncated"], "cat": []}
    chosen = cli.pairs("select distinct key[:3], chosen_from from final_captions")
    assert chosen == {"ant": "shout", "bee": "shout", "cat": "echo"}
    merged = pq.read_table(cli.project / "store/merged")
    assert merged.num_rows == 36
    columns = cli.sql("from images")[0].keys() | cli.sql("from captions")[0].keys()
    columns -= {"duplicate_of"}  # which takes all shards
    columns -= {"source_flags", "source_pruned", "source_pruned_flags"}
    assert set(merged.column_names) == columns | {"claims"}


@on_a_thread
def test_one_partition_of_one_asset_brings_its_upstream(cli, echo_flags, control):
    cli("run", *echo_flags)
    cli.edit("size = 512", "size = 32")
    control.take("calls")
    project = Project.open(cli.project)
    with open_instance(project) as instance:
        job = build_definitions(project).resolve_job_def("caption")
        job.execute_in_process(
            instance=instance,
            partition_key="000002",
            asset_selection=[OWN.asset("captions/echo")],
        )
    assert [call["prompt"] for call in control.read("calls")] == ["a cat"] * 4
    assert cli.pairs(STATUSES) == {"ok": 4}


@on_a_thread
def test_every_family_goes_through_the_whole_pipeline(cli, photos, small):
    models = [
        word for name in ("smolvlm", "qwen", "moondream") for word in ("--model", small(name))
    ]
    ran = cli(
        "run",
        photos,
        *models,
        "--max-new-tokens",
        8,
        "--prompt",
        "a {label}",
        "--no-check",
        "--no-score",
    )
    assert ran.err.count("engine native") == 3
    assert cli.pairs(STATUSES) == {"ok": 36}
    assert cli.sql("select max(output_tokens) as n from captions") == [{"n": 8}]

    # An option of one family redoes that family alone, and a caption mode needs no prompt.
    ran = cli("run", "--mode", "long", "--engine", "transformers")
    assert ran.err.count("loaded (") == ran.err.count("engine transformers") == 1
    assert "ignores the prompt setting: mode long has its own" in ran.err
    prompts = "select distinct prompt from captions where captioner like 'moondream%'"
    assert cli.sql(prompts) == [{"prompt": "(long caption mode)"}]


@on_a_thread
def test_a_model_that_talks_nonsense_gets_no_images(cli, photos, small_smolvlm):
    ran = cli("run", photos, "--model", small_smolvlm, code=2)
    assert "was shown a red circle" in ran.err
    assert "--no-check" in ran.err
    assert cli.pairs(STATUSES) == {"pending": 12}
