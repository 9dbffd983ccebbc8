import uuid

import pyarrow as pa
import pytest

from caption_assets.errors import UsageError
from caption_assets.store.captions import ShardCaptions
from caption_assets.store.files import DamagedFile, Files
from caption_assets.store.store import Pin, Store

TABLE = pa.table({"n": list(range(1000))})


@pytest.fixture(params=["disk", "object store"])
def files(request, tmp_path):
    odd = "a [b]*?::c#"
    return Files(str(tmp_path / odd) if request.param == "disk" else f"memory://{uuid.uuid4()}")


def test_an_interrupted_write_leaves_the_old_file(files):
    files.write_table("merged/a.parquet", TABLE, {"version": 1})
    with (
        pytest.raises(KeyboardInterrupt),
        files.table_writer("merged/a.parquet", TABLE.schema, {"version": 2}) as writer,
    ):
        writer.write_table(TABLE.slice(0, 5))
        raise KeyboardInterrupt
    assert files.names("merged") == ["merged/a.parquet"]
    assert files.read_table("merged/a.parquet") == TABLE
    assert files.footer("merged/a.parquet")["version"] == 1


def test_a_create_only_file_is_never_replaced(files):
    files.create_json("scans/1.json", "first")
    with pytest.raises(FileExistsError):
        files.create_json("scans/1.json", "second")
    assert files.ensure_json("scans/1.json", "third") == "first"


def test_damage_is_found_and_named(tmp_path):
    files = Files(str(tmp_path))
    files.write_table("merged/a.parquet", TABLE, {})
    path = tmp_path / "merged/a.parquet"
    data = path.read_bytes()
    path.write_bytes(data[:200] + bytes(8) + data[208:])
    with pytest.raises(DamagedFile, match=r"merged/a\.parquet is damaged"):
        files.read_table("merged/a.parquet")
    path.write_bytes(data[:-9])
    assert files.footer("merged/a.parquet") is None


def test_chunks_fold_into_one_row_for_each_image(files):
    captions, neighbour = ShardCaptions(files, "f", "000001"), ShardCaptions(files, "f", "000002")
    neighbour.append([{"image_id": "z", "status": "ok"}], {})
    captions.append([{"image_id": "b", "status": "failed"}], {"device": "one"})
    captions.append([{"image_id": "a", "status": "ok", "caption": "first"}], {"device": "one"})
    with pytest.raises(OSError, match="1 of 3"):
        captions.fold(["a", "b", "c"], captions.read())
    later = [{"image_id": id, "status": "ok", "caption": "later"} for id in "abc"]
    captions.append(later, {"device": "two"})
    captions.fold(["a", "b", "c"], captions.read())
    assert files.read_table(captions.file)["caption"].to_pylist() == ["first", "later", "later"]
    assert captions.footer()["provenance"] == [{"device": "one"}, {"device": "two"}]
    assert (len(captions.chunks()), len(neighbour.chunks())) == (0, 1)


def test_a_model_is_pinned_once(files):
    store = Store(files.url)
    assert store.pinned("model") is None
    old, new = Pin("old", "smolvlm"), Pin("new", None)
    assert [store.pin("model", old), store.pin("model", new), store.pinned("model")] == [old] * 3


def test_a_newer_format_is_refused(files):
    files.create_json("store.json", {"format": 99})
    with pytest.raises(UsageError, match="Upgrade"):
        Store(files.url)
