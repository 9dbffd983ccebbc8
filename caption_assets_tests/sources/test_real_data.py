"""Public datasets, and the same photos in every format."""

import hashlib
import json

import pyarrow.parquet as pq
import pytest

from caption_assets import images
from caption_assets_tests.support.data import resized, shared
from caption_assets_tests.support.pictures import distance
from caption_assets_tests.support.sources import (
    dataset,
    example,
    load,
    tar_bytes,
    tfrecord_bytes,
    write_files,
    zip_bytes,
)


@pytest.mark.parametrize(
    ("name", "count", "labelled", "with_text"),
    [
        ("imagenet", 256, 256, 0),
        ("coco", 50, 0, 50),
        ("coco/captions_val2017.json", 50, 0, 50),
        ("formats", 16, 0, 0),
        ("containers/cc12m-train-0000.tar", 32, 0, 32),
        ("containers/sample.tgz", 90, 90, 0),
        ("containers/test.record", 40, 0, 0),
        ("containers/deepeyes_mini_10.parquet", 10, 0, 0),
        ("containers", 172, 90, 32),
    ],
)
def test_each_gives_its_count_and_whole_pictures(name, count, labelled, with_text):
    found = load(shared(name))
    assert (len(found.data), found.errors) == (count, {})
    assert sum(map(bool, found.column("label").values())) == labelled
    assert sum(map(bool, found.column("source_text").values())) == with_text
    for key, data in found.data.items():
        picture, noted = resized(data, 64), found.metadata(key)
        width = noted.get("width", noted.get("image/width", picture.width))
        assert picture.width == width
        assert distance(images.decode(picture.jpeg), 255) > 1


@pytest.mark.parametrize(
    ("name", "message"),
    [("mpdata.tar", "only 100 .mp files"), ("sample_image.parquet", "img2dataset")],
)
def test_one_with_no_images_says_what_it_holds(cli, name, message):
    assert message in cli("prepare", shared(f"containers/{name}"), code=2).err
    assert not cli.project.exists()


def test_the_same_photos_give_the_same_hashes_and_pixels_in_every_format(cli, tmp_path):
    files = {file.name: file.read_bytes() for file in sorted(shared("coco/val2017").iterdir())[:4]}
    coco = {
        "images": [{"id": n, "file_name": name} for n, name in enumerate(files)],
        "annotations": [],
    }
    sources = {
        "a.tar": tar_bytes(files),
        "a.tgz": tar_bytes(files, "gz"),
        "a.zip": zip_bytes(files),
        "a.tfrecord": tfrecord_bytes(example({"image": data}) for data in files.values()),
        "a.csv": "\n".join(["path", *files]),
        "a.jsonl": "\n".join(json.dumps({"path": name}) for name in files),
        "a.json": json.dumps(coco),
    }
    folder = write_files(tmp_path / "in", sources | {f"images/{k}": v for k, v in files.items()})
    dataset(files.values()).to_parquet(folder / "a.parquet")
    dataset(files.values()).save_to_disk(folder / "saved")
    ran = cli("prepare", *(folder / name for name in (*sources, "a.parquet", "saved", "images")))
    assert "a_csv: found 4 images in CSV manifest files\n  using image: path" in ran.err
    hashes = cli.pairs("select source, list(content_hash order by key) from images group by 1")
    assert list(hashes.values()) == [[hashlib.sha256(b).hexdigest() for b in files.values()]] * 10
    pixels = pq.read_table(list(cli.stamps("resized/*/*.parquet")), columns=["image"])["image"]
    assert len({image["bytes"] for image in pixels.to_pylist()}) == 4
