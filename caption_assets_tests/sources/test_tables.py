"""Parquet and `save_to_disk` folders, as `datasets` writes them."""

import datetime
import io
import os

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from caption_assets.errors import UsageError
from caption_assets.sources.base import Findings
from caption_assets.sources.tree import Tree
from caption_assets.steps.scan.scan import shard_sizes
from caption_assets_tests.support.sources import JPEGS, dataset, load, open_source

LABELS = [0, 1, 2, -1] * 3


def table(folder, **columns):
    pq.write_table(pa.table(columns), folder / "a.parquet")
    return folder / "a.parquet"


@pytest.mark.parametrize("save", ["to_parquet", "save_to_disk"])
def test_class_numbers_become_names_and_columns_pass_through(tmp_path, save):
    made = dataset(label=LABELS, caption=list("abcdefghijkl"), day=[datetime.date(2020, 1, 2)] * 12)
    getattr(made, save)(tmp_path / "a.parquet")
    found = load(tmp_path / "a.parquet")
    assert list(found.data.values()) == JPEGS
    assert list(found.column("label").values()) == ["ant", "bee", "cat", None] * 3
    assert found.metadata(list(found.data)[1]) == {
        "label": "bee",
        "caption": "b",
        "day": "2020-01-02",
    }
    assert found.findings.columns == {"image": "image", "label": "label", "text": "caption"}


def test_a_saved_dictionary_gives_all_splits_or_one_and_no_cache(tmp_path):
    splits = datasets.DatasetDict(train=dataset(JPEGS[:8]), test=dataset(JPEGS[8:]))
    splits.save_to_disk(tmp_path, num_shards={"train": 2, "test": 1})
    datasets.load_from_disk(tmp_path).map(lambda _: {"n": 1})
    assert list(tmp_path.glob("train/cache-*.arrow"))
    assert sorted(load(tmp_path).data.values()) == sorted(JPEGS)
    assert list(load(tmp_path, split="test").data.values()) == JPEGS[8:]
    with pytest.raises(UsageError, match="test, train"):
        load(tmp_path, split="val")


def test_bytes_lists_nulls_and_paths(tmp_path):
    found = load(table(tmp_path, jpg=[JPEGS[0], None], vector=[b"\1\2", b"\3"]))
    assert (found.data, found.errors) == (
        {"a.parquet/0": JPEGS[0]},
        {"a.parquet/1": "the row has no image"},
    )

    (tmp_path / "near.jpg").write_bytes(JPEGS[2])
    far = [{"bytes": data, "path": "/another/machine.jpg"} for data in JPEGS[:2]]
    paths = [{"bytes": None, "path": path} for path in ("near.jpg", "gone.jpg")]
    found = load(table(tmp_path, images=[far, [], paths]))
    assert found.data == dict(
        zip(["a.parquet/0/0", "a.parquet/0/1", "a.parquet/2/0"], JPEGS, strict=False)
    )
    assert list(found.errors) == ["a.parquet/1/0", "a.parquet/2/1"]
    assert list(load(table(tmp_path, images=[JPEGS[:5], JPEGS[5:]])).data.values()) == JPEGS


def test_two_image_columns_must_be_chosen_between(tmp_path):
    file = table(tmp_path, image=JPEGS[:1], mask=JPEGS[1:2])
    with pytest.raises(UsageError, match=r"image, mask.*--image-column"):
        load(file)
    assert list(load(file, image_column="mask").data.values()) == JPEGS[1:2]


def test_a_scan_reads_no_pixels_and_a_shard_only_its_row_groups(tmp_path, monkeypatch):
    large = [data + os.urandom(300_000) for data in JPEGS]
    dataset(large, label=LABELS).to_parquet(file := tmp_path / "a.parquet", batch_size=2)
    counted = []

    class Counting(io.FileIO):
        def read(self, size):
            counted.append(size)
            return super().read(size)

    monkeypatch.setattr(Tree, "open", lambda *_: Counting(file))
    members = list((source := open_source(file)).scan(Findings()))
    assert sum(counted) < 150_000
    assert list(shard_sizes(((m.container, m.block) for m in members), 3)) == [4, 4, 4]
    counted.clear()
    assert [read() for read in source.read((m.locator, m.signature) for m in members[8:])] == large[
        8:
    ]
    assert sum(counted) < 5 * 300_000


def test_a_damaged_row_group_spares_the_others(tmp_path):
    dataset().to_parquet(file := tmp_path / "a.parquet", batch_size=4)
    column = pq.read_metadata(file).row_group(1).column(0)
    with file.open("r+b") as stream:
        stream.seek(column.dictionary_page_offset or column.data_page_offset)
        stream.write(b"\xff" * 30)
    found = load(file)
    assert list(found.data.values()) == JPEGS[:4] + JPEGS[8:]
    assert len(found.errors) == 4


def test_a_cut_file_is_a_rejected_row_and_an_index_of_urls_is_skipped(tmp_path):
    dataset().to_parquet(tmp_path / "whole.parquet")
    (tmp_path / "cut.parquet").write_bytes((tmp_path / "whole.parquet").read_bytes()[:5000])
    table(tmp_path, url=["https://example.invalid/a.jpg"])
    found = load(tmp_path)
    assert (len(found.data), list(found.errors)) == (12, ["cut.parquet"])
    assert found.findings.skipped == {"files with no images": 1}
