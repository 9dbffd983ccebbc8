"""Each format, read back by its real loader."""

import io
import json
import tomllib

import datasets
import duckdb
import pytest
import webdataset
from PIL import Image, ImageOps

from caption_assets.export import base
from caption_assets_tests.support import inline
from caption_assets_tests.support.pictures import distance, encode, picture
from caption_assets_tests.support.sources import write_files

TURNED = Image.Exif()
TURNED[0x0112] = 6
# Keys that collide as names, or that loaders read a meaning into.
FILES = {
    "train/a.jpg": encode(picture(1, (700, 600))),
    "train/a.png": encode(picture(2), "PNG"),
    "test/a.jpg": encode(picture(3), exif=TURNED),
    "v1.0/A b.tif": encode(picture(4), "TIFF"),
}
CAPTIONS = ["=SUM(A1), é", 'A "cat"\non two lines.', "A turned one.", "A scan."]
ROWS = {key: (caption, "") for key, caption in zip(FILES, CAPTIONS, strict=True)}


@pytest.fixture
def export(exporting, judged, tmp_path):
    write_files(tmp_path / "in", FILES)
    judged({**ROWS, "bad.jpg": ("A wrong one.", "")})
    return exporting


def hub(builder, folder, **options):
    return datasets.load_dataset(builder, cache_dir=str(folder.parent / "cache"), **options)[
        "train"
    ]


def by_duckdb(folder, file):
    rows = duckdb.sql(f"select file_name, caption from '{folder / file}'").fetchall()
    return [(Image.open(folder / name), text.removeprefix("'")) for name, text in rows]


def by_webdataset(folder):
    sizes = json.loads((folder / "sizes.json").read_text())
    loader = webdataset.WebDataset([str(folder / name) for name in sizes], shardshuffle=False)
    pairs = list(loader.decode("pil").to_tuple("jpg", "txt"))
    assert len(pairs) == sum(sizes.values())
    return pairs


def by_kohya(folder):
    config = tomllib.loads((folder / "dataset.toml").read_text())
    suffix, [subset] = config["general"]["caption_extension"], config["datasets"][0]["subsets"]
    files = [file for file in (folder / subset["image_dir"]).iterdir() if file.suffix != suffix]
    return [(Image.open(f), f.with_suffix(suffix).read_text().split("\n")[0]) for f in files]


def by_llava(folder):
    rows = hub("json", folder, data_files=str(folder / "llava.json"))
    assert all(row["conversations"][0]["value"].startswith("<image>") for row in rows)
    return [(Image.open(folder / row["image"]), row["conversations"][1]["value"]) for row in rows]


def by_turns(folder):
    rows = hub(str(folder), folder)
    return [(i, t["assistant"]) for r in rows for i, t in zip(r["images"], r["texts"], strict=True)]


LOADERS = {
    "parquet": lambda folder: [(r["image"], r["caption"]) for r in hub(str(folder), folder)],
    "jsonl": lambda folder: by_duckdb(folder, "captions.jsonl"),
    "csv": lambda folder: by_duckdb(folder, "captions.csv"),
    "imagefolder": lambda f: [
        (r["image"], r["text"]) for r in hub("imagefolder", f, data_dir=str(f))
    ],
    "sidecar": by_kohya,
    "webdataset": by_webdataset,
    "conversations": by_turns,
    "llava": by_llava,
}


def check(pairs):
    found = {" ".join(text.split()): image for image, text in pairs}
    assert len(pairs) == len(found) == len(FILES)
    for data, caption in zip(FILES.values(), CAPTIONS, strict=True):
        expected = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
        assert distance(found[" ".join(caption.split())], expected) < 5


@pytest.mark.parametrize("format", LOADERS)
def test_each_caption_comes_back_on_its_own_original(export, format, monkeypatch):
    monkeypatch.setattr(base, "FILE_BYTES", 5000)
    monkeypatch.setattr(base, "_GROUP_ROWS", 1)
    check(LOADERS[format](folder := export("--format", format)))
    card = (folder / "README.md").read_text()
    assert "a {metadata.a}" in card
    assert "- 1 with only flagged captions" in card


def test_conversations_are_packed_within_both_budgets(export):
    for tokens, images, rows in ((200, 8, 2), (1000, 3, 2), (1000, 8, 1), (10, 8, 4)):
        folder = export(
            "--format", "conversations", "--pack-tokens", tokens, "--pack-images", images
        )
        assert len(hub(str(folder), folder)) == rows
        assert f"4 samples are packed into {rows} rows" in export.ran.out
        check(by_turns(folder))


def test_the_choices(export, judged, tmp_path):
    def keys(*flags):
        folder = export("--format", "jsonl", "--no-images", *flags)
        assert not (folder / "images").exists()
        return {json.loads(line)["key"] for line in (folder / "captions.jsonl").open()}

    assert keys("--keep-flagged") == {*FILES, "bad.jpg"}
    assert keys("--where", "width > 100 and score > 0") == {"train/a.jpg"}
    write_files(tmp_path / "in", {"z.jpg": FILES["train/a.jpg"]})
    judged({**ROWS, "z.jpg": ("", "A copy.")})
    assert keys("--captioner", "b") == {"z.jpg"}
    assert keys("--dedupe") == set(FILES)
    assert keys("--dedupe", "--where", "key != 'train/a.jpg'") == {*list(FILES)[1:], "z.jpg"}
    sizes = {image.size for image, _ in by_kohya(export("--format", "sidecar", "--resized"))}
    assert max(map(max, sizes)) == 512


def test_an_export_follows_the_configuration(cli, export):
    cli.edit("[score]", "[flags]\nmismatch_below = -1\n[score]")
    assert len(by_kohya(export("--format", "sidecar"))) == 5


def test_no_cell_of_a_csv_is_a_formula(export):
    assert '"\'=SUM(A1), é"' in (export("--format", "csv") / "captions.csv").read_text()


def test_a_changed_original_is_left_out_and_said(export, tmp_path):
    (tmp_path / "in/train/a.png").write_bytes(FILES["train/a.jpg"])
    assert len(by_kohya(export("--format", "sidecar", code=1))) == 3
    assert "left out 1 changed or gone" in export.ran.out


def test_a_wrong_call_writes_nothing(cli, export, tmp_path):
    mine = write_files(tmp_path / "mine", {"README.md": "mine"})
    assert "not empty" in cli("export", "--out", mine, code=2).err
    assert "would be scanned" in cli("export", "--out", tmp_path / "in/out", code=2).err
    for flags in (
        ["--where", "false"],
        ["--where", "true; drop table images"],
        ["--captioner", "c"],
        ["--format", "llava", "--no-images"],
        ["--format", "jsonl", "--seed", 1],
        ["--format", "jsonl", "--samples-per-file", 2],
        ["--format", "conversations", "--tokenizer", "nowhere.json"],
    ):
        assert not export(*flags, code=2).exists()


@pytest.mark.parametrize(
    ("format", "column"), [("webdataset", "txt"), ("jsonl", "caption"), ("llava", "conversations")]
)
def test_the_card_leads_datasets_to_the_captions(export, format, column):
    folder = export("--format", format)
    assert len(hub(str(folder), folder)[column]) == len(FILES)


def test_the_card_gives_the_system_prompt(cli, export, monkeypatch):
    cli.edit('name = "a"', 'name = "a"\nsystem_prompt = "Be brief."')
    inline.run(cli.project, monkeypatch)
    assert "system_prompt: Be brief." in (export("--format", "csv") / "README.md").read_text()
