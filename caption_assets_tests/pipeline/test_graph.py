"""Steps that come from outside."""

import json

import dagster as dg
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from caption_assets import CaptionProject, Step, UsageError, plugins
from caption_assets.defs.instance import open_instance
from caption_assets.pipeline.graph import Graph
from caption_assets.project import Project
from caption_assets.steps.workspace import Workspace
from caption_assets_tests.support import catalog, inline, outside
from caption_assets_tests.support.outside import WordCounts
from caption_assets_tests.support.projects import project, statuses


@pytest.fixture
def register(tmp_path, monkeypatch):
    def install(*classes):
        targets = {kind.__name__: f"{kind.__module__}:{kind.__name__}" for kind in classes}
        outside.install(tmp_path / "site", monkeypatch, plugins.STEPS, **targets)

    return install


@pytest.fixture
def folder(cli, photos, control):
    return project(cli.project, photos, more="[compute]\nretry_seconds = 0", top="shard_size = 4")


def words(folder):
    [results] = folder.glob("store/steps/word_counts/*")
    return [n for f in results.glob("*.parquet") for n in pq.read_table(f)["words"].to_pylist()]


def test_one_class_and_one_registration_reach_dagster_status_estimate_and_gc(
    cli, folder, control, register, monkeypatch
):
    inline.run(folder, monkeypatch)
    inline.use(monkeypatch)
    control.take("calls")
    register(WordCounts)

    before = json.loads(cli("status", "--json", code=1).out)
    assert before["next_run"] == ["make word_counts for 12 images"]
    assert before["steps"]["word_counts"] == {"done": 0, "left": 3}
    assert "word_counts" in cli("estimate").out
    control.take("calls")
    cli("run")
    assert (words(folder), control.read("calls")) == ([3] * 12, [])
    cli("status")

    specs = CaptionProject(folder).definitions("mine").resolve_all_asset_specs()
    [spec] = [spec for spec in specs if spec.key == dg.AssetKey(["mine", "word_counts"])]
    assert [dep.asset_key.path for dep in spec.deps] == [["mine", "captions", "echo"]]
    assert spec.description == "How many words each caption has."
    with open_instance(Project.open(folder)) as instance:
        assert catalog.shown(instance, "word_counts") == "MMM"

    assert "word_counts" not in cli("gc").out
    [old] = folder.glob("store/steps/word_counts/*")
    monkeypatch.setattr(WordCounts, "version", "2")
    assert "make word_counts for 12 images" in cli("status", code=1).out
    assert "step word_counts, version 1" in " ".join(cli("gc").out.split())
    cli("gc", "--delete")
    assert list(old.glob("*.parquet"))
    cli("gc", "--captions", old.name, "--delete")
    assert not list(old.glob("*"))


def test_an_outside_step_is_made_again_only_where_its_input_changed(
    cli, folder, photos, register, monkeypatch
):
    register(WordCounts)
    assert inline.run(folder, monkeypatch) == []
    before = cli.stamps("steps/*/*/*.parquet")
    (photos / "bee/0.jpg").unlink()
    assert inline.run(folder, monkeypatch) == []
    after = cli.stamps("steps/*/*/*.parquet")
    assert [file.stem for file in after if after[file] != before[file]] == ["000001"]
    assert words(folder) == [3] * 11
    (photos / "bee/1.jpg").unlink()
    assert inline.run(folder, monkeypatch) == []
    assert words(folder) == [3] * 10
    (photos / "cat").rename(photos / "big cat")
    assert inline.run(folder, monkeypatch) == []
    assert sorted(words(folder)) == [3] * 6 + [4] * 4
    project(folder, photos, prompt="it is a {label}", top="shard_size = 4")
    assert inline.run(folder, monkeypatch) == []
    assert sorted(words(folder)) == [5] * 6 + [6] * 4


class Everything(Step):
    name = "everything"
    inputs = ("image_embeddings", "captions")

    def make(self, shard):
        return self.read("captions", shard).join(self.read("image_embeddings", shard), "image_id")


def test_it_can_read_embeddings_and_all_captions(cli, judged, register):
    register(Everything)
    judged({f"{n}.jpg": ("A dog.", "A cat.") for n in range(3)})
    [file] = cli.project.glob("store/steps/everything/*/*.parquet")
    rows = pq.read_table(file).to_pylist()
    found = sorted((row["captioner"], row["caption"], len(row["embedding"])) for row in rows)
    assert found == [("a", "A dog.", 6)] * 3 + [("b", "A cat.", 6)] * 3


class Fussy(Step):
    name = "fussy"
    inputs = ("raw_shards",)

    def make(self, shard):
        if "bee" in self.read("raw_shards", shard)["label"].to_pylist():
            raise ValueError("no bees")
        return pa.table({"fine": [True]})


class Second(Step):
    name = "a_second"
    inputs = ("fussy", "captions")

    def make(self, shard):
        return self.read("fussy", shard)


def test_its_error_fails_one_shard_of_it_and_of_what_reads_it(folder, register, monkeypatch):
    register(Fussy, Second)
    assert inline.run(folder, monkeypatch) == [
        "Shard 000001, fussy: ValueError: no bees",
        "Shard 000001, a_second: it lacks fussy; materialize fussy first",
    ]
    assert statuses(folder) == {"ok": 12}
    assert len(list(folder.glob("store/steps/a_second/*/*.parquet"))) == 2


@pytest.mark.parametrize(
    ("attribute", "value", "message"),
    [
        ("inputs", ("a_second",), "form a cycle"),
        ("inputs", ("resized",), "the input 'resized', which this project lacks"),
        ("name", "scores", "a step scores already"),
        ("name", "../up", "lower-case letters"),
    ],
)
def test_a_wrong_declaration_is_refused(folder, register, monkeypatch, attribute, value, message):
    register(Fussy, Second)
    monkeypatch.setattr(Fussy, attribute, value)
    with pytest.raises(UsageError, match=message):
        Graph(Workspace(Project.open(folder)))
