"""`edit` and `redo`."""

import contextlib
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from caption_assets import CaptionProject
from caption_assets.api import edits, search
from caption_assets.errors import UsageError
from caption_assets.project import Project
from caption_assets.steps.decisions import renames
from caption_assets.steps.progress import Progress
from caption_assets.steps.workspace import Workspace
from caption_assets.system.locks import hold
from caption_assets.tables import build
from caption_assets_tests.support import fakes, inline
from caption_assets_tests.support.pictures import encode, picture, write_photos
from caption_assets_tests.support.projects import Notes, project, table

ROWS = {
    "x/0.jpg": ("A dog.", ""),
    "x/1.jpg": ("A wrong cat.", ""),
    "2.jpg": ("A bird.", ""),
    "3.jpg": ("", ""),
}
FINAL = "select key, chosen_from || ': ' || caption from final_captions"


@pytest.fixture
def edit(cli, judged, tmp_path):
    judged(ROWS)

    def do(text, encoding="utf-8", code=0):
        (tmp_path / "fix.csv").write_bytes(text.encode(encoding))
        return cli("edit", tmp_path / "fix.csv", code=code)

    return do


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ('key,caption,exclude\nx/1.jpg,"\'=é, a cat",\n2.jpg,,true\n', "utf-8"),
        (
            "My fixes\r\n\r\nKey;Caption;Exclude\r\nx\\1.jpg;=é, a cat;FALSE\r\n2.jpg;;x\r\n",
            "utf-16",
        ),
    ],
)
def test_edits_win_and_survive_until_the_picture_changes(
    cli, judged, edit, tmp_path, text, encoding
):
    assert "1 corrected, 1 excluded" in edit(text, encoding).out
    assert "2 unchanged" in edit(text, encoding).out
    (cli.project / "captions.duckdb").unlink()
    judged({**ROWS, "x/1.jpg": ("A fine cat.", "")})
    assert cli.pairs(FINAL) == {"x/0.jpg": "a: A dog.", "x/1.jpg": "edit: =é, a cat"}

    assert "1 unchanged, 1 taken back" in edit("key,exclude\nx/1.jpg,no\n2.jpg,\n").out
    (tmp_path / "in/x/1.jpg").write_bytes(encode(picture(99)))
    judged(ROWS)
    assert cli.pairs(FINAL) == {"x/0.jpg": "a: A dog.", "2.jpg": "a: A bird."}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("key,caption\n2.jpg,Fine\nnone.jpg,x\n", "line 3: key 'none.jpg': no ok image has it"),
        ("key,caption\n2.jpg,One\n2.jpg,Two\n", "an earlier row says otherwise"),
        ("key,exclude\n2.jpg,maybe\n", "write true or false"),
        ("key,content_hash,caption\n2.jpg,abc,x\n", "has changed since"),
        ("name,words\n2.jpg,x\n", "It needs `key`"),
        ("", "It needs `key`"),
    ],
)
def test_a_wrong_file_imports_nothing(cli, edit, text, cause):
    assert cause in edit(text, code=2).err
    assert not cli.stamps("edits/*")


def test_rows_from_python_are_edits_too(cli, judged):
    judged(ROWS)

    def apply(*rows):
        return edits.apply_edits(Workspace(Project.open(cli.project)), iter(rows), Progress())

    [(bird,)] = table(cli.project, "select image_id from images where key = '2.jpg'")
    done = apply({"key": "x/1.jpg", "caption": "'=a cat"}, {"image_id": bird, "exclude": np.True_})
    assert done == {"corrected": 1, "excluded": 1}
    assert cli.pairs(FINAL) == {"x/0.jpg": "a: A dog.", "x/1.jpg": "edit: '=a cat"}

    for row, cause in [
        ({"key": "none.jpg", "caption": "x"}, "key 'none.jpg': no ok image has it"),
        ({"key": "2.jpg", "exclude": "maybe"}, "exclude is 'maybe'"),
        ({"key": "2.jpg", "text": "x"}, "has the columns key, text"),
        ({"key": "2.jpg", "caption": ["x"]}, "caption is .*; give text"),
        ({"key": "2.jpg", "caption": "\ud800"}, "caption is not valid Unicode"),
        ("key", "is a str; give a list of dicts"),
    ]:
        with pytest.raises(UsageError, match=f"row 2: {cause}"):
            apply({"key": "3.jpg", "caption": "Fine."}, row)
    assert len(cli.stamps("edits/*")) == 1

    done = apply({"key": "x/1.jpg", "caption": float("nan")}, {"key": "2.jpg", "caption": None})
    assert done == {"taken back": 1, "unchanged": 1}
    assert cli.pairs(FINAL) == {"x/0.jpg": "a: A dog."}


def test_redo_captions_just_the_frozen_images(cli, judged, control, tmp_path):
    judged(ROWS)
    control.take("calls")
    where = "chosen_from is null\n or caption = '\"; drop table x'"
    cli("redo", "--where", where, "--model", fakes.MODEL, "--prompt", "again")
    assert [call["prompt"] for call in control.take("calls")] == ["again"] * 2
    counts = "select captioner, [images, ok] from quality"
    assert cli.pairs(counts) == {"a": [4, 4], "b": [4, 4], "echo_redo": [2, 2]}
    assert cli.pairs("select key, chosen_from from final_captions")["3.jpg"] == "echo_redo"

    write_photos(tmp_path / "in", "4.jpg")
    (tmp_path / "in/3.jpg").rename(tmp_path / "in/5.jpg")
    cli("run", "--model", fakes.OTHER_MODEL, "--prompt", "other")
    assert {call["prompt"] for call in control.read("calls")} == {"other"}
    assert cli.pairs(counts) == {"shout": [5, 5], "echo_redo": [2, 2]}
    cli("status")


def test_with_no_scores_a_redo_wins_and_it_skips_what_is_excluded(cli, edit):
    edit("key,exclude\nx/1.jpg,true\n")
    cli.edit("enabled = true", "enabled = false")
    cli("redo", "--where", "key like 'x/%'", "--prompt", "say " + "A pug."[::-1], "--name", "again")
    assert cli.pairs(FINAL) == {"x/0.jpg": "again: A pug.", "2.jpg": "a: A bird."}
    assert cli.pairs("select captioner, images from quality")["again"] == 1


def test_a_redo_that_cannot_help_changes_nothing(cli, judged):
    judged(ROWS)
    before = (cli.project / "captions.toml").read_text()
    assert "No image" in cli("redo", "--where", "false", "--prompt", "x").err
    assert "The columns are" in cli("redo", "--where", "nope = 1", "--prompt", "x", code=2).err
    assert "--where" in cli("redo", "--where", "key::int > 0", "--prompt", "x", code=2).err
    assert "Give another" in cli("redo", "--where", "true", code=2).err
    assert (cli.project / "captions.toml").read_text() == before


@pytest.fixture
def plain(cli, control, photos, monkeypatch, tmp_path):
    """A project of `photos` that has not run, and functions that run and edit it."""
    inline.use(monkeypatch)
    project(cli.project, photos, prompt="say {label}", top="shard_size = 4")

    def run():
        notes = Notes()
        assert inline.run(cli.project, monkeypatch, progress=notes) == []
        return notes.text

    def edit(*rows):
        (tmp_path / "fix.csv").write_text("\n".join(["key,caption,exclude", *rows]))
        return cli("edit", tmp_path / "fix.csv")

    return run, edit


SKIPPED = "select key from images where skipped = 'excluded' order by key"
CORRECTED = "select key, caption from final_captions where chosen_from = 'edit'"


@pytest.mark.parametrize("running", [False, True])
@pytest.mark.parametrize("reader", ["export", "sql", "api"])
def test_the_next_command_sees_an_edit_that_was_stopped(cli, edit, tmp_path, reader, running):
    def stop(*_):
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(build._Build, "_write", stop)
        edit("key,caption,exclude\nx/1.jpg,A cat.,\n2.jpg,,true\n", code=130)
    cli("status", code=1)
    with hold(Project.open(cli.project).run_lock if running else tmp_path / "other", "", print):
        if reader == "export":
            cli("export", "--format", "sidecar", "--out", tmp_path / "out")
            found = [file.read_text().strip() for file in tmp_path.glob("out/**/*.txt")]
        elif reader == "sql":
            found = cli.pairs("select key, caption from final_captions").values()
        else:
            found = CaptionProject(cli.project).table()["caption"].to_pylist()
    assert sorted(found) == ["A cat.", "A dog."]


def test_two_edits_of_one_image_at_once_both_hold(cli, judged, tmp_path, monkeypatch):
    judged(ROWS)
    save, both = edits.save_edits, threading.Barrier(2)

    def save_together(*arguments):  # each has read the store by now, unless they take turns
        with contextlib.suppress(threading.BrokenBarrierError):
            both.wait(0.5)
        save(*arguments)

    def run(name, text):
        (tmp_path / name).write_text(text)
        edits.import_edits(Workspace(Project.open(cli.project)), tmp_path / name, Progress())

    monkeypatch.setattr(edits, "save_edits", save_together)
    with ThreadPoolExecutor(2) as pool:
        texts = ["key,caption\n2.jpg,A robin.", "key,exclude\n2.jpg,true"]
        list(pool.map(run, ["a.csv", "b.csv"], texts))
    assert table(cli.project, "select caption, exclude from edits") == [("A robin.", True)]


def test_an_edit_from_another_machine_meanwhile_holds_too(cli, edit, monkeypatch):
    save = edits.save_edits

    def overtaken(store, name, mine, *where):
        monkeypatch.setattr(edits, "save_edits", save)
        save(store, name, [{**mine[0], "caption": None, "exclude": True}], *where)
        save(store, name, mine, *where)

    monkeypatch.setattr(edits, "save_edits", overtaken)
    edit("key,caption\n2.jpg,A robin.")
    assert table(cli.project, "select caption, exclude from edits") == [("A robin.", True)]


LONGER = ("source", "copy, then delete", "gc")


@pytest.mark.parametrize(
    "how", ["folder", *(pytest.param(how, marks=pytest.mark.acceptance) for how in LONGER)]
)
def test_edits_and_redos_follow_renamed_pictures(cli, plain, photos, control, how):
    run, edit = plain
    cli.edit("say {label}", "say it")
    run()
    edit("ant/0.jpg,An ant.,", "ant/1.jpg,,true")
    cli("redo", "--where", "key = 'ant/2.jpg'", "--prompt", "again", "--name", "again")
    control.take("calls")
    old = "ant"
    for new in ("ants", "emmets", "ant"):
        if how == "copy, then delete":
            shutil.copytree(photos / old, photos / new)
            run()
            shutil.rmtree(photos / old)
        else:
            (photos / old).rename(photos / new)
        if how == "source":
            cli.edit('[[sources]]\nname = "s', '[[sources]]\nname = "ss')
        assert "lapsed" not in run()
        if how == "gc":
            cli("gc", "--removed", "--delete")
            assert "lapsed" not in run()
        assert table(cli.project, SKIPPED) == [(f"{new}/1.jpg",)]
        assert table(cli.project, CORRECTED) == [(f"{new}/0.jpg", "An ant.")]
        chosen = cli.pairs("select key, chosen_from from final_captions")
        assert (len(chosen), chosen[f"{new}/2.jpg"]) == (11, "again")
        old = new
    assert not control.read("calls")
    cli("status")


@pytest.mark.acceptance
def test_an_edit_that_has_moved_can_be_changed_and_taken_back(cli, plain, photos):
    run, edit = plain
    run()
    edit("ant/0.jpg,An ant.,", "ant/1.jpg,,true")
    (photos / "ant").rename(photos / "ants")
    run()
    assert "1 corrected, 1 taken back" in edit("ants/0.jpg,A red ant.,", "ants/1.jpg,,").out
    (photos / "ants").rename(photos / "ant")
    assert "lapsed" not in run()
    assert table(cli.project, CORRECTED) == [("ant/0.jpg", "A red ant.")]
    assert table(cli.project, SKIPPED) == []


def test_an_excluded_duplicate_never_passes_its_exclusion_to_the_one_kept(cli, plain, photos):
    run, edit = plain
    shutil.copy(photos / "ant/0.jpg", photos / "ant/copy.jpg")
    run()
    edit("ant/copy.jpg,,true")
    (photos / "ant").rename(photos / "ants")
    run()
    assert table(cli.project, SKIPPED) == [("ants/copy.jpg",)]
    (photos / "ants/copy.jpg").unlink()
    for name in ("0.jpg", "kept.jpg"):
        (photos / "ants/0.jpg").rename(photos / "ants" / name)
        assert "1 edits have lapsed" in run()
        assert table(cli.project, SKIPPED) == []


@pytest.mark.acceptance
def test_what_lapses_is_counted_aloud(cli, plain, photos):
    run, edit = plain
    run()
    edit("ant/0.jpg,An ant.,", "ant/1.jpg,,true", "bee/1.jpg,,true", "cat/0.jpg,A cat.,")
    cli("redo", "--where", "key like '%/2.jpg'", "--prompt", "again", "--name", "again")
    shutil.rmtree(photos / "ant")
    (photos / "bee/1.jpg").write_bytes(encode(picture(99)))
    said = cli("run").err
    assert "3 edits have lapsed" in said and "(1 corrections, 2 exclusions)" in said
    assert "The redo again has lapsed for 1 images" in said


@given(st.lists(st.text("ab/", min_size=1, max_size=6), unique=True), st.text("ab/", max_size=3))
def test_identical_files_keep_their_places_when_their_folder_moves(keys, folder):
    gone = {f"old {key}": f"x/{key}" for key in keys}
    new = {f"new {key}": f"{folder}y/{key}" for key in reversed(keys)}
    assert renames(gone, new) == {f"old {key}": f"new {key}" for key in keys}


@pytest.mark.acceptance
def test_an_excluded_image_costs_no_model_call_until_it_is_taken_back(cli, plain, control):
    run, edit = plain
    cli.edit("[[captioners]]", f'[score]\nenabled = true\nmodel = "{fakes.JUDGE}"\n[[captioners]]')
    cli("prepare")
    edit("ant/0.jpg,,true", *(f"bee/{n}.jpg,,true" for n in range(4)))
    assert "caption 7 images" in cli("status", code=1).out
    cli("run")
    assert len(control.take("calls")) == len(control.take("scored")) == 7
    assert table(cli.project, "select images, ok, pending from quality") == [(7, 7, 0)]
    assert len(table(cli.project, SKIPPED)) == 5
    cli("status")

    edit("ant/0.jpg,,", "bee/0.jpg,,")
    assert "caption 2 images" in cli("status", code=1).out
    run()
    assert len(control.take("calls")) == len(control.take("scored")) == 2
    assert table(cli.project, "select count(score) from captions") == [(9,)]
    cli("status")


def test_an_image_that_was_excluded_while_scoring_is_scored_later(cli, plain, control):
    run, edit = plain
    run()
    edit("ant/0.jpg,,true")
    cli.edit("[[captioners]]", f'[score]\nenabled = true\nmodel = "{fakes.JUDGE}"\n[[captioners]]')
    run()
    assert len(control.take("scored")) == 11
    edit("ant/0.jpg,,")
    run()
    assert table(cli.project, "select count(score) from captions") == [(12,)]


def test_excluding_the_images_that_fail_finishes_the_project(cli, plain, control):
    _, edit = plain
    control.set(refuse="bee")
    cli("run", code=1)
    control.take("calls")
    edit(*(f"bee/{n}.jpg,,true" for n in range(4)))
    cli("status")
    cli("run")
    assert not control.read("calls")
    assert table(cli.project, "select images, failed from quality") == [(8, 0)]


def test_search_finds_no_excluded_image(cli, edit, monkeypatch):
    monkeypatch.setattr(search, "embed_texts", lambda *_: np.ones((1, 3), np.float32))
    edit("key,exclude\nx/1.jpg,true\n2.jpg,true")
    found = search.search(Workspace(Project.open(cli.project)), "a pet", 2)
    assert {hit.key for hit in found} == {"x/0.jpg", "3.jpg"}


def test_a_redo_after_prepare_runs_no_other_model(cli, photos, control, monkeypatch):
    inline.use(monkeypatch)
    cli("prepare", photos, "--shard-size", 4)
    cli("redo", "--where", "label = 'bee'", "--model", fakes.MODEL, "--prompt", "a {label}")
    assert [call["prompt"] for call in control.read("calls")] == ["a bee"] * 4
    assert len(cli.stamps("pins/*")) == 1
    assert cli.pairs("select ok, pending from quality") == {0: 12, 4: 0}
    assert len(cli.sql("from final_captions")) == 4
