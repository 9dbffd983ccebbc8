"""Tar, zip and TFRecord."""

import gzip
import io
import shutil
import struct
import subprocess
import tarfile
import tracemalloc
import uuid
import zipfile
import zlib

import fsspec
import pyarrow as pa
import pytest

from caption_assets.errors import UsageError
from caption_assets.sources.base import Findings
from caption_assets.sources.tree import Tree
from caption_assets_tests.support.sources import (
    JPEGS,
    example,
    load,
    open_source,
    tar_bytes,
    tfrecord_bytes,
    write_files,
    zip_bytes,
)

A, B, C = JPEGS[:3]
FILES = {f"{n}.jpg": data for n, data in enumerate(JPEGS)}
RECORDS = tfrecord_bytes(example({"image/encoded": data}) for data in JPEGS)
PACKED = {
    "a.tar": tar_bytes(FILES),
    "a.tgz": tar_bytes(FILES, "gz"),
    "a.tar.xz": tar_bytes(FILES, "xz"),
    "a.tar.bz2": tar_bytes(FILES, "bz2"),
    "a.tar.zst": pa.compress(tar_bytes(FILES), "zstd", asbytes=True),
    "a.zip": zip_bytes(FILES),
    "stored.zip": zip_bytes(FILES, zipfile.ZIP_STORED),
    "piped.zip": zip_bytes(FILES, piped=True),
    "piped-stored.zip": zip_bytes(FILES, zipfile.ZIP_STORED, piped=True),
    "a.tfrecord": RECORDS,
    "train-00000-of-00001.gz": gzip.compress(RECORDS),
}


def one(folder, name, content, **settings):
    return load(write_files(folder, {name: content}) / name, **settings)


@pytest.mark.parametrize("name", PACKED)
def test_every_container_gives_its_bytes_whatever_its_name_or_place(tmp_path, name):
    fsspec.filesystem("memory").pipe_file(url := f"memory://{uuid.uuid4()}/{name}", PACKED[name])
    for found in (
        one(tmp_path, name, PACKED[name]),
        one(tmp_path, "data.bin", PACKED[name]),
        load(url),
    ):
        assert (list(found.data.values()), found.errors) == (JPEGS, {})


@pytest.mark.parametrize("name", [name for name in PACKED if not name.endswith(("bz2", "zst"))])
def test_a_cut_container_keeps_what_is_readable_and_reports_the_rest(tmp_path, name):
    found = one(tmp_path, name, PACKED[name][: len(PACKED[name]) * 6 // 10])
    assert 4 <= len(found.data) < 12
    assert list(found.data.values()) == JPEGS[: len(found.data)]
    assert "images may be lost" in found.errors[name]


def test_a_tar_cut_between_two_members_is_noticed(tmp_path):
    with tarfile.open(fileobj=io.BytesIO(PACKED["a.tar"])) as tar:
        offset = tar.getmembers()[5].offset
    found = one(tmp_path, "a.tar", PACKED["a.tar"][:offset])
    assert (len(found.data), list(found.errors)) == (5, ["a.tar"])


@pytest.mark.parametrize(("name", "offset"), [("a.tar", 0), ("a.zip", 200), ("a.tfrecord", 200)])
def test_damage_in_one_image_spares_the_others(tmp_path, name, offset):
    data = PACKED[name]
    found = one(tmp_path, name, data[:offset] + b"\xaa" * 40 + data[offset + 40 :])
    assert list(found.data.values()) == JPEGS[1:]
    assert len(found.errors) == 1


@pytest.mark.parametrize("pack", [tar_bytes, lambda files: tar_bytes(files, "gz"), zip_bytes])
def test_samples_are_grouped_by_name_in_any_order(tmp_path, pack):
    files = {"./v1.0/a 2.0.jpg": A, "0.jpg": B, "1.left.png": C, "./v1.0/a 2.0.txt": "dotted"}
    files |= {"0.txt": "zero", "1.txt": "one", "0.cls": "7\n", "1.json": '{"label": "cat", "n": 1}'}
    found = one(tmp_path, "x", pack({**files, "._0.jpg": "", "__MACOSX/0.jpg": "", "0.npy": ""}))
    assert {key: (m.source_text, m.label) for key, m in found.members.items()} == {
        "x/v1.0/a 2.0.jpg": ("dotted", "v1.0"),
        "x/0.jpg": ("zero", "7"),
        "x/1.left.png": ("one", "cat"),
    }
    assert found.metadata("x/1.left.png")["n"] == 1
    assert found.findings.skipped == {"hidden or system files": 2, ".npy files": 1}


def test_equal_names_are_different_images(tmp_path):
    tars = {"00.tar": tar_bytes({"0.jpg": A}), "01.tar": tar_bytes([("0.jpg", B), ("0.jpg", C)])}
    found = load(write_files(tmp_path, tars) / "{00..01}.tar")
    assert found.data == {"00.tar/0.jpg": A, "01.tar/0.jpg": B, "01.tar/0.jpg (2)": C}


@pytest.mark.parametrize("compression", ["", "gz"])
def test_imagenets_tar_of_tars_and_hard_links(tmp_path, compression):
    inner = {"n01440764.tar": tar_bytes({"a.JPEG": A}), "n01443537.tar": tar_bytes({"b.JPEG": B})}
    outer = io.BytesIO(tar_bytes({**inner, "c.jpg": C}))
    with tarfile.open(fileobj=outer, mode="a") as tar:
        for name, kind in (("d.jpg", tarfile.LNKTYPE), ("e.jpg", tarfile.SYMTYPE)):
            link = tarfile.TarInfo(name)
            link.type, link.linkname = kind, "c.jpg"
            tar.addfile(link)
    found = one(tmp_path, "train.tar", (gzip.compress if compression else bytes)(outer.getvalue()))
    assert (list(found.data.values()), found.errors) == ([A, B, C, C], {})
    assert list(found.column("label").values()) == ["n01440764", "n01443537", None, None]
    assert one(tmp_path, "n01440764.tar", inner["n01440764.tar"]).column("label") == {
        "n01440764.tar/a.JPEG": "n01440764"
    }


def test_names_in_an_archive_are_never_paths(cli, tmp_path):
    names = ["../../out.jpg", f"{tmp_path}/abs.jpg", "caf\udce9.jpg"]
    files = {
        "in/a.tar": tar_bytes(dict.fromkeys(names, A)),
        "in/b.zip": zip_bytes({"..\\up.jpg": A}),
    }
    assert "4 ok" in cli("prepare", write_files(tmp_path, files) / "in").out
    assert not list(tmp_path.rglob("*.jpg"))
    assert {"a.tar/out.jpg", "a.tar/caf\\xe9.jpg", "b.zip/up.jpg"} < set(
        cli.pairs("select key, 1 from images")
    )


@pytest.mark.parametrize(
    "pack",
    [
        lambda big: zip_bytes({"a.jpg": big, "b.jpg": B}),
        lambda big: tar_bytes({"a.jpg": big, "b.jpg": B}, "gz"),
        lambda big: gzip.compress(tfrecord_bytes(example({"image": data}) for data in (big, B))),
    ],
)
def test_an_image_over_the_limit_is_rejected_without_being_held(tmp_path, pack):
    write_files(tmp_path, {"x": pack(bytes(40 << 20))})
    tracemalloc.start()
    found = load(tmp_path / "x", max_bytes=100_000, max_record_bytes=1000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert list(found.data.values()) == [B]
    assert "max_bytes" in next(iter(found.errors.values()))
    assert peak < 10 << 20


def test_a_zip_method_that_is_not_read_says_what_to_do(tmp_path):
    found = one(tmp_path, "a.zip", zip_bytes({"a.jpg": A}, zipfile.ZIP_LZMA))
    assert "unpack the archive" in found.errors["a.zip/a.jpg"]


def test_a_records_other_features_are_its_metadata(tmp_path):
    row = {"image/encoded": A, "mask": B, "image/class/text": "tench", "image/class/label": 1}
    row |= {"image/caption": "A fish", "box": [0.5, 0.25], "n": [-1, 2**40]}
    found = one(tmp_path, "a.record", tfrecord_bytes([example(row), example({"n": 1})]))
    member = found.members["a.record/0"]
    assert (found.data["a.record/0"], member.label, member.source_text) == (A, "tench", "A fish")
    assert found.metadata(member.key) == {k: v for k, v in row.items() if not isinstance(v, bytes)}
    assert found.errors == {"a.record/1": "the record has no image/encoded"}
    with pytest.raises(UsageError, match="left, right"):
        one(tmp_path, "b.record", tfrecord_bytes([example({"left": A, "right": B})]))


@pytest.mark.parametrize("name", ["a.tar", "a.tgz", "a.zip", "a.tfrecord"])
def test_a_failing_disk_is_not_taken_for_damage(tmp_path, monkeypatch, name):
    source = open_source(write_files(tmp_path, {name: PACKED[name]}))
    members = list(source.scan(Findings()))

    class Failing(io.BytesIO):
        def read(self, size):
            if self.tell() + size > 3000:
                raise OSError("the connection broke")
            return super().read(size)

    monkeypatch.setattr(Tree, "open", lambda *_: Failing(PACKED[name]))
    with pytest.raises(OSError, match="connection broke"):
        list(source.read((member.locator, member.signature) for member in members))
    with pytest.raises(UsageError, match="connection broke"):
        list(source.scan(Findings()))


def test_joined_tars_keep_their_own_sidecars(tmp_path):
    joined = b"".join(
        tar_bytes({"0.jpg": data, "0.txt": text}) for data, text in ((A, "a"), (B, "b"))
    )
    found = one(tmp_path, "x.tar", joined)
    assert (list(found.data.values()), list(found.column("source_text").values())) == (
        [A, B],
        ["a", "b"],
    )


def test_a_bad_first_record_and_an_unlabelled_one(tmp_path):
    records = [example({"image": data, "label": -1}) for data in (b"junk", A)]
    found = one(tmp_path, "a.tfrecord", tfrecord_bytes(records))
    assert (list(found.data.values()), list(found.column("label").values())) == (
        [b"junk", A],
        [None] * 2,
    )


NAMES = {"gbk": "楷书", "cp932": "表ソ", "cp866": "кошки"}  # Shift-JIS has a backslash in those two


def unflagged_zip(folder, extra=b""):
    """With one image in a folder of that name in bytes. zipfile itself would write UTF-8."""
    entry = zipfile.ZipInfo("#" * len(folder) + "/1.jpg")
    entry.extra = extra
    with zipfile.ZipFile(out := io.BytesIO(), "w") as archive:
        archive.writestr(entry, A)
    return out.getvalue().replace(entry.filename.encode(), folder + b"/1.jpg")


def unicode_path(old, new):
    field = b"\x01" + struct.pack("<I", zlib.crc32(old)) + new.encode()
    return struct.pack("<HH", 0x7075, len(field)) + field


@pytest.mark.parametrize(("encoding", "label"), NAMES.items())
@pytest.mark.parametrize("kind", ["zip", "cut zip", "tar"])
def test_names_that_are_not_utf8_are_pointed_out_and_take_the_encoding_key(
    tmp_path, kind, encoding, label
):
    name = label.encode(encoding)
    data = unflagged_zip(name)[: -30 if kind == "cut zip" else None]
    if kind == "tar":
        data = tar_bytes({name.decode(errors="surrogateescape") + "/1.jpg": A})
    [note] = one(tmp_path, "a", data).findings.notes
    assert "not UTF-8" in note and "--encoding" in note
    told = one(tmp_path, "a", data, encoding=encoding)
    assert (told.members[f"a/{label}/1.jpg"].label, told.findings.notes) == (label, [])


def test_without_the_key_a_zips_names_are_utf8_or_cp437(tmp_path):
    found = one(tmp_path, "a", unflagged_zip("楷书".encode()))
    assert (list(found.data), found.findings.notes) == (["a/楷书/1.jpg"], [])
    assert list(one(tmp_path, "a", unflagged_zip(b"caf\x82")).data) == ["a/café/1.jpg"]


def test_the_encoding_key_spares_flagged_names_and_tells_of_those_that_could_be_utf8(tmp_path):
    assert list(one(tmp_path, "a", zip_bytes({"é.jpg": A}), encoding="gbk").data) == ["a/é.jpg"]
    found = one(tmp_path, "a", unflagged_zip("è".encode()), encoding="utf-16")
    assert list(found.data) == ["a/è/1.jpg"]
    found = one(tmp_path, "a", unflagged_zip("è".encode()), encoding="gbk")
    assert list(found.data) == ["a/猫/1.jpg"]
    assert "may be UTF-8" in found.findings.notes[0]


def test_a_zips_unicode_path_is_taken_unless_it_is_stale_or_the_layout_is_plain(tmp_path):
    data = unflagged_zip(b"\xaa\xae\xe2", unicode_path(b"\xaa\xae\xe2/1.jpg", "кот/1.jpg"))
    found = one(tmp_path, "a", data)
    assert (list(found.data), found.findings.notes) == (["a/кот/1.jpg"], [])
    assert list(one(tmp_path, "a", data, layout="plain").data) == ["a/¬«Γ/1.jpg"]
    renamed = unflagged_zip(b"dog", unicode_path(b"cat/1.jpg", "кот/1.jpg"))
    assert list(one(tmp_path, "a", renamed).data) == ["a/dog/1.jpg"]


@pytest.mark.skipif(not shutil.which("zip"), reason="needs Info-ZIP's zip on the PATH")
@pytest.mark.parametrize("options", [[], ["-fz"]], ids=["zip", "zip64"])
def test_a_split_zip_says_how_to_join_it(tmp_path, options):
    files = {name: data + bytes(20_000) for name, data in FILES.items()}
    write_files(tmp_path, files)
    (tmp_path / "in").mkdir()
    split = ["zip", "-q0", "-s", "64k", *options, "in/a.zip", *files]
    subprocess.run(split, cwd=tmp_path, check=True)
    found = load(tmp_path / "in")
    assert all(files[key.removeprefix("a.zip/")] == data for key, data in found.data.items())
    assert len(found.data) + len(found.errors) == (1 if options else 12)
    assert found.errors and all("split zip; join it" in error for error in found.errors.values())


def test_a_whole_zip_with_a_wrong_part_number_is_read(tmp_path):
    data = PACKED["a.zip"]
    found = one(tmp_path, "a.zip", data[:-18] + b"\1\0\1\0" + data[-14:])
    assert (list(found.data.values()), found.errors) == (JPEGS, {})
