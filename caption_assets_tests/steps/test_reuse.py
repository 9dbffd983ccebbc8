"""No picture is captioned twice with one prompt."""

import os
import random
import shutil

import pytest

from caption_assets.execution.worker.feed import Reader
from caption_assets.steps.reuse import ReuseIndex
from caption_assets.store.store import shard_of
from caption_assets_tests.support import fakes, inline
from caption_assets_tests.support.pictures import write_photos
from caption_assets_tests.support.projects import Notes, project, table
from caption_assets_tests.support.sources import JPEGS, tar_bytes, write_files


@pytest.fixture
def cost(tmp_path, control, monkeypatch):
    """Runs the project, and gives the prompts that the model got."""

    def run(problems=0):
        assert len(inline.run(tmp_path / "project", monkeypatch)) == problems
        return sorted(call["prompt"] for call in control.take("calls"))

    return run


@pytest.mark.acceptance
def test_touching_renaming_copying_and_moving_1000_images_is_free(cli, control, tmp_path):
    folder = write_photos(tmp_path / "in", *(f"a/{n}.jpg" for n in range(1000)))
    cli("run", folder, "--model", fakes.MODEL, "--shard-size", 400)
    assert len(control.take("calls")) == 1000
    control.take("loads")
    captions = "select distinct content_hash, caption from captions join images using (image_id)"
    expected = cli.pairs(captions)
    for change, count in (
        (lambda: [os.utime(file, (1, 1)) for file in folder.glob("a/*")], 1000),
        (lambda: [f.rename(f.with_stem(f"x{f.stem}")) for f in list(folder.glob("a/*"))], 1000),
        (lambda: (folder / "a").rename(folder / "b"), 1000),
        (lambda: shutil.copytree(folder / "b", folder / "c"), 2000),
    ):
        change()
        assert "reused 1,000 captions" in cli("run").err
        assert not control.read("loads")
        assert cli.pairs("select status, count(*) from captions group by 1") == {"ok": count}
        assert cli.pairs(captions) == expected
    write_photos(folder, *(f"b/new{n}.jpg" for n in range(10)))
    cli("run")
    assert len(control.read("calls")) == 10


def test_copies_within_one_run_cost_one_call_for_each_prompt(tmp_path, cost):
    files = {f"{label}/{n}.jpg": JPEGS[n % 2] for label in ("ant", "bee") for n in range(7)}
    folder = project(tmp_path / "project", write_files(tmp_path / "in", files))
    assert cost() == ["a ant"] * 2 + ["a bee"] * 2
    assert [row[5] for row in table(folder)] == ["ok"] * 14
    assert len({row[6] for row in table(folder)}) == 4


def test_copies_of_a_failed_image_fail_with_it_and_recover_with_it(tmp_path, cost, control):
    files = {f"ant/{n}.jpg": JPEGS[0] for n in range(5)}
    folder = project(tmp_path / "project", write_files(tmp_path / "in", files))
    control.set(refuse="ant")
    assert cost(problems=4) == ["a ant"]
    assert [row[5] for row in table(folder)] == ["failed"] * 5
    control.set()
    assert cost() == ["a ant"]


def test_a_copy_does_not_wait_for_a_shard_that_fails(tmp_path, cost, monkeypatch):
    files = {"0.jpg": JPEGS[0], "0.txt": "bad", "1.jpg": JPEGS[1], "2.jpg": JPEGS[1]}
    source, once = write_files(tmp_path / "in", files), "[compute]\nmax_attempts = 1"
    project(tmp_path / "project", source, "{source_text}", once, "shard_size = 2")
    read = Reader.read

    def unreadable(reader, key, rows):
        if key == "000000":
            raise OSError("the disk hiccuped")
        return read(reader, key, rows)

    monkeypatch.setattr(Reader, "read", unreadable)
    assert len(cost(problems=2)) == 1
    assert [row[5] for row in table(tmp_path / "project")] == ["pending", "pending", "ok"]


def test_only_what_changes_the_models_input_costs(tmp_path, photos, cost):
    names = write_files(tmp_path, {"names.txt": "ant\tant\nbee\tbea\n"}) / "names.txt"
    labels = f'labels = "{names}"'
    project(tmp_path / "project", photos, more=labels)
    assert len(cost()) == 12
    names.write_text("ant\tant\nbee\tbee\n")
    assert cost() == ["a bee"] * 4
    project(tmp_path / "project", photos, more=f"{labels}\n[resize]\nmin_side = 2")
    assert cost() == []
    files = {str(file.relative_to(photos)): file.read_bytes() for file in photos.glob("*/*")}
    project(tmp_path / "project", write_files(tmp_path, {"a.tar": tar_bytes(files)}) / "a.tar")
    assert cost() == []
    project(tmp_path / "project", photos, more="[resize]\nsize = 20")
    assert len(cost()) == 12


def test_a_prompt_over_the_limit_fails_with_no_call(tmp_path, cost):
    files = {"a.jpg": JPEGS[0], "a.txt": "x" * 100_001, "b.jpg": JPEGS[1], "b.txt": "<image>"}
    folder = project(tmp_path / "project", write_files(tmp_path / "in", files), "{source_text}")
    assert cost(problems=2) == ["<image>"]
    assert [row[5] for row in table(folder)] == ["failed", "ok"]


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(n, marks=pytest.mark.acceptance) for n in range(2, 10))]
)
def test_any_history_ends_as_a_fresh_project_would(tmp_path, control, monkeypatch, seed):
    rng, source = random.Random(seed), write_files(tmp_path / "in", {"keep.jpg": JPEGS[0]})
    settings = {"prompt": "a {label}", "more": ""}
    for step in range(10):
        for _ in range(rng.randint(1, 6)):
            file = source / rng.choice(["ant", "bee"]) / f"{rng.randrange(5)}.jpg"
            action = rng.choice(["write"] * 4 + ["break", "text", "delete", "rename", "settings"])
            if action in ("write", "break", "text"):
                content = {
                    "write": rng.choice(JPEGS[:6]),
                    "break": b"junk",
                    "text": rng.choice("xy"),
                }
                file = file.with_suffix(".txt") if action == "text" else file
                write_files(file.parent, {file.name: content[action]})
                os.utime(file, (step, rng.randrange(10**9)))
            elif action == "settings":
                limit = f"[select]\nlimit = {rng.randint(1, 9)}"
                settings = {
                    "prompt": rng.choice(["a {label}", "{source_text}"]),
                    "more": rng.choice(["", limit, "[resize]\nmin_side = 3"]),
                }
            elif file.exists():
                file.unlink() if action == "delete" else file.rename(
                    file.with_stem(str(rng.randrange(5)))
                )
        folder = project(tmp_path / "project", source, **settings)
        assert not inline.run(folder, monkeypatch, rng if step % 3 else None)
    assert inline.run(folder, monkeypatch) == []
    assert inline.run(fresh := project(tmp_path / "fresh", source, **settings), monkeypatch) == []
    assert table(folder) == table(fresh)
    assert {row[5] for row in table(folder)} <= {"ok", None}


def test_a_lost_spec_is_written_again_or_its_cost_is_named(cost, photos, tmp_path, monkeypatch):
    folder = project(tmp_path / "project", photos, prompt="say it")
    cost()
    specs = {file: file.read_text() for file in folder.glob("store/*/*/spec.json")}
    for file in specs:
        file.unlink()
    (photos / "ant").rename(photos / "ants")
    assert cost() == []
    assert {file: file.read_text() for file in specs} == specs

    next(folder.glob("store/captions/*/spec.json")).unlink()
    project(folder, photos, prompt="say more")
    inline.run(folder, monkeypatch, progress=(notes := Notes()))
    assert "has lost its spec.json" in notes.text


def test_a_new_image_reads_only_the_captions_of_its_twin(tmp_path, photos, cost, monkeypatch):
    project(tmp_path / "project", photos)
    cost()
    read, keys = [], ReuseIndex._keys
    monkeypatch.setattr(ReuseIndex, "_keys", lambda i, name: read.append(name) or keys(i, name))
    shutil.copy(photos / "bee/1.jpg", photos / "bee/twin.jpg")
    write_photos(photos, "bee/new.jpg")
    assert cost() == ["a bee"]
    assert {shard_of(name) for name in read} == {"000001", "000004"}


@pytest.mark.parametrize("content", [None, b"", b"no database" * 999])
def test_a_lost_or_damaged_index_costs_no_caption(tmp_path, photos, cost, content):
    folder = project(tmp_path / "project", photos)
    cost()
    [index] = folder.glob(".scratch/reuse/*")
    index.unlink() if content is None else index.write_bytes(content)
    (photos / "bee/1.jpg").rename(photos / "bee/renamed.jpg")
    assert cost() == []


def test_keys_with_one_hash_are_told_apart(tmp_path, photos, cost, monkeypatch):
    monkeypatch.setattr("caption_assets.steps.reuse._hash", lambda key: 7)
    folder = project(tmp_path / "project", photos)
    assert len(cost()) == 12
    (photos / "cat/1.jpg").rename(photos / "cat/renamed.jpg")
    write_photos(photos, "cat/new.jpg")
    assert cost() == ["a cat"]
    assert len({row[6] for row in table(folder)}) == 13


def test_a_redo_writes_only_its_own_shard(cli, judged, monkeypatch):
    judged({f"{n}.jpg": (f"A dog {n}.", f"A cat {n}.") for n in range(9)})
    before = cli.stamps("**/*.parquet")
    cli("redo", "--where", "key = '4.jpg'", "--prompt", "again .drib A")
    after = cli.stamps("**/*.parquet")
    assert {file.stem for file in after if after[file] != before.get(file)} == {"000001"}
    cli("status")
