import os
import uuid
from collections import Counter

import fsspec
import pytest

from caption_assets.errors import UnreadableImage, UsageError
from caption_assets.sources.folder import FolderSource
from caption_assets_tests.support.pictures import write_photos


def scan(folder, **options):
    skipped = Counter()
    return {m.key: m for m in FolderSource(str(folder), **options).scan(skipped)}, skipped


def test_the_label_is_the_parent_folder(tmp_path):
    members, _ = scan(write_photos(tmp_path, "top.PNG", "a/x.JPEG", "a/b c/y.webp"))
    labels = {key: member.label for key, member in members.items()}
    assert labels == {"top.PNG": None, "a/x.JPEG": "a", "a/b c/y.webp": "b c"}


def test_clutter_is_skipped_and_counted(tmp_path):
    clutter = ["._a.png", "__MACOSX/a.png", ".DS_Store", "Thumbs.db", "notes.txt", "out/a.jpg"]
    write_photos(tmp_path, "a.png", *clutter)
    os.mkfifo(tmp_path / "pipe.jpg")
    members, skipped = scan(tmp_path, exclude=[str(tmp_path / "out")])
    assert list(members) == ["a.png"]
    assert skipped == {"hidden or system files": 4, ".txt files": 1, "pipes and devices": 1}


def test_links_are_followed_but_not_in_circles(tmp_path):
    root, other = write_photos(tmp_path / "root", "a/1.jpg"), write_photos(tmp_path / "o", "2.jpg")
    (root / "linked").symlink_to(other)
    (root / "a/up").symlink_to(root)
    (root / "3.jpg").symlink_to(other / "2.jpg")
    (root / "broken.jpg").symlink_to(other / "later.jpg")
    members, skipped = scan(root)
    assert set(members) == {"a/1.jpg", "linked/2.jpg", "3.jpg", "broken.jpg"}
    assert skipped == {"links back to a parent folder": 1}
    with pytest.raises(UnreadableImage, match="link"):
        FolderSource(str(root)).read(b"broken.jpg")
    write_photos(other, "later.jpg")
    assert scan(root)[0]["broken.jpg"].signature != members["broken.jpg"].signature


def test_any_name_can_be_read_back(tmp_path):
    names = ["[a]*?.jpg", "a::b.jpg", "it's \n.jpg", "back\\slash.jpg", "~/x.jpg", "%41#.jpg"]
    root = write_photos(tmp_path / "[root]::x", *names)
    members, _ = scan(root)
    source = FolderSource(str(root))
    read = {key: source.read(member.locator) for key, member in members.items()}
    assert read == {name: (root / name).read_bytes() for name in names}


def test_a_url_is_a_folder_too():
    url = f"memory://{uuid.uuid4()}"
    fsspec.filesystem("memory").pipe_file(f"{url}/cat/1.jpg", b"bytes")
    [member] = scan(url)[0].values()
    assert (member.key, member.label) == ("cat/1.jpg", "cat")
    assert FolderSource(url).read(member.locator) == b"bytes"


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(UsageError, match="nowhere does not exist"):
        scan(tmp_path / "nowhere")
