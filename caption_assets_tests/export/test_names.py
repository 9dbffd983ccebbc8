"""`--names original`."""

import tomllib

import datasets
import pytest
import webdataset
from hypothesis import given
from hypothesis import strategies as st

from caption_assets import CaptionProject
from caption_assets.errors import UsageError
from caption_assets.export.names import original_name
from caption_assets_tests.export.conftest import finished
from caption_assets_tests.support.pictures import encode, picture
from caption_assets_tests.support.projects import project
from caption_assets_tests.support.sources import tar_bytes, write_files

FILES = {
    "train/Cat 1.JPEG": "JPEG",
    'test/v1.0 "é"/scan.tif': "TIFF",
    "logo.png": "PNG",
    "clash/a.jpg": "JPEG",
    "clash/a.png": "PNG",
    "clash/b.jpg": "JPEG",
    "clash/B.jpg": "JPEG",
    "clash/c.v2.jpg": "JPEG",
    "clash/d.jpg": "JPEG",
    "clash/d.txt/1.jpg": "JPEG",
}
STEMS = ["s/logo", 's/test/v1.0 "é"/scan', "s/train/Cat 1", "t/0001/up"]


@pytest.fixture(scope="module")
def named(tmp_path_factory):
    """A finished project of a folder and a tar. Tests only read it."""
    folder = tmp_path_factory.mktemp("named")
    files = {key: encode(picture(n), kind) for n, (key, kind) in enumerate(FILES.items())}
    write_files(folder, {"0001.tar": tar_bytes({"../../up.jpg": encode(picture(99))})})
    more = f'[[sources]]\nname = "t"\npath = "{folder / "0001.tar"}"'
    project(folder / "project", write_files(folder / "in", files), more=more, top="")
    return CaptionProject(finished(folder))


@pytest.fixture
def export(named, tmp_path):
    def do(format, where="key not like 'clash/%'", **options):
        options |= {"format": format, "where": where, "names": "original", "quiet": True}
        return named.export(tmp_path / "out", keep_flagged=True, **options).folder

    return do


def files(folder):
    return sorted(str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file())


@pytest.mark.parametrize(
    ("resized", "endings"), [(False, "png jpg JPEG jpg"), (True, "jpg jpg JPEG jpg")]
)
def test_folders_and_names_are_kept_and_kohya_is_told_each_folder(export, resized, endings):
    folder = export("sidecar", resized=resized)
    pairs = zip(STEMS, endings.split(), strict=True)
    expected = [f"{stem}.{each}" for stem, ending in pairs for each in (ending, "txt")]
    assert files(folder / "images") == sorted(expected)
    [dataset] = tomllib.loads((folder / "dataset.toml").read_text())["datasets"]
    folders = [f"images/{stem.rpartition('/')[0]}" for stem in STEMS]
    assert [subset["image_dir"] for subset in dataset["subsets"]] == folders


def test_they_are_webdatasets_keys(export):
    tars = list(map(str, export("webdataset").glob("*.tar")))
    assert sorted(s["__key__"] for s in webdataset.WebDataset(tars, shardshuffle=False)) == STEMS


def test_a_folder_named_test_is_no_split_and_two_formats_of_one_stem_are_no_clash(export, tmp_path):
    folder = export("imagefolder", "key not like 'clash/%' or key like 'clash/a%'")
    found = datasets.load_dataset(str(folder), cache_dir=str(tmp_path / "cache"))
    assert found.num_rows == {"train": 6}
    assert len(set(found["train"]["text"])) == 6
    assert files(folder / "images/s/clash") == ["a.jpg", "a.png"]


@pytest.mark.parametrize(
    ("format", "stem", "resized", "message"),
    [
        ("sidecar", "a", False, "clash/a.jpg and clash/a.png would share s/clash/a.txt"),
        ("webdataset", "a", False, "clash/a.jpg and clash/a.png would share"),
        ("llava", "a", True, "would share s/clash/a.jpg"),
        ("jsonl", "b", False, "on a disk that ignores case"),
        ("webdataset", "c", False, "first dot, so clash/c.v2.jpg cannot keep its name"),
        ("sidecar", "d", False, "clash/d.jpg and clash/d.txt/1.jpg would share"),
    ],
)
def test_a_clash_is_refused_before_anything_is_written(
    export, tmp_path, format, stem, resized, message
):
    with pytest.raises(UsageError, match=message):
        export(format, f"key ilike 'clash/{stem}%'", resized=resized)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("key", "container", "name"),
    [
        ("data/train-0.parquet/17", "data/train-0.parquet", "data/train-0/17"),
        ("v1.2.tar.gz/a/1.jpg", "v1.2.tar.gz", "v1.2/a/1.jpg"),
        ("backup.tar/1.jpg", "", "backup.tar/1.jpg"),
        ("C:\\photos\\.1.jpg", "", "photos/_1.jpg"),
        ("caf\\xe9.jpg", "", "caf_xe9.jpg"),
    ],
)
def test_a_key_becomes_a_path(key, container, name):
    assert original_name(key, container) == name


@given(st.lists(st.sampled_from(["..", ".", "/", "\\", "\0", "a", "s3:", " "])).map("".join))
def test_no_key_leads_out_of_the_export(key):
    name = original_name(key)
    assert not ({"", ".", ".."} & set(name.split("/")) or {"\\", "\0"} & set(name))
