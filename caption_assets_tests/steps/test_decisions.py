"""Edits and redos stay with their pictures, whatever happens to the files."""

import hashlib
import json
import random
from dataclasses import dataclass

import pytest

from caption_assets.api import gc
from caption_assets.api.edits import import_edits
from caption_assets.api.redo import add_redo
from caption_assets.api.status import status
from caption_assets.pipeline.graph import Graph
from caption_assets.project import Project
from caption_assets.steps.progress import Progress
from caption_assets.steps.scan.scan import scan
from caption_assets.steps.workspace import Workspace
from caption_assets.store.files import Files
from caption_assets_tests.support import fakes, inline
from caption_assets_tests.support.pictures import encode, picture
from caption_assets_tests.support.projects import project, table


class Album:
    """A project of one folder, and what a user does to both."""

    def __init__(self, tmp_path, patch):
        self.folder, self.photos, self._patch = tmp_path / "project", tmp_path / "photos", patch
        more = f'[score]\nenabled = true\nmodel = "{fakes.JUDGE}"\n[resize]\nsize = 64'
        project(self.folder, self.photos, prompt="say it", more=more)

    def workspace(self):
        return Workspace(Project.open(self.folder))

    def write(self, seeds):
        for key, seed in seeds.items():
            (self.photos / key).parent.mkdir(parents=True, exist_ok=True)
            (self.photos / key).write_bytes(encode(picture(seed)))

    def move(self, names):
        """All at once, so that files can trade names. None deletes."""
        held = {new: (self.photos / old).read_bytes() for old, new in names.items() if new}
        for old in names:
            (self.photos / old).unlink()
        for new, data in held.items():
            (self.photos / new).parent.mkdir(exist_ok=True)
            (self.photos / new).write_bytes(data)

    def run(self, interrupt=None):
        assert not inline.run(self.folder, self._patch, interrupt)

    def edit(self, key, caption="", exclude=False):
        (file := self.folder / "fix.csv").write_text(
            f"key,caption,exclude\n{key},{caption},{exclude}"
        )
        import_edits(self.workspace(), file, Progress())

    def redo(self, key, name="again"):
        add_redo(Project.open(self.folder), f"key = '{key}'", {"name": name, "prompt": name}, print)

    def resize(self, size):
        file = self.folder / "captions.toml"
        file.write_text(file.read_text().replace("size = 64", f"size = {size}"))

    def collect_garbage(self):
        workspace = self.workspace()
        gc.delete(workspace, gc.choose(gc.find_garbage(workspace), [], removed=True))

    def keys(self, where):
        sql = f"select distinct key from images left join captions using (key) where {where}"
        return {key for (key,) in table(self.folder, sql)}

    def excluded(self):
        return self.keys("skipped = 'excluded'")

    def redone(self):
        return self.keys("captioner = 'again'")


@pytest.fixture
def album(tmp_path, control, monkeypatch):
    return Album(tmp_path, monkeypatch)


def forget_pictures(album):
    """Leaves a redo its ids alone."""
    for file in album.folder.glob("store/subsets/*-pictures.json"):
        file.unlink()


@pytest.mark.parametrize("recorded", [True, False])
@pytest.mark.parametrize(
    ("before", "after", "redone"),
    [
        ({}, {"0.jpg": "1.jpg", "1.jpg": "0.jpg"}, {"1.jpg"}),
        ({}, {"0.jpg": None, "1.jpg": "0.jpg"}, set()),
        ({"0.jpg": "1.jpg", "1.jpg": "0.jpg"}, {}, {"0.jpg"}),
    ],
    ids=["swapped", "deleted and renumbered", "swapped before the redo"],
)
def test_a_redo_is_for_its_picture_and_not_its_name(
    album, control, before, after, redone, recorded
):
    album.write({"0.jpg": 0, "1.jpg": 1})
    album.run()
    if before:
        album.move(before)
        album.run()
    album.redo("0.jpg")
    if not recorded:
        forget_pictures(album)
    album.run()
    if after:
        album.move(after)
        album.run()
    assert album.redone() == redone
    assert [call["prompt"] for call in control.read("calls")] == ["say it", "say it", "again"]


@pytest.mark.parametrize("loss", ["gc", "size"])
def test_an_exclusion_stays_with_its_duplicate_once_the_old_resized_files_are_gone(album, loss):
    album.write({"a/0.jpg": 0, "a/copy.jpg": 0})
    album.run()
    album.edit("a/copy.jpg", exclude=True)
    album.move({"a/0.jpg": "b/0.jpg", "a/copy.jpg": "b/copy.jpg"})
    if loss == "size":
        album.resize(48)
    album.run()
    album.collect_garbage()
    album.run()
    assert album.excluded() == {"b/copy.jpg"}


def test_an_exclusion_that_has_moved_is_not_taken_by_a_later_copy(album):
    album.write({"a/0.jpg": 0})
    album.run()
    album.edit("a/0.jpg", exclude=True)
    album.move({"a/0.jpg": "z/0.jpg"})
    album.run()
    album.write({"b/0.jpg": 0})
    album.run()
    assert album.excluded() == {"z/0.jpg"}


def test_an_edit_follows_a_rename_after_its_duplicate_was_deleted(album):
    album.write({"0.jpg": 0, "copy.jpg": 0})
    album.run()
    album.edit("0.jpg", exclude=True)
    for names in ({"copy.jpg": None}, {"0.jpg": "1.jpg"}):
        album.move(names)
        album.run()
    assert album.excluded() == {"1.jpg"}


def test_status_reads_only_the_resized_files_that_an_edit_is_about(album, monkeypatch):
    album.write({f"{n}.jpg": n for n in range(9)})
    album.run()
    album.edit("0.jpg", exclude=True)
    album.edit("1.jpg", exclude=True)
    album.move({"1.jpg": None})
    album.run()
    read, names = Files.read_table, set()
    monkeypatch.setattr(Files, "read_table", lambda *a: names.add(a[1]) or read(*a))
    assert not status(album.workspace(), scan=False).next_run
    assert {name[-14:] for name in names if name.startswith("resized")} == {"000000.parquet"}


@pytest.mark.parametrize("recorded", [True, False])
def test_an_edit_that_names_its_shard_is_placed_with_no_read(album, monkeypatch, recorded):
    album.write({f"{n}.jpg": n for n in range(9)})
    album.run()
    album.edit("4.jpg", exclude=True)
    if not recorded:
        [file] = album.folder.glob("store/edits/*")
        stored = json.loads(file.read_text())
        file.write_text(json.dumps({key: stored[key] for key in ("writer", "time", "edits")}))
    read, names = Files.read_table, set()
    monkeypatch.setattr(Files, "read_table", lambda *a: names.add(a[1]) or read(*a))
    workspace = album.workspace()
    assert [len(workspace.decisions.excluded(shard)) for shard in workspace.shards()] == [0, 1, 0]
    assert not workspace.decisions.awaited
    assert bool(names) != recorded


def test_renamed_pictures_are_awaited_until_they_are_resized(album):
    album.write({f"{n}.jpg": n for n in range(4)})
    album.run()
    album.edit("0.jpg", exclude=True)
    album.edit("3.jpg", "It stays.")
    album.redo("1.jpg")
    album.move({f"{n}.jpg": f"new/{n}.jpg" for n in range(3)})
    scan(album.workspace(), Progress(), allow_removals=True)
    moved = {hashlib.sha256(encode(picture(seed))).hexdigest() for seed in (0, 1)}
    assert album.workspace().decisions.awaited == moved
    album.run()
    assert not album.workspace().decisions.awaited


@dataclass
class Photo:
    """What the user would say of one picture."""

    seed: int
    caption: str = ""
    excluded: bool = False
    redone: bool = False


def test_random_steps_give_what_a_simple_model_does(album):
    rng = random.Random(3)
    photos = {f"a/{n}.jpg": Photo(n) for n in range(5)}
    album.write({key: photo.seed for key, photo in photos.items()})
    album.run()
    steps = [
        "edit",
        "edit",
        "edit",
        "shuffle",
        "shuffle",
        "folder",
        "delete",
        "add",
        "gc",
        "size",
        "redo",
    ]

    rng.shuffle(steps)
    for number, step in enumerate(steps):
        keys, names = sorted(photos), {}
        photo = photos[key := rng.choice(keys)]
        if step == "edit":
            photo.caption, photo.excluded = rng.choice(["", f"Edit {number}."]), rng.random() < 0.6
            album.edit(key, photo.caption, photo.excluded)
        elif step == "redo" and not photo.excluded:
            photo.redone = True
            album.redo(key)
        elif step == "shuffle":
            names = dict(zip(keys, rng.sample(keys, len(keys)), strict=True))
        elif step == "folder":
            names = {key: f"b/{key[2:]}" for key in keys}
        elif step == "delete":  # and renumber
            names = {key: None} | dict(zip((k for k in keys if k != key), keys, strict=False))
        elif step == "add":
            photos["a/new.jpg"] = Photo(99)
            album.write({"a/new.jpg": 99})
        elif step == "gc":
            album.collect_garbage()
        elif step == "size":
            album.resize(48)
        album.move({old: new for old, new in names.items() if old != new})
        photos = {new: photo for old, photo in photos.items() if (new := names.get(old, old))}
        if step in ("shuffle", "edit"):
            album.run(interrupt=rng)
        album.run()

        kept = {key: photo for key, photo in photos.items() if not photo.excluded}
        assert album.excluded() == photos.keys() - kept.keys(), steps[: number + 1]
        assert album.redone() & kept.keys() == {key for key in kept if kept[key].redone}
        final = "select key, if(chosen_from = 'edit', caption, '') from final_captions"
        assert dict(table(album.folder, final)) == {key: kept[key].caption for key in kept}
        workspace = album.workspace()
        assert not status(workspace, scan=False).next_run
        checks = [check for step in Graph(workspace) for check in step.checks()]
        for check in (check for check in checks if check.name != "flagged_rate"):
            assert all(check.run(shard)[0] for shard in workspace.shards()), check
