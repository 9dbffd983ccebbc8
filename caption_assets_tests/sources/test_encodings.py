import random

import pytest

from caption_assets.sources.base import Findings
from caption_assets.sources.labels import read_labels
from caption_assets.text_files import decode
from caption_assets_tests.support.sources import JPEGS, load, tar_bytes, write_files

WESTERN = [
    "café",
    "Müller",
    "über",
    "µm",
    "5€",
    "20°C",
    "it\u2019s",
    "“cat”",
    "½",
    "a",
    "cats",
    "-1",
]
OTHER = ["猫", "кот", "😀", "👨\u200d👩\u200d👧", "★★★", ">_<", "charset=gbk"]


@pytest.mark.parametrize(
    ("encoding", "words", "fewest"),
    [
        *((name, WESTERN + OTHER, 1) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-32")),
        ("cp1252", WESTERN, 1),
        *((name, WESTERN, 2) for name in ("utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")),
    ],
)
def test_short_texts_are_read_as_they_were_written(encoding, words, fewest):
    rng = random.Random(0)
    texts = [" ".join(rng.choices(words, k=rng.randint(fewest, 4))) for _ in range(300)]
    assert [decode(text.encode(encoding)).text for text in texts] == texts


def test_a_stray_byte_in_utf8_is_not_passed_over(tmp_path):
    content = "path,text\na.jpg,crème\n".encode() + b"b.jpg,the owl\x92s\n"
    file = write_files(tmp_path, {"a.jpg": JPEGS[0], "b.jpg": JPEGS[1], "a.csv": content}) / "a.csv"
    said = load(file).findings.origins()[-1]
    assert all(part in said for part in ("cp1252", "a.csv", "crÃ¨me", "--encoding"))
    found = load(file, encoding="utf-8")
    assert list(found.column("source_text").values()) == ["crème", "the owl\ufffds"]
    assert "owl\ufffds" in found.findings.origins()[-1]


@pytest.mark.parametrize(("encoding", "text"), [("gbk", "桌上的猫"), ("shift_jis", "机の上の猫")])
@pytest.mark.parametrize("path", ["list.csv", "loose", "a.tar"])
def test_the_guess_is_named_and_the_key_overrides_it(tmp_path, encoding, text, path):
    pair = {"a.jpg": JPEGS[0], "a.txt": text.encode(encoding)}
    files = {f"loose/{name}": data for name, data in pair.items()}
    files |= {
        "a.tar": tar_bytes(pair),
        "list.csv": f"path,text\nloose/a.jpg,{text}".encode(encoding),
    }
    assert list(load(write_files(tmp_path, files) / path).findings.encodings) == ["cp1252"]
    assert list(load(tmp_path / path, encoding=encoding).column("source_text").values()) == [text]


def test_utf8_goes_unmentioned(tmp_path):
    files = {"a.jpg": JPEGS[0], "a.txt": "\ufeff猫", "b.jpg": JPEGS[1], "b.txt": "cat"}
    assert not load(write_files(tmp_path, files)).findings.encodings


def test_a_labels_file_takes_the_encoding_too(tmp_path):
    file, findings = write_files(tmp_path, {"a": "0,猫\n1,狗".encode("gbk")}) / "a", Findings()
    assert read_labels(str(file), "gbk", findings) == {"0": "猫", "1": "狗"}
    assert list(findings.encodings) == ["gbk"]
