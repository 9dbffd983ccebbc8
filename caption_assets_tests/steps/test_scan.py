import faulthandler
import json
import os
import shutil
import signal
import sys
import uuid

import duckdb
import pytest
from PIL import Image

from caption_assets.api.configure import configure
from caption_assets.config.overrides import Overrides
from caption_assets.config.schema import Compute, Resize
from caption_assets.sources.files import Loaded, LocalFile
from caption_assets.sources.tree import Tree
from caption_assets.steps import resize_pool as resize_pool
from caption_assets.steps.progress import Progress
from caption_assets.steps.scan.scan import scan
from caption_assets.steps.workspace import Workspace
from caption_assets_tests.support.pictures import encode, picture, write_photos
from caption_assets_tests.support.sources import JPEGS, tar_bytes, write_files


def test_every_file_ends_as_ok_or_rejected(cli, tmp_path):
    folder = write_photos(tmp_path / "in", "top.jpg", "n01/a.jpg", "other/b.jpg")
    (folder / "n01/png.JPEG").write_bytes(encode(picture(size=(700, 300)), "PNG"))
    (folder / "n01/empty.jpg").touch()
    (folder / "n01/half.jpg").write_bytes(encode(picture(size=(400, 400)))[:2500])
    (tmp_path / "names.txt").write_text("n01 tench\n")
    ran = cli("prepare", folder, "--labels", tmp_path / "names.txt")
    assert "6 images: 4 ok, 2 rejected" in ran.out
    assert "'other'" in ran.err
    rows = {row.pop("key"): row for row in cli.sql("from images")}
    assert {key: (row["status"], row["label"]) for key, row in rows.items()} == {
        "top.jpg": ("ok", None),
        "n01/a.jpg": ("ok", "tench"),
        "n01/png.JPEG": ("ok", "tench"),
        "other/b.jpg": ("ok", "other"),
        "n01/empty.jpg": ("rejected", "tench"),
        "n01/half.jpg": ("rejected", "tench"),
    }
    assert "truncated" in rows["n01/half.jpg"]["error"]
    assert (rows["n01/png.JPEG"]["width"], rows["n01/png.JPEG"]["height"]) == (700, 300)
    assert cli.pairs("select status, count(*) from captions group by 1") == {"pending": 4}
    assert not (cli.project / "logs").exists()


def test_a_rescan_leaves_old_shards_alone(cli, photos):
    cli("prepare", photos, "--shard-size", 5)
    before = cli.stamps("shards/*") | cli.stamps("resized/*/*")
    ids = cli.pairs("select key, image_id from images")
    write_photos(photos, "ant/new.jpg")
    (photos / "bee/0.jpg").write_bytes(encode(picture(99, (60, 60))))
    (photos / "cat/3.jpg").unlink()
    assert "1 new and 1 changed" in cli("status", code=1).out
    assert "(1 new, 1 changed, 1 removed)" in cli("prepare").err
    assert before.items() <= (cli.stamps("shards/*") | cli.stamps("resized/*/*")).items()
    shards = cli.pairs("select key, shard from images")
    assert len(shards) == len(cli.sql("from images")) == 12
    assert {key for key, shard in shards.items() if shard == "000003"} == {
        "ant/new.jpg",
        "bee/0.jpg",
    }
    assert cli.pairs("select image_id, width from images")[ids["bee/0.jpg"]] == 60


def test_a_moved_source_keeps_its_ids_and_work(cli, photos, tmp_path):
    cli("prepare", photos)
    before = cli.sql("from images"), cli.stamps("**/0*.parquet")
    photos.rename(tmp_path / "moved")
    assert "does not exist" in cli("prepare", code=2).err
    cli.edit(str(photos), "../moved")
    cli("prepare")
    assert (cli.sql("from images"), cli.stamps("**/0*.parquet")) == before


def test_a_mass_disappearance_needs_a_flag(cli, photos):
    cli("prepare", photos, "--shard-size", 4)
    shutil.rmtree(photos / "ant")
    shutil.rmtree(photos / "bee")
    assert "--allow-removals" in cli("prepare", code=2).err
    assert len(cli.sql("from images")) == 12
    cli("prepare", "--allow-removals")
    assert len(cli.sql("from images")) == 4
    assert [path.name for path in cli.stamps("merged/*")] == ["000002.parquet"]


@pytest.fixture
def read_here(monkeypatch):
    """Files are read in this process, where a patch reaches them."""
    monkeypatch.setattr(resize_pool, "LocalFile", type(None))
    monkeypatch.setattr(Compute, "backoff", lambda *_: 0)


@pytest.mark.usefixtures("read_here")
def test_an_io_error_is_retried_and_never_stored(cli, photos, monkeypatch):
    read, failures = LocalFile.__call__, {f"{photos}/ant/1.jpg": 1, f"{photos}/bee/1.jpg": 3}

    def flaky(file):
        if failures.get(file.path):
            failures[file.path] -= 1
            raise OSError(5, "Input/output error")
        return read(file)

    monkeypatch.setattr(LocalFile, "__call__", flaky)
    ran = cli("prepare", photos, "--shard-size", 4, code=1)
    assert "resize failed on shard 000001: OSError" in ran.err
    counts = "select status, count(*) from images group by 1"
    assert cli.pairs(counts) == {"ok": 8, "pending": 4}
    cli("prepare")
    assert cli.pairs(counts) == {"ok": 12}


def test_a_project_inside_its_source_is_not_scanned(cli, photos):
    cli.project = write_photos(photos / "captions", "export/a.jpg")
    assert "12 images" in cli("prepare", photos).out


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_a_name_that_is_not_utf8_is_kept(cli, tmp_path):
    cli("prepare", write_photos(tmp_path / "in", os.fsdecode(b"caf\xe9/\xff.jpg")))
    assert cli.sql("select key, label, status from images") == [
        {"key": "caf\\xe9/\\xff.jpg", "label": "caf\\xe9", "status": "ok"}
    ]


def test_the_store_can_be_a_url(cli, photos):
    cli.project.mkdir()
    (cli.project / "captions.toml").write_text(f'store = "memory://{uuid.uuid4()}"\n')
    assert "12 ok" in cli("prepare", photos).out
    assert not (cli.project / "store").exists()


def test_datasets_reads_the_resized_images(cli, photos, tmp_path):
    import datasets

    cli("prepare", photos, "--size", 16, "--crop")
    files = [str(path) for path in cli.stamps("resized/*/*.parquet")]
    rows = datasets.Dataset.from_parquet(files, cache_dir=str(tmp_path / "cache"))
    assert [row["image"].size for row in rows] == [(16, 16)] * 12


def test_the_tables_are_rebuilt_under_a_reader_and_after_a_writer(cli, photos):
    cli("prepare", photos)
    file = cli.project / "captions.duckdb"
    with duckdb.connect(file) as writer:
        writer.execute("pragma disable_checkpoint_on_shutdown; create table mine as select 1")
    assert file.with_suffix(".duckdb.wal").exists()
    write_photos(photos, "new.jpg")
    with duckdb.connect(file, read_only=True) as reader:
        assert cli.start("prepare").wait() == 0
        assert reader.sql("select count(*) from images").fetchall() == [(12,)]
    assert len(cli.sql("from images")) == 13
    assert not file.with_suffix(".duckdb.wal").exists()


@pytest.mark.usefixtures("read_here")
def test_a_file_that_changes_while_it_is_read_waits_for_the_next_scan(cli, photos, monkeypatch):
    file = photos / "ant/1.jpg"
    before = file.stat()

    def meddling(path, mode):
        if path == str(file):
            os.utime(file, (1, 1))
        return open(path, mode)

    with monkeypatch.context() as patch:
        patch.setattr("caption_assets.sources.files.open", meddling, raising=False)
        assert "11 ok, 0 rejected, 1 pending" in cli("prepare", photos, code=1).out
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))  # even if it changes back
    assert json.loads(cli("status", "--json", code=1).out)["sources"]["photos"] == {
        "found": 12,
        "new": 0,
        "changed": 1,
        "removed": 0,
        "unchanged": 11,
        "unselected": 0,
    }
    assert "12 ok" in cli("prepare").out


def test_a_manifest_whose_files_are_gone_stops_too(cli, photos, tmp_path):
    listed = tmp_path / "list.txt"
    listed.write_text("\n".join(f"photos/{f.relative_to(photos)}" for f in photos.glob("*/*")))
    cli("prepare", listed)
    photos.rename(tmp_path / "unmounted")
    assert "12 of the 12 images" in cli("prepare", code=2).err
    assert "12 rejected" in cli("prepare", "--allow-removals").out
    (tmp_path / "unmounted").rename(photos)
    assert "12 ok" in cli("prepare").out


def test_shards_follow_containers_and_a_rescan_opens_only_changed_ones(cli, tmp_path, monkeypatch):
    files = {f"{n}.jpg": JPEGS[n] for n in range(5)}
    tars = {"a.tar": tar_bytes(files), "b.tgz": tar_bytes(files, "gz")}
    folder = write_files(tmp_path / "in", tars)
    cli("prepare", *sorted(folder.iterdir()), "--shard-size", 3)  # as a shell expands a glob
    sizes = cli.pairs(
        "select shard, count(*) from images where source = 'in' group by 1 order by 1"
    )
    assert list(sizes.values()) == [3, 2, 5]

    opened, open_file = set(), Tree.open
    monkeypatch.setattr(Tree, "open", lambda t, name: opened.add(name) or open_file(t, name))
    write_files(folder, {"a.tar": tar_bytes(files | {"5.jpg": JPEGS[5]})})
    assert "(1 new, 5 changed, 0 removed)" in cli("prepare").err
    assert opened == {"a.tar"}


def test_a_stray_file_does_not_change_what_a_source_is(cli, tmp_path):
    folder = write_photos(tmp_path / "in", "a.jpg")
    cli("prepare", folder)
    write_files(folder, {"backup.tar": tar_bytes({"x.jpg": JPEGS[0]})})
    assert "skipped 1 .tar files" in cli("prepare").err


def test_a_huge_picture_is_taken_alone_under_the_real_limit():
    huge = encode(Image.new("1", (8000, 8000)), "PNG")
    reads = [lambda data=data: data for data in [*JPEGS * 3, b"junk", huge, b""]]
    for limit, status in ((64_000_000, "ok"), (61_000_000, "rejected")):
        rows = list(resize_pool.resize_all(reads, len(reads), Resize(max_pixels=limit)))
        assert [row["status"] for row in rows] == ["ok"] * 36 + ["rejected", status, "rejected"]
    assert "(61000000)" in rows[-2]["error"]


class Deadly(LocalFile):
    """Ends the process that reads it with the signal that its signature names."""

    def __call__(self):
        faulthandler.disable()
        os.kill(os.getpid(), int(self.signature))


def test_a_picture_that_crashes_the_decoder_is_rejected_alone():
    def resize(number):
        reads = [*map(Loaded, JPEGS[:9]), Deadly("", "", str(number.value), 0), Loaded(JPEGS[9])]
        return list(resize_pool.resize_all(reads, len(reads), Resize()))

    errors = [row.get("error") for row in resize(signal.SIGSEGV)]
    assert errors == [None] * 9 + ["it crashes the image decoder", None]
    with pytest.raises(OSError, match="died"):  # which may be for want of memory
        resize(signal.SIGKILL)


def test_a_glob_that_the_shell_expands_again_stays_one_source(cli, tmp_path):
    for names in ("ab", "abc"):
        tars = {f"{name}.tar": tar_bytes({"0.jpg": JPEGS[0]}) for name in names}
        ran = cli("prepare", *sorted(write_files(tmp_path / "in", tars).iterdir()))
    assert "found 3 images in tar files (1 new, 2 changed, 0 removed)" in ran.err
    assert "3 images: 3 ok" in ran.out


@pytest.mark.parametrize(
    ("name", "full", "emptied", "cause"),
    [
        ("list.csv", "path\nant/0.jpg\n", "path\n", "list.csv has no rows"),
        ("list.jsonl", '{"path": "ant/0.jpg"}\n', "", "list.jsonl"),
        ("a.tar", tar_bytes({"0.jpg": JPEGS[0]}), tar_bytes({}), "1 of the 1 images"),
        ("in/0.jpg", JPEGS[0], None, "1 of the 1 images"),
    ],
    ids=["csv", "jsonl", "tar", "folder"],
)
def test_an_emptied_source_is_a_wrong_call(cli, photos, name, full, emptied, cause):
    write_files(photos, {name: full})
    flags = Overrides(source=str(photos / name.partition("/")[0]))
    scan(Workspace(configure(cli.project, flags, print, pin_models=False)), Progress())
    if emptied is None:
        (photos / name).unlink()
    else:
        write_files(photos, {name: emptied})
    assert cause in cli("prepare", code=2).err
