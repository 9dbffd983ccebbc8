"""`--split`: which side an image is on, and that `datasets` finds the sides."""

import json
import re

import datasets
import pytest
from PIL import Image

from caption_assets import CaptionProject
from caption_assets.errors import UsageError
from caption_assets.export.formats import FORMATS
from caption_assets.export.splits import Splits
from caption_assets_tests.support import inline
from caption_assets_tests.support.pictures import encode, picture, write_photos
from caption_assets_tests.support.projects import project
from caption_assets_tests.support.sources import write_files


@pytest.fixture
def sides(tmp_path):
    """Exports a project, and gives each key's split."""
    folders = (tmp_path / f"out{n}" for n in range(99))

    def export(project, split, **options):
        options |= {"format": "jsonl", "images": False, "keep_flagged": True, "quiet": True}
        export.result = CaptionProject(project).export(next(folders), split=split, **options)
        files = export.result.folder.glob("*/captions.jsonl")
        return {json.loads(line)["key"]: f.parent.name for f in files for line in f.open()}

    return export


def among(sides, name):
    return {key for key, side in sides.items() if side == name}


@pytest.mark.parametrize(
    "format",
    [pytest.param(f, marks=() if f == "webdataset" else pytest.mark.acceptance) for f in FORMATS],
)
def test_datasets_finds_the_splits(classes, tmp_path, format):
    options = {"format": format, "split": {"val": 0.2, "held_out": 0.2}}
    result = CaptionProject(classes).export(tmp_path / "out", quiet=True, **options)
    found = datasets.load_dataset(str(result.folder), cache_dir=str(tmp_path / "cache"))
    assert found.num_rows == result.splits
    assert list(result.splits) == ["train", "val", "held_out"]
    assert f"- `val/`: {result.splits['val']} images" in (result.folder / "README.md").read_text()


@pytest.mark.acceptance
def test_only_the_seed_moves_an_image_out_of_a_split(classes, sides):
    val = among(first := sides(classes, {"val": 0.3}), "val")
    assert 6 <= len(val) <= 18  # of 40
    assert among(sides(classes, ["test=0.3", "val=0.3"]), "val") == val
    assert among(sides(classes, {"val": 0.6}), "val") > val
    assert sides(classes, {"val": 0.3}, where="key > 'c'").items() < first.items()
    assert among(sides(classes, {"val": 0.3}, seed=1), "val") != val


@pytest.mark.acceptance
def test_an_empty_split_is_refused_with_a_share_that_fills_it(classes, sides, tmp_path):
    with pytest.raises(UsageError, match="val would get none of the 40") as refusal:
        sides(classes, "val=0.00001")
    assert not any(tmp_path.iterdir())
    assert len(among(sides(classes, re.search(r"val=[\d.]+", str(refusal.value))[0]), "val")) == 1
    with pytest.raises(UsageError, match="none of the 40 images for train"):
        sides(classes, "val=0.99999")
    with pytest.raises(UsageError, match="finds no split"):
        sides(classes, "source")


def test_duplicates_stay_together_and_growth_moves_no_image(tmp_path, control, monkeypatch, sides):
    def grow(files):
        write_files(tmp_path / "in", files)
        assert inline.run(project(tmp_path / "p", tmp_path / "in", top=""), monkeypatch) == []
        return sides(tmp_path / "p", {"val": 0.5})

    originals = {f"m/{n}.jpg": encode(picture(n, (96, 64))) for n in range(12)}
    before = grow(originals)
    saved = {
        k.replace("m/", "a/"): encode(Image.open(tmp_path / "in" / k), "PNG") for k in originals
    }
    after = grow(saved | {key.replace("m/", "z/"): data for key, data in originals.items()})
    assert after == {f"{top}{key[1:]}": side for key, side in before.items() for top in "amz"}


@pytest.mark.acceptance
def test_the_sources_own_splits_are_kept_on_request(tmp_path, control, monkeypatch, sides):
    keys = ["train/car/1.jpg", "valid/car/1.jpg", "valid/train/1.jpg", "test/1.jpg", "misc/1.jpg"]
    photos = write_photos(tmp_path / "in", *keys)
    write_files(photos, {"train/car/leak.jpg": (photos / "test/1.jpg").read_bytes()})
    folder = project(tmp_path / "p", photos, top="")
    assert inline.run(folder, monkeypatch) == []
    expected = dict(zip(keys, ["train", "val", "val", "test", "train"], strict=True))
    assert sides(folder, "source") == expected | {"train/car/leak.jpg": "test"}
    assert "1 images have a duplicate in another" in sides.result.notes[0]
    sides(folder, "val=0.5")
    assert "splits of their own (test, train, val)" in sides.result.notes[0]


@pytest.mark.parametrize(
    "given",
    ["val", "val=1", "val=nan", "val=-0.1", "val=5%", "train=0.9", "../v=0.1", "all=0.1", "=0.1",
     "val=0.1 val=0.2", "val=0.5 test=0.5"],
)  # fmt: skip
def test_a_wrong_split_is_refused(given):
    with pytest.raises(UsageError):
        Splits.parse(given.split())
