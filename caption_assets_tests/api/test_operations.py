"""What follows a run, from Python: typed results, and exceptions for what goes wrong."""

import dataclasses
import json

import numpy as np
import pyarrow as pa
import pytest

from caption_assets import CaptionProject, EditResult, RedoResult, RunFailed, UsageError
from caption_assets.api import search
from caption_assets_tests.support import fakes

ROWS = {"a.jpg": ("An ant.", "One ant."), "b.jpg": ("A bee.", "One bee."), "c.jpg": ("", "")}


@pytest.fixture
def project(cli, judged, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    judged(ROWS, "[flags]\nmismatch_below = -1")
    return CaptionProject(cli.project)


def finals(project):
    return {row["key"]: row["caption"] for row in project.table().to_pylist()}


def test_an_edit_comes_from_a_file_from_dicts_or_from_a_table(project, tmp_path):
    (tmp_path / "edits.csv").write_text("key,caption\nc.jpg,A cat.\n")
    assert project.edit("edits.csv") == EditResult(corrected=1)
    assert project.edit([{"key": "a.jpg", "exclude": True}]) == EditResult(excluded=1)
    assert finals(project).keys() == {"b.jpg", "c.jpg"}
    rows = pa.table({"key": ["a.jpg", "b.jpg"], "exclude": [False, False]})
    assert project.edit(rows) == EditResult(taken_back=1, unchanged=1)
    assert len(finals(project)) == 3


def test_an_export_says_what_it_holds_and_raises_if_originals_are_gone(project, tmp_path, capfd):
    result = project.export("out", format="jsonl", quiet=True)
    assert capfd.readouterr() == ("", "")
    lines = (result.folder / "captions.jsonl").read_text().splitlines()
    assert {row["key"]: row["caption"] for row in map(json.loads, lines)} == finals(project)
    assert (result.exported, result.left_out) == (2, {"with only flagged captions": 1})
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.exported = 0
    (tmp_path / "in/a.jpg").unlink()
    with pytest.raises(RunFailed, match="lacks 1 images"):
        project.export("fewer")
    assert project.export("known", allow_missing=True).missing == 1


def test_a_redo_returns_its_run_and_raises_for_what_fails(project, control):
    assert project.redo("false", prompt="x") == RedoResult(images=0, captioner=None, run=None)
    result = project.redo("chosen_from is null", model=fakes.MODEL, name="again", prompt="cat")
    assert (result.images, result.captioner, result.run.final_captions) == (1, "again", 3)
    assert [(c.name, c.ok) for c in result.run.captioners if c.name == "again"] == [("again", 1)]
    control.set(refuse="dog")
    with pytest.raises(RunFailed, match="the model said no"):
        project.redo("key = 'a.jpg'", model=fakes.MODEL, prompt="dog")


def test_report_search_and_gc_return_what_they_did(project, monkeypatch):
    report = project.report()
    assert (report.images, report.final_captions) == (3, 2)
    assert report.page.read_text().count("data:image/jpeg") >= report.cards > 0

    monkeypatch.setattr(search, "embed_texts", lambda *_: np.ones((1, 3), np.float32))
    hits = project.search("an insect", limit=np.int64(3))
    assert [hit.score for hit in hits] == sorted((hit.score for hit in hits), reverse=True)
    assert {hit.key: hit.caption for hit in hits} == {**finals(project), "c.jpg": None}

    (left := project.folder / "store/merged/.left.tmp").write_bytes(bytes(1000))
    [item] = project.gc().items
    assert (item.kind, item.bytes, item.deleted, left.exists()) == ("leftovers", 1000, False, True)
    assert (project.gc(delete=True).bytes, left.exists()) == (1000, False)


def test_a_trial_and_an_estimate_save_nothing(photos, judged, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    project, before = CaptionProject("new"), set(tmp_path.iterdir())
    result = project.trial(photos, models=fakes.MODEL, prompts=["a {label}", "plain"], images=3)
    assert [column.prompt for column in result.columns] == ["a {label}", "plain"]
    assert [c.prompt for c in result.columns[0].captions] == [
        f"a {c.key.partition('/')[0]}" for c in result.columns[1].captions
    ]
    assert len(repr(result)) < 400
    estimate = project.estimate(photos, models=fakes.MODEL, images=2, select={"limit": 5})
    assert [step.images for step in estimate.steps] == [5, 5]
    assert set(tmp_path.iterdir()) == before


def test_a_wrong_argument_is_a_usage_error(project):
    for call, message in (
        (lambda: project.export("out", format="tar"), "Choose from parquet"),
        (lambda: project.export("out", pack_images=0), "pack_images must be at least 1"),
        (lambda: project.export(3), "out must be a str or a path"),
        (lambda: project.export(), "Give --out DIR, or --in-place"),
        (lambda: project.search("x", limit=1.5), "limit must be a whole number"),
        (lambda: project.trial(images=1001), "at most 1,000"),
        (lambda: project.trial(prompts=[1]), "Each of prompts"),
        (lambda: project.estimate(price_per_hour=-1), "price_per_hour"),
        (lambda: project.redo("true", promt="x"), "Did you mean prompt"),
        (lambda: project.redo("true", only="0" * 16), "sets `only` itself"),
        (lambda: project.edit({"key": "a.jpg"}), "a list of dicts"),
        (lambda: project.gc(delete=True, captions="nope"), "nope is not among"),
    ):
        with pytest.raises(UsageError, match=message):
            call()
