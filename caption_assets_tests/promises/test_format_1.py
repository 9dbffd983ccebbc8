"""A store that release 0.1.0 wrote. Nothing under format_1/ may ever be changed.

It has a folder and two containers; a removed, a rejected and a failed image; edits; and a redo that
was stopped before its chunk was folded.
"""

import json
import os
import shutil
from pathlib import Path

import pytest

from caption_assets.config.schema import CaptionerSettings, Resize
from caption_assets.models.options import effective
from caption_assets.project import Project
from caption_assets.steps.progress import Progress
from caption_assets.steps.workspace import Workspace
from caption_assets.store.fingerprints import caption_spec, fingerprint, resize_spec, score_spec
from caption_assets.tables.build import build_tables
from caption_assets_tests.support import inline
from caption_assets_tests.support.pictures import write_photos
from caption_assets_tests.support.projects import table

FROZEN = Path(__file__).with_name("format_1")
TIME = 1_700_000_000  # of the sources' files, which git does not keep
QUERIES = {
    "images": "select image_id, source, key, shard, status, label, source_text, width, height, "
    "content_hash, metadata::varchar, source_score from images order by key",
    "captions": "select key, captioner, status, caption, error, prompt, finish_reason, "
    "output_tokens, fingerprint, score from captions order by key, captioner",
    "edits": "select image_id, content_hash, caption, exclude from edits order by image_id",
}
SETTINGS = {
    "defaults": ("smolvlm", {}),
    "labels": ("smolvlm", {"prompt": "a {label}", "fallback_prompt": "b"}),
    "sampling": ("smolvlm", {"temperature": 0.7, "top_p": 0.9, "seed": 1}),
    "options": ("smolvlm", {"tiling": True, "first_sentence": True, "quantize": "int8"}),
    "qwen": ("qwen2_5_vl", {"pixel_budget": 78400, "dtype": "bf16", "repetition_penalty": 1.1}),
    "moondream": ("moondream1", {}),
    "moondream asked": ("moondream1", {"prompt": "What is it?", "max_crops": 1}),
    "endpoint": ("endpoint", {"tiling": True, "max_new_tokens": 64}),
}


def rows(folder):
    return {name: list(map(list, table(folder, sql))) for name, sql in QUERIES.items()}


def fingerprints():
    specs = {
        "resize": resize_spec(Resize()),
        "filters": resize_spec(Resize(size=256, crop=True, min_side=64, max_aspect=3)),
        "scores": score_spec("m@1", Resize()),
    }
    for name, (kind, keys) in SETTINGS.items():
        settings = effective(CaptionerSettings(name="a", model="m", **keys), kind)
        specs[name] = caption_spec(settings, "m@1", Resize(), {"n1": "tench"})
    return {name: fingerprint(spec) for name, spec in specs.items()}


@pytest.fixture
def old(cli, tmp_path):
    shutil.copytree(FROZEN, tmp_path, dirs_exist_ok=True)
    for file in tmp_path.rglob("*"):
        os.utime(file, (TIME, TIME))
    return cli.project


def test_fingerprints_never_change():
    assert fingerprints() == json.loads((FROZEN / "fingerprints.json").read_text())


@pytest.mark.parametrize("merged", [True, False])
def test_it_opens_whole(old, merged):
    if not merged:
        shutil.rmtree(old / "store/merged")
    build_tables(Workspace(Project.open(old)), Progress())
    assert rows(old) == json.loads((FROZEN / "tables.json").read_text())


def test_only_what_it_lacked_is_done(old, cli, control, monkeypatch, tmp_path):
    pixels = cli.stamps("resized/*/*")
    assert inline.run(old, monkeypatch) == []
    assert [call["prompt"] for call in control.read("calls")] == ["a cat"]
    assert not any(call["embedded"] for call in control.read("scored"))
    assert cli.stamps("resized/*/*") == pixels
    cli("export", "--format", "jsonl", "--keep-flagged", "--out", tmp_path / "out")
    assert len(list(tmp_path.glob("out/images/*/*"))) == 4


def test_a_filter_measures_its_stored_pictures(old, cli, control, monkeypatch):
    pixels, ok = cli.stamps("resized/*/*"), "from images where status = 'ok'"
    with (old / "captions.toml").open("a") as config:
        config.write('\n[filter]\nwhere = "brightness > 0 and sharpness >= 0"\n')
    assert inline.run(old, monkeypatch) == []
    assert table(old, f"select count(*) = count(entropy), count(skipped) {ok}") == [(True, 1)]
    assert [call["prompt"] for call in control.read("calls")] == ["a cat"]
    assert cli.stamps("resized/*/*") == pixels
    cli("gc", "--delete", "--removed")
    assert table(old, f"select count(*) = count(entropy) {ok}") == [(True,)]


def test_new_images_have_the_old_ones_hashed_in_the_same_way(old, cli, control, monkeypatch):
    measured = "select count(*) = count(entropy) from images where status = 'ok'"
    assert inline.run(old, monkeypatch) == []
    assert table(old, measured) == [(False,)]
    write_photos(old.parent / "photos", "dog/1.jpg")
    assert inline.run(old, monkeypatch) == []
    assert table(old, measured) == [(True,)]
    assert [call["prompt"] for call in control.read("calls")] == ["a cat", "a dog"]


def test_its_containers_are_read_again_for_a_new_size(old, cli, control, monkeypatch):
    cli.edit("size = 16", "size = 20")
    assert inline.run(old, monkeypatch) == []
    assert table(old, "select count(*) from captions where status = 'ok'") == [(5,)]
    assert table(old, "select count(skipped) from images") == [(1,)]


@pytest.mark.parametrize("command", ["run", "status", "gc", "report"])
def test_a_newer_format_is_refused_and_left_alone(old, cli, command):
    (old / "store/store.json").write_text('{"format": 2}')
    before = cli.stamps("**/*")
    assert "has format 2, and this version reads format 1. Upgrade" in cli(command, code=2).err
    assert cli.stamps("**/*") == before


def test_a_store_from_before_the_freeze_is_refused(old, cli):
    file = old / "store/scans/000001.json"
    file.write_text(file.read_text().replace('"writer"', '"other"'))
    assert "before the first release" in cli("run", code=2).err
