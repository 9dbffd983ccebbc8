"""Variants and answers in each format, read back by its real loader."""

import csv
import json

import datasets
import pytest
import webdataset

from caption_assets import CaptionProject
from caption_assets.errors import UsageError
from caption_assets_tests.export.conftest import finished
from caption_assets_tests.support import fakes
from caption_assets_tests.support.commands import Cli
from caption_assets_tests.support.pictures import write_photos
from caption_assets_tests.support.sources import write_files

REFUSAL = "I cannot help with that."
SCHEMA = {
    "type": "object",
    "properties": {
        "has_text": {"type": "boolean"},
        "people": {"type": ["integer", "null"]},
        "tags": {"type": "array", "items": {"type": "string"}},
        "boxes": {
            "type": "array",
            "items": {"type": "object", "properties": {"x": {"type": "number"}}},
        },
        "grid": {"type": "array", "items": {"type": "array", "items": {"type": "integer"}}},
    },
}
BLANK = {"has_text": False, "people": None, "tags": [], "boxes": [], "grid": []}
# The first images lack the long caption, the answer, or its values.
ANSWERS = {f"{n:02}.jpg": None if n < 6 else BLANK for n in range(12)} | {
    "10.jpg": BLANK | {"has_text": True, "tags": ["007", "NA"]},
    "11.jpg": BLANK | {"people": 2, "boxes": [{"x": 0.5}], "grid": [[1], []]},
}
LONG = {key: f"A long one of {key}." if key > "07" else None for key in ANSWERS}
CONFIG = f"""
[[sources]]
name = "s"
path = "../in"
[filter]
where = "key != 'junk.jpg'"
[variants.short]
prefix = "ohwx, "
[[captioners]]
name = "facts"
model = "{fakes.SCRIPT}"
prompt = "f {{metadata.facts}}"
schema = "facts.json"
where = "key > '06'"
[[captioners]]
name = "brief"
model = "{fakes.SCRIPT}"
prompt = "b {{metadata.short}}"
variant = "short"
[[captioners]]
name = "wordy"
model = "{fakes.SCRIPT}"
prompt = "w {{metadata.long}}"
variant = "long"
where = "key > '07'"
"""


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    """A finished project. Tests only read it."""
    folder = tmp_path_factory.mktemp("recipe")
    said = {key: (f"short {key}", LONG[key] or REFUSAL, ANSWERS[key]) for key in ANSWERS}
    said |= dict.fromkeys(("junk.jpg", "refused.jpg"), (REFUSAL, "Only a long one.", BLANK))
    rows = (
        {"file_name": key, "short": short[::-1], "long": long[::-1], "facts": json.dumps(a)[::-1]}
        for key, (short, long, a) in said.items()
    )
    write_photos(folder / "in", *said)
    write_files(folder / "in", {"metadata.jsonl": "\n".join(map(json.dumps, rows))})
    write_files(folder / "project", {"captions.toml": CONFIG, "facts.json": json.dumps(SCHEMA)})
    return finished(folder)


@pytest.fixture
def cli(recipe, capfd):
    return Cli(recipe, capfd)


def load(path, folder, **options):
    cache = str(folder.parent / "cache")
    return list(datasets.load_dataset(str(path), cache_dir=cache, split="train", **options))


def check(records, caption="caption"):
    assert {row["key"]: row["caption_long"] for row in records} == LONG
    assert {row["key"]: row["answers_facts"] for row in records} == ANSWERS
    assert all(
        row[caption] == row["caption_short"] == f"ohwx, short {row['key']}" for row in records
    )


@pytest.mark.parametrize(
    ("format", "options"),
    [("parquet", {}), ("webdataset", {}), ("jsonl", {"chunksize": 500}), ("imagefolder", {})],
)
def test_datasets_loads_variants_and_answers_that_the_first_rows_lack(exporting, format, options):
    folder = exporting("--format", format, "--variant", "all", "--no-shuffle")
    for streaming in (False, True):
        rows = load(folder, folder, streaming=streaming, **options)
        check(
            [row.get("json", row) for row in rows], "text" if format == "imagefolder" else "caption"
        )


def test_tars_load_without_their_card_and_with_webdataset(exporting):
    folder = exporting("--format", "webdataset", "--variant", "all", "--samples-per-file", 100)
    check([row["json"] for row in load("webdataset", folder, data_files=str(folder / "*.tar"))])
    samples = list(webdataset.WebDataset(str(folder / "000000.tar"), shardshuffle=False).decode())
    check([sample["json"] | {"txt": sample["txt"]} for sample in samples], "txt")


def test_a_csv_has_a_column_for_each_field(exporting):
    folder = exporting("--format", "csv", "--variant", "all", "--no-images")
    with (folder / "captions.csv").open(encoding="utf-8-sig") as stream:
        cells = {row["key"]: row for row in csv.DictReader(stream)}
    assert json.loads(cells["10.jpg"]["answers_facts.tags"]) == ["007", "NA"]
    rows = load(folder, folder, chunksize=2)
    assert [row["answers_facts.people"] for row in rows] == [None] * 11 + [2]
    assert [row["answers_facts.has_text"] for row in rows[5:11:5]] == [None, "true"]
    assert {row["key"]: row["caption_long"] for row in rows} == LONG


def test_each_variant_is_a_sidecar_of_its_own(exporting):
    folder = exporting("--format", "sidecar", "--variant", "all", "--names", "original")
    assert {file.name: file.read_text() for file in folder.glob("images/*.txt")} == {
        **{key.replace("jpg", "txt"): f"ohwx, short {key}" for key in LONG},
        **{key.replace("jpg", "long.txt"): text for key, text in LONG.items() if text},
    }
    check(load(folder, folder), "text")


def test_the_first_variant_decides_who_is_exported_and_the_rest_is_explained(recipe, tmp_path):
    def export(name, *variants):
        return CaptionProject(recipe).export(tmp_path / name, variant=variants, quiet=True)

    short, long = export("a", "all"), export("b", "long", "all")
    assert short.variants == {"short": 12, "long": 5}
    assert short.left_out == {"skipped by [filter]": 1, "with only flagged captions": 1}
    assert any(note.startswith("1 images lack the variant short but") for note in short.notes)
    assert list(long.variants.items()) == [("long", 6), ("short", 5)]
    assert long.left_out["that a captioner's `where` did not ask about"] == 7
    card = (tmp_path / "a/README.md").read_text()
    for text in (
        "key != 'junk.jpg'",
        '"ohwx, "',
        "long: 5 captions",
        'answers_facts.people: "int64"',
    ):
        assert text in card


def test_a_condition_reads_answers_variants_and_measures(recipe, tmp_path):
    where = "(facts.has_text or answers_facts.people = 2) and caption_long > '' and sharpness > 0"
    options = {"variant": "all", "where": where, "dedupe": True, "quiet": True}
    assert CaptionProject(recipe).export(tmp_path / "out", **options).exported == 2


@pytest.mark.parametrize(
    ("options", "fix"),
    [
        ({}, "Give --variant short, or --variant all for short, long"),
        ({"variant": "wide"}, "Choose from main, short, long"),
        ({"variant": "all", "format": "llava"}, "export once for each --variant"),
        ({"variant": "all", "out": None, "in_place": True}, "give one --variant of short, long"),
    ],
)
def test_a_wrong_choice_of_variants_says_what_to_do(recipe, tmp_path, options, fix):
    with pytest.raises(UsageError, match=fix):
        CaptionProject(recipe).export(**{"out": tmp_path / "out", "quiet": True} | options)
    assert not (tmp_path / "out").exists()
