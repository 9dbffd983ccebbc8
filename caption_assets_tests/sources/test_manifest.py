import json
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from caption_assets.errors import UsageError
from caption_assets_tests.support.sources import JPEGS, load, write_files

CLEAN = 'path,caption,label,id\nimg/a.jpg,"One, \u00e9 ""x""",ant,000123\nimg/b c.jpg,Two,bee,1e5\n'
SEMICOLONS = (
    'path;caption;label;id\nimg/a.jpg;"One, \u00e9 ""x""";ant;000123\nimg/b c.jpg;Two;bee;1e5\n'
)
SAVED = {
    "clean": CLEAN,
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "utf-16 tabs": SEMICOLONS.replace(";", "\t").encode("utf-16"),
    "windows-1252": CLEAN.encode("cp1252"),
    "semicolons": SEMICOLONS,
    "sep line": "sep=;\n" + SEMICOLONS,
    "header case": CLEAN.replace("path,caption,label,id", "Path, CAPTION ,Label,ID"),
    "title and blank rows": "My photos, 2024,,,\n,,,\n\n" + CLEAN + ",,,\n\n",
    "empty columns": CLEAN.replace("\n", ",,\n"),
    "backslashes": CLEAN.replace("img/", ".\\img\\"),
    "joined files": CLEAN.replace("\nimg/b", "\npath,caption,label,id\nimg/b"),
}


@pytest.fixture
def folder(tmp_path):
    return write_files(tmp_path, {"img/a.jpg": JPEGS[0], "img/b c.jpg": JPEGS[1]})


def manifest(folder, content, name="list.csv", **settings):
    return load(write_files(folder, {name: content}) / name, **settings)


@pytest.mark.parametrize("way", SAVED)
def test_a_csv_reads_the_same_however_it_was_saved(folder, way):
    found = manifest(folder, SAVED[way])
    assert found.data == {"img/a.jpg": JPEGS[0], "img/b c.jpg": JPEGS[1]}
    assert list(found.column("source_text").values()) == ['One, \u00e9 "x"', "Two"]
    assert list(found.column("label").values()) == ["ant", "bee"]
    assert [found.metadata(key)["id"] for key in found.data] == ["000123", "1e5"]
    assert list(found.metadata("img/a.jpg")) == ["path", "caption", "label", "id"]
    assert found.findings.columns == {"image": "path", "label": "label", "text": "caption"}


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("a.txt", "img/a.jpg\nimg/b c.jpg\n", [None, None]),
        ("a.tsv", 'img/a.jpg\t"One" it is\nimg/b c.jpg\tTwo\n', ['"One" it is', "Two"]),
        ("a.csv", "file,text\nimg/a.jpg,One, two, three\nimg/b c.jpg\n", ["One, two, three", None]),
        ("a.jsonl", '{"image": ["img/a.jpg", "img/b c.jpg"], "text": "Both"}\n', ["Both", "Both"]),
        ("a.json", '[{"x": "img/a.jpg", "alt": 1}, {"x": "img/b c.jpg"}]', ["1", None]),
    ],
)
def test_other_shapes(folder, name, content, texts):
    found = manifest(folder, content, name)
    assert list(found.data.values()) == JPEGS[:2]
    assert list(found.column("source_text").values()) == texts


def test_every_row_ends_as_an_image_or_a_reason(folder):
    os.mkfifo(folder / "pipe.jpg")
    paths = [
        "img/a.jpg",
        "img/a.jpg",
        "gone.jpg",
        None,
        "https://example.invalid/a.jpg",
        "pipe.jpg",
    ]
    paths += [
        "nul\0.jpg",
        "simplecache::file:///a.jpg",
        "half\ud83d.jpg",
        str(folder / "img/b c.jpg"),
    ]
    found = manifest(
        folder, "".join(json.dumps({"path": p}) + "\n" for p in paths) + "{cut", "a.jsonl"
    )
    assert list(found.data.values()) == JPEGS[:2]
    assert len(found.errors) == 8
    assert "img2dataset" in found.errors["a.jsonl/5"]
    assert "line 11 is not a JSON object" in found.errors["a.jsonl/11"]
    assert found.findings.skipped == {"rows that repeat an image": 1}


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        (
            "left,right\nimg/a.jpg,img/a.jpg\n",
            {},
            "could be the image: left, right.*--image-column",
        ),
        ("path,text,caption\nimg/a.jpg,a,b\n", {}, "could be the text: text, caption"),
        (CLEAN, {"label_column": "kind"}, "no column 'kind'.*path, caption, label, id"),
        ("url,caption\nhttps://example.invalid/a.jpg,x\n", {}, "img2dataset"),
        ("a,b\n1,2\n", {}, "no column of images or their paths, only a, b"),
        ('path,text\nimg/a.jpg,"One\nimg/b c.jpg,Two\n', {}, "stray quote.*line 2"),
        (b"PK\x03\x04", {}, "Save it as CSV"),
    ],
)
def test_what_cannot_be_decided_is_explained(folder, content, settings, message):
    with pytest.raises(UsageError, match=message):
        manifest(folder, content, **settings)


def test_a_row_with_shifted_columns_is_not_guessed_at(folder):
    found = manifest(folder, "path,text,label\nimg/a.jpg,One, two,ant\nimg/b c.jpg,Two,bee\n")
    assert list(found.data) == ["img/b c.jpg"]
    assert "line 2 is longer than the header" in found.errors["list.csv/2"]


def test_columns_can_be_named_or_dropped(folder):
    content = "left,right,note,label\nimg/a.jpg,img/b c.jpg,Hi,x\n"
    found = manifest(folder, content, image_column="Right", text_column="note", label_column="none")
    [member] = found.members.values()
    assert (member.key, member.source_text, member.label) == ("img/b c.jpg", "Hi", None)


def test_paths_from_elsewhere_are_found_under_the_image_root(folder, tmp_path_factory):
    content = "path\na.jpg\nD:\\data\\img\\b c.jpg\n"
    found = manifest(tmp_path_factory.mktemp("lists"), content, image_root=str(folder / "img"))
    assert list(found.data.values()) == JPEGS[:2]


def test_coco_finds_its_images_and_keeps_all_captions(tmp_path):
    images = [
        {"id": n, "file_name": f"{n}.jpg", "coco_url": f"http://x.invalid/{n}.jpg"} for n in (1, 2)
    ]
    notes = [{"image_id": 2, "caption": text} for text in ("First \n", "Second")]
    write_files(tmp_path, {"val2017/1.jpg": JPEGS[0], "val2017/2.jpg": JPEGS[1]})
    coco = json.dumps({"images": images, "annotations": notes})
    found = manifest(tmp_path, coco, "annotations/captions_val2017.json")
    assert list(found.data.values()) == JPEGS[:2]
    assert found.column("source_text") == {"1.jpg": None, "2.jpg": "First"}
    assert found.metadata("2.jpg")["captions"] == ["First", "Second"]


def test_parquet_with_paths_is_a_manifest(folder):
    pq.write_table(pa.table({"file": ["img/a.jpg"], "text": ["One"]}), folder / "list.parquet")
    assert load(folder / "list.parquet").data == {"img/a.jpg": JPEGS[0]}


def test_manifests_with_equal_names_under_other_roots_lose_nothing(tmp_path):
    files = {
        "train/0.jpg": JPEGS[0],
        "test/0.jpg": JPEGS[1],
        "train.csv": "0.jpg",
        "test.csv": "0.jpg",
    }
    assert sorted(load(write_files(tmp_path, files) / "*.csv").data.values()) == sorted(JPEGS[:2])


def test_absolute_paths_of_another_machine_are_found_under_the_image_root(folder):
    found = manifest(folder, "/home/nobody/img/a.jpg", image_root=str(folder))
    assert list(found.data.values()) == JPEGS[:1]


def test_structs_that_hold_only_paths_are_watched_as_files(folder):
    kind = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
    images = pa.array([{"path": "img/a.jpg"}, {"path": "img/later.jpg"}], kind)
    pq.write_table(pa.table({"image": images, "text": ["One", "Two"]}), folder / "a.parquet")
    found = load(folder / "a.parquet")
    assert found.data == {"img/a.jpg": JPEGS[0]}
    assert (found.members["img/later.jpg"].signature, found.members["img/a.jpg"].source_text) == (
        "missing",
        "One",
    )
