"""Large manifests and trees are streamed. With the limits lowered, small ones read the same."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from caption_assets.errors import UsageError
from caption_assets.sources import folder as folder_module
from caption_assets.sources import manifest, rows, spill
from caption_assets.sources.base import Findings
from caption_assets_tests.sources.test_manifest import SAVED
from caption_assets_tests.support.sources import open_source, write_files

PATHS = [f"img/{n % 40}.jpg" for n in range(45)]  # five repeat, and ten have no file
FILES = dict.fromkeys([*PATHS[:30], "img/a.jpg", "img/b c.jpg"], "")
LINES = [json.dumps({"path": path, "n": n}) for n, path in enumerate(PATHS)]
MANIFESTS = {
    **{f"{way}.csv": content for way, content in SAVED.items()},
    "late label.jsonl": "\n".join([*LINES, "{cut", '{"path": "img/a.jpg", "label": "x"}', "[]"]),
    "document.json": json.dumps([{"path": path} for path in PATHS], indent=1),
    "chat.jsonl": '{"image": "img/a.jpg", "conversations": [{"from": "gpt", "value": "Hi"}]}\n' * 9,
    "late accent.csv": "\n".join(["path,text", *PATHS, "img/a.jpg,é"]).encode("cp1252"),
    "late quote.tsv": "\n".join(["path\ttext", *PATHS, 'img/a.jpg\t"One" it is']),
    "late column.csv": "\n".join(["path,,", *PATHS, "img/a.jpg,x,", "img/b c.jpg,,,long"]),
    "stray quote.csv": "\n".join(["path,text", *PATHS, 'img/a.jpg,"One']),
    "line breaks.csv": "path,text\n" + "".join(f'{p},"One\r\nTwo\n\nThree" \n' for p in PATHS),
    "pandas.csv": "path,caption\n" + "".join(f"{p},\"['A dog.', 'A pup.']\"\n" for p in PATHS),
    "classes.txt": "Title\n" + "".join(f"{p} {len(p)}\n" for p in PATHS) + "stray",
    "flickr.csv": "".join(f"{p}#0,A dog runs.\n" for p in PATHS),
    "commas.csv": "".join(f"{p}, A dog{', running' * (1 + n % 2)}\n" for n, p in enumerate(PATHS)),
    "moved.txt": "\n".join(f"/old{n}/{p}" for n, p in enumerate(PATHS)),
}


def listed(path, **settings):
    try:
        return list(open_source(path, **settings).scan(findings := Findings())), findings
    except UsageError as error:
        return str(error), None


def lower_limits(monkeypatch):
    monkeypatch.setattr(spill, "MEMORY_BYTES", 8)
    monkeypatch.setattr(spill, "MEMORY_ROWS", 3)
    monkeypatch.setattr(spill, "BATCH_ROWS", 2)
    monkeypatch.setattr(rows, "_BLOCK_CHARS", 150)


@pytest.mark.parametrize("layout", ["auto", "plain"])
@pytest.mark.parametrize("name", MANIFESTS)
def test_a_streamed_manifest_reads_the_same(tmp_path, monkeypatch, name, layout):
    path = write_files(tmp_path, FILES | {name: MANIFESTS[name]}) / name
    members, findings = listed(path, layout=layout)
    assert findings or layout == "plain" or "stray quote" in members
    lower_limits(monkeypatch)
    monkeypatch.setattr("caption_assets.sources.manifest.read_list", None)  # for whole files
    streamed, streamed_findings = listed(path, layout=layout)
    assert streamed == members
    for each in filter(None, (findings, streamed_findings)):
        each.encodings = list(each.encodings)  # the example may start with its block
    assert streamed_findings == findings


def test_streamed_parquet_manifests_drop_each_others_repeats(tmp_path, monkeypatch):
    for name, paths in (("a", PATHS[:25]), ("b", PATHS[20:])):
        table = pa.table({"path": paths, "text": [name] * len(paths)})
        pq.write_table(table, write_files(tmp_path, FILES) / f"{name}.parquet", row_group_size=7)
    lower_limits(monkeypatch)
    members, findings = listed(tmp_path / "*.parquet")
    texts = ["a"] * 25 + ["b"] * 15
    assert [(m.key, m.source_text) for m in members] == list(zip(PATHS, texts, strict=False))
    assert findings.skipped == {"rows that repeat an image": 10}


def test_a_large_remote_manifest_is_streamed_from_a_copy(bucket, monkeypatch):
    bucket[0].pipe({"bucket/in/img/a.jpg": b"x", "bucket/in/a.csv": b"path,text\nimg/a.jpg,Hi"})
    lower_limits(monkeypatch)
    monkeypatch.setattr("caption_assets.sources.tree._MOST_BYTES", 8)
    [member], _ = listed("s3://bucket/in/a.csv")
    assert (member.key, member.source_text, member.error) == ("img/a.jpg", "Hi", None)


@pytest.mark.parametrize(
    ("more", "in_parts"),
    [
        ({"README.md": "Pets", "cat/0.txt": "Hi", "cat/9.cls": "x", "cat/5/1.txt": "Deep"}, True),
        ({"metadata.csv": "path,text\ntrain/1.jpg,Hi"}, False),
        ({"captions/cat/1.txt": "Hi"}, False),
        ({"masks/cat/1.png": ""}, False),
    ],
)
def test_a_large_tree_reads_the_same_in_parts(tmp_path, monkeypatch, more, in_parts):
    images = [f"{name}/{n}.jpg" for name in ("cat", "cat/5", "train", "val") for n in range(10)]
    expected = listed(write_files(tmp_path, dict.fromkeys(images, "") | more))
    lower_limits(monkeypatch)
    parts, annotate = [], folder_module.annotate
    monkeypatch.setattr(folder_module, "annotate", lambda *a: parts.append(a) or annotate(*a))
    assert listed(tmp_path) == expected
    assert (len(expected[0]), len(parts) > 1) == (40, in_parts)


def test_json_lines_whose_first_is_cut_are_still_streamed(tmp_path, monkeypatch):
    path = write_files(tmp_path, FILES | {"a.jsonl": "\n".join(['{"pa', *LINES])}) / "a.jsonl"
    expected = listed(path)[0]
    lower_limits(monkeypatch)
    monkeypatch.setattr(rows, "_whole", None)
    assert listed(path)[0] == expected
    assert len(expected) == 41


def test_the_spellings_of_only_so_many_folders_are_kept(tmp_path, monkeypatch):
    files = {f"{folder}/{n}.jpg": "" for n in range(3) for folder in "abcdefgh"}
    lines = "\n".join(["path", *(name.replace(".jpg", ".JPG") for name in files)])
    path = write_files(tmp_path, files | {"list.csv": lines}) / "list.csv"
    expected, held, index = listed(path)[0], [], manifest.Locator._index
    monkeypatch.setattr(manifest, "_MOST_INDEXED_NAMES", 20)
    monkeypatch.setattr(
        manifest.Locator, "_index", lambda s, f: held.append(s._indexed_names) or index(s, f)
    )
    assert listed(path)[0] == expected
    assert not any(member.error for member in expected)
    assert 0 < max(held) <= 20
