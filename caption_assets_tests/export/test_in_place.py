"""`export --in-place`: the files that it writes and leaves, and what a scan then sees."""

import os
import random
import shutil

import pytest

from caption_assets import CaptionProject
from caption_assets.errors import UsageError
from caption_assets.export import in_place
from caption_assets.project import Project
from caption_assets.steps.scan.changes import compare
from caption_assets.steps.workspace import Workspace
from caption_assets.store.files import Files
from caption_assets_tests.support import inline
from caption_assets_tests.support.pictures import encode, picture, write_photos
from caption_assets_tests.support.projects import project
from caption_assets_tests.support.sources import JPEGS, tar_bytes, write_files


class Folder:
    """Photos, and a project whose captions end in a hash of the picture."""

    def __init__(self, tmp_path, patch):
        self.photos, self._patch = tmp_path / "photos", patch
        self.project = CaptionProject(tmp_path / "project")
        write_photos(self.photos, "a.jpg", "b.jpg", "dog/c.jpg")
        self.configure()

    def configure(self, more="", path=None):
        project(self.project.folder, path or self.photos, "Of {source_text}", more, top="")
        with (self.project.folder / "captions.toml").open("a") as config:
            config.write('fallback_prompt = "It is"')

    def run(self):
        assert inline.run(self.project.folder, self._patch) == []

    def export(self, **options):
        return self.project.export(in_place=True, quiet=True, **options)

    def texts(self):
        files = self.photos.rglob("*.txt")
        return {str(f.relative_to(self.photos)): f.read_text() for f in files if f.is_file()}

    def captions(self):
        rows = self.project.table().to_pylist()
        return {row["key"].replace(".jpg", ".txt"): row["caption"] for row in rows}

    def scanned(self):
        """The source text of each image that a scan would find new or changed."""
        [changes] = compare(Workspace(Project.open(self.project.folder)))
        return {member.key: member.source_text for _, member in changes.incoming}


@pytest.fixture
def folder(tmp_path, control, monkeypatch):
    return Folder(tmp_path, monkeypatch)


@pytest.mark.acceptance
def test_two_commands_give_sidecars_and_again_after_a_photo_is_added(cli, folder, control):
    folder.run()
    assert "sidecars: 3 written, 0 unchanged, 0 removed" in cli("export", "--in-place").out
    assert folder.texts() == folder.captions()
    assert folder.scanned() == {}

    before = (folder.photos / "a.txt").stat()
    write_photos(folder.photos, "d.jpg")
    control.take("calls")
    folder.run()
    assert len(control.take("calls")) == 1
    assert folder.export().sidecars == {"written": 1, "unchanged": 3, "removed": 0}
    assert folder.texts() == folder.captions()
    assert (folder.photos / "a.txt").stat().st_ino == before.st_ino
    assert {file.name for file in folder.photos.rglob(".*")} == {".caption-assets"}


def test_a_users_file_is_replaced_only_when_told_and_its_text_is_not_lost(folder):
    mine = "Müller's ant\r\n".encode("utf-16")
    write_files(folder.photos, {"a.txt": mine})
    folder.run()
    result = folder.export()
    assert result.left_out == {in_place.YOURS: 1}
    assert "--overwrite" in result.notes[0]
    assert (folder.photos / "a.txt").read_bytes() == mine

    folder.export(overwrite=True)
    assert folder.texts() == folder.captions()
    assert folder.scanned() == {}
    folder.project.edit([{"key": "a.jpg", "caption": "An ant,\nrevised."}], quiet=True)
    folder.export()
    assert folder.texts()["a.txt"] == "An ant, revised."
    assert folder.scanned() == {}

    folder.project.edit([{"key": key, "exclude": True} for key in ("a.jpg", "b.jpg")], quiet=True)
    assert folder.export().sidecars["removed"] == 2
    assert (folder.photos / "a.txt").read_bytes() == mine
    assert not (folder.photos / "b.txt").exists()
    assert folder.scanned() == {}


def test_an_edited_sidecar_is_the_users_but_one_that_is_only_saved_again_is_not(folder):
    folder.run()
    folder.export()
    saved = f"{folder.texts()['b.txt']}\r\n".encode("utf-8-sig")
    copied = folder.texts()["dog/c.txt"]
    write_files(folder.photos, {"a.txt": "Mine now.", "b.txt": saved, "new.txt": copied})
    write_photos(folder.photos, "new.jpg")
    assert folder.scanned() == {"a.jpg": "Mine now.", "new.jpg": copied}
    (folder.photos / "a.jpg").unlink()
    (folder.photos / "b.jpg").unlink()
    folder.export(allow_missing=True)
    assert folder.texts() == {"a.txt": "Mine now.", "dog/c.txt": copied, "new.txt": copied}


@pytest.mark.acceptance
def test_a_user_who_goes_back_to_an_earlier_text_has_changed_the_file(folder, monkeypatch):
    folder.run()
    folder.export()
    earlier = folder.texts()["a.txt"]
    monkeypatch.setattr(in_place, "one_line", "ohwx, {}".format)
    assert folder.export().sidecars["written"] == 3
    write_files(folder.photos, {"a.txt": earlier})
    assert folder.export().left_out == {in_place.YOURS: 1}


@pytest.mark.acceptance
def test_ours_are_known_after_a_copy_a_rename_and_a_retouch(folder, tmp_path):
    write_files(folder.photos, {"a.txt": "An ant."})
    folder.run()
    folder.export(overwrite=True)

    def rename(old, new):
        for ending in (".jpg", ".txt"):
            (folder.photos / f"{old}{ending}").rename(folder.photos / f"{new}{ending}")

    rename("b", "dog/b2")  # with the picture, only the file's time is left to know it by
    write_files(folder.photos, {"dog/b2.jpg": encode(picture(7))})
    assert folder.scanned() == {"dog/b2.jpg": None}
    folder.run()
    folder.export()

    folder.photos = shutil.copytree(folder.photos, tmp_path / "moved", copy_function=shutil.copy)
    folder.configure()
    rename("a", "ant")
    write_files(folder.photos, {"dog/c.jpg": encode(picture(8))})
    assert folder.scanned() == {"ant.jpg": "An ant.", "dog/b2.jpg": None, "dog/c.jpg": None}


@pytest.mark.acceptance
def test_a_users_equal_text_beside_a_copy_of_the_picture_stays_theirs(folder):
    shutil.copy(folder.photos / "a.jpg", folder.photos / "copy.jpg")
    write_files(folder.photos, {"copy.txt": "An ant."})
    folder.run()
    edits = [{"key": key, "caption": "An ant."} for key in ("a.jpg", "copy.jpg")]
    folder.project.edit(edits, quiet=True)
    assert folder.export().sidecars == {"written": 3, "unchanged": 1, "removed": 0}
    assert folder.scanned() == {}


@pytest.mark.acceptance
def test_ours_hide_no_other_text_of_a_glob_or_of_annotations(folder):
    write_files(folder.photos, {"captions/a.txt": "From afar."})
    for more, path in (("", None), (f'annotations = "{folder.photos}"', folder.photos / "*.jpg")):
        folder.configure(more, path)
        if more:
            write_files(folder.photos, {"b.caption": "A bee."})
        folder.run()
        folder.export()
        assert folder.scanned() == {}


@pytest.mark.acceptance
def test_no_link_is_written_through(folder, tmp_path):
    outside = write_files(tmp_path / "outside", {"secret.txt": "Theirs."})
    (folder.photos / "a.txt").symlink_to(outside / "secret.txt")
    (folder.photos / "b.txt").symlink_to(outside / "dangling.txt")
    (folder.photos / "dog/c.txt").mkdir()
    folder.run()
    with pytest.raises(UsageError, match="--overwrite"):
        folder.export()
    assert folder.export(overwrite=True).exported == 2
    assert {file.name: file.read_text() for file in outside.iterdir()} == {"secret.txt": "Theirs."}
    assert folder.texts().items() < folder.captions().items()
    assert folder.scanned() == {}


@pytest.mark.acceptance
def test_a_file_that_appears_while_it_writes_is_kept(folder, monkeypatch):
    folder.run()
    append = in_place.SidecarLog.append

    def and_the_user_saves(log, rows):
        append(log, rows)
        write_files(folder.photos, {"a.txt": "Just saved.", "b.txt": "Just saved."})

    write_files(folder.photos, {"a.txt": "Older."})
    monkeypatch.setattr(in_place.SidecarLog, "append", and_the_user_saves)
    assert folder.export(overwrite=True).left_out == {in_place.YOURS: 2}
    assert folder.texts()["a.txt"] == folder.texts()["b.txt"] == "Just saved."


@pytest.mark.acceptance
def test_after_a_kill_at_any_point_a_scan_finds_nothing_and_an_export_finishes(folder, monkeypatch):
    write_files(folder.photos, {"a.txt": "An ant."})
    folder.run()
    monkeypatch.setattr(in_place, "_BATCH", 2)
    monkeypatch.setattr(in_place, "_THREADS", 1)
    rng, kills = random.Random(0), 0

    def mortal(call, steps):
        def step(*arguments, **options):
            if next(steps, None) is None:  # a dead process cleans nothing up, either
                raise inline.Interrupted
            return call(*arguments, **options)

        return step

    for count in rng.sample(range(12), 8):
        steps = iter(range(count))
        with monkeypatch.context() as patch:
            patch.setattr(in_place, "one_line", f"Round {count}: {{}}".format)  # as new rules do
            for owner, name in ((os, "utime"), (os, "link"), (os, "unlink"), (Files, "written")):
                patch.setattr(owner, name, mortal(getattr(owner, name), steps))
            try:
                folder.export(overwrite=True)
            except inline.Interrupted:
                kills += 1
        assert folder.scanned() == {}
    assert kills > 4
    folder.export(overwrite=True)
    assert folder.texts() == folder.captions()
    assert {file.name for file in folder.photos.rglob(".*")} == {".caption-assets"}


@pytest.mark.acceptance
def test_a_condition_leaves_the_other_sidecars_alone(folder):
    folder.run()
    folder.export()
    result = folder.export(where="key = 'a.jpg'")
    assert result.sidecars == {"written": 0, "unchanged": 1, "removed": 0}
    assert "2 images outside this export keep" in result.notes[0]


@pytest.mark.acceptance
def test_what_cannot_be_done_is_refused_before_anything_is_written(cli, folder, tmp_path):
    tar = write_files(tmp_path, {"0.tar": tar_bytes({"1.jpg": JPEGS[0]})}) / "0.tar"
    folder.configure(f'[[sources]]\nname = "t"\npath = "{tar}"')
    write_files(folder.photos, {"A.png": encode(picture(9), "PNG")})
    folder.run()

    def refusal(*flags):
        return " ".join(cli("export", "--in-place", *flags, code=2).err.split())

    assert "t has its images in the container 0.tar" in refusal()
    assert "A.png and a.jpg would share" in refusal("--where", "source = 's'")
    (folder.photos / "dog").chmod(0o555)
    assert "dog is read-only" in refusal("--where", "source = 's' and key != 'A.png'")
    (folder.photos / "dog").chmod(0o755)
    assert "Drop it, or --out" in refusal("--out", tmp_path / "out")
    assert "Drop it, or --split" in refusal("--split", "val=0.5")
    assert "--in-place" in cli("export", code=2).err
    cli.edit(str(folder.photos), "memory://photos")
    assert "s is not a folder on this machine" in refusal()
    assert folder.texts() == {}


@pytest.mark.acceptance
def test_a_manifests_images_get_sidecars_but_the_manifest_is_never_replaced(folder):
    write_photos(folder.photos, "list.jpg")
    listed = "list.jpg\ndog\\c.jpg\n"
    folder.configure(path=write_files(folder.photos, {"list.txt": listed}) / "list.txt")
    folder.run()
    assert folder.export(overwrite=True).exported == 1
    assert folder.texts().keys() == {"list.txt", "dog/c.txt"}
    assert folder.texts()["list.txt"] == listed


@pytest.mark.acceptance
def test_ours_are_no_source_text_to_a_project_that_starts_afresh(folder, tmp_path):
    write_files(folder.photos, {"b.txt": "A bee."})
    folder.run()
    folder.export()
    shutil.rmtree(folder.project.folder)
    folder.photos = shutil.copytree(folder.photos, tmp_path / "copy", copy_function=shutil.copy2)
    os.utime(folder.photos / "a.txt")  # known by its name, as the next is by its time
    for ending in (".jpg", ".txt"):
        (folder.photos / f"dog/c{ending}").rename(folder.photos / f"dog/d{ending}")
    folder.configure()
    assert folder.scanned() == {"a.jpg": None, "b.jpg": "A bee.", "dog/d.jpg": None}

    folder.run()
    folder.project.edit([{"key": "a.jpg", "caption": "An ant."}], quiet=True)
    assert folder.export().left_out == {in_place.YOURS: 2}
    assert folder.scanned() == {}
    folder.export(overwrite=True)
    assert folder.texts() == folder.captions()
    assert folder.scanned() == {}


def test_equal_sidecars_of_one_time_each_keep_the_text_that_they_replaced(folder):
    write_files(folder.photos, {"a.txt": "An ant.", "b.txt": "A bee."})
    folder.run()
    folder.project.edit([{"key": f"{n}.jpg", "caption": "A bug."} for n in "ab"], quiet=True)
    folder.export(overwrite=True)
    for name in ("a.txt", "b.txt"):  # as after `cp -r` or `unzip`
        os.utime(folder.photos / name, (1e9, 1e9))
    folder.export()
    assert folder.scanned() == {}
    for ending in (".jpg", ".txt"):
        (folder.photos / f"a{ending}").rename(folder.photos / f"ant{ending}")
    assert folder.scanned() == {"ant.jpg": "An ant."}
