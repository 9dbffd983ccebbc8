"""Archives that must be joined or unpacked first."""

import pytest

from caption_assets.sources.base import advice
from caption_assets_tests.support.sources import JPEGS, load, tar_bytes, write_files, zip_bytes

FILES = {f"{n}.jpg": data for n, data in enumerate(JPEGS)}


@pytest.mark.parametrize(
    ("names", "fix"),
    [
        (["a.7z", "a.7z.001", "a.part1.rar", "A.RAR", "a.r00"], "unpack them"),
        (["a.z01", "a.z100"], "zip -s 0"),
        (["a.zip.001", "a.tar.gz.aa", "a.tar.00", "a.tgz.part-ab", "a.tar.gzaa"], "`cat`"),
    ],
)
def test_the_scan_says_what_to_do_with_them(cli, tmp_path, names, fix):
    write_files(tmp_path / "in", dict.fromkeys(names, b"?" * 600))
    said = cli("prepare", tmp_path / "in", code=2).err
    assert f"only {len(names)} " in said and fix in said


def test_other_names_get_no_advice():
    assert not any(map(advice, ["a.tar.gz", "a.tar.lz", "a.zip.md5", "a.001", "rar.txt"]))


@pytest.mark.parametrize(
    ("whole", "parts"),
    [
        (zip_bytes(FILES), ("a.zip.001", "a.zip.002")),
        (tar_bytes(FILES, "gz"), ("a.tgz.aa", "a.tgz.ab")),
    ],
    ids=["zip", "tar"],
)
def test_a_first_part_is_not_called_damaged(tmp_path, whole, parts):
    half = len(whole) // 2
    found = load(write_files(tmp_path, {parts[0]: whole[:half], parts[1]: whole[half:]}) / "a.*")
    assert found.data
    assert "split archive (join" in found.errors[parts[0]]
