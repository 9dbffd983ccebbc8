import os
import shutil
import sys
import uuid

import duckdb
import pytest

from caption_assets.sources.folder import FolderSource
from caption_assets_tests.support.pictures import encode, picture, write_photos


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


def test_an_io_error_is_retried_and_never_stored(cli, photos, monkeypatch):
    read, failures = FolderSource.read, {b"ant/1.jpg": 1, b"bee/1.jpg": 3}

    def flaky(self, locator):
        if failures.get(locator):
            failures[locator] -= 1
            raise OSError(5, "Input/output error")
        return read(self, locator)

    monkeypatch.setattr(FolderSource, "read", flaky)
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
