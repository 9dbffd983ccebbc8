"""What a rescan reads, and that skipping containers and spilling to disk change no result."""

import contextlib
import os
import random
import shutil
import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from caption_assets.config.schema import Config, Schedule, SourceSettings
from caption_assets.errors import UsageError
from caption_assets.project import Project
from caption_assets.sources import spill
from caption_assets.sources.base import Findings
from caption_assets.sources.source import Source
from caption_assets.sources.tree import Tree
from caption_assets.steps.progress import Progress
from caption_assets.steps.resize import resize_shard
from caption_assets.steps.scan import changes as changes_module
from caption_assets.steps.scan.changes import compare
from caption_assets.steps.scan.index import ContainerIndex
from caption_assets.steps.scan.scan import scan, shard_sizes
from caption_assets.steps.workspace import Workspace
from caption_assets.store.files import DamagedFile, Files
from caption_assets.store.store import Store, shard_file
from caption_assets_tests.support.projects import Notes
from caption_assets_tests.support.sources import JPEGS, tar_bytes, write_files

STORED = ["key", "signature", "label", "source_text", "metadata", "error"]


class Dataset:
    """A folder of tars, and a project that scans it."""

    def __init__(self, folder):
        self.folder, self.source, self.settings = folder / "project", folder / "in", {}
        self._clock = 0

    def write(self, name, content):
        write_files(self.source, {name: content})
        self._clock += 1
        os.utime(self.source / name, (self._clock, self._clock))

    def pack(self, name, count, text="Hi"):
        files = {f"cat/{n}.jpg": JPEGS[n % 12] for n in range(count)}
        self.write(name, tar_bytes(files | {"cat/0.txt": text, "cat/0_mask.png": "x"}))

    def workspace(self):
        source = SourceSettings(name="s", path=str(self.source), **self.settings)
        config = Config(sources=[source], shard_size=6, schedule=Schedule(settle_seconds=60))
        return Workspace(Project(self.folder, config))

    def scan(self, progress=None, **options):
        return scan(self.workspace(), progress or Progress(), allow_removals=True, **options)[0]

    def stored(self):
        workspace = self.workspace()
        return sorted(
            tuple(row[name] for name in STORED)
            for shard in workspace.shards()
            for row in workspace.files.read_table(shard_file(shard.key)).to_pylist()
            if row["image_id"] not in shard.retired
        )

    def listed(self):
        """By a source that remembers nothing."""
        project = self.workspace().project
        source = Source(project, project.config.sources[0], Store("memory://no-store"))
        members = source.scan(Findings())
        return sorted(tuple(getattr(member, name) for name in STORED) for member in members)


@pytest.fixture
def data(tmp_path):
    """Scanned once, into two shards of three tars each."""
    dataset = Dataset(tmp_path)
    for name in "abcdef":
        dataset.pack(f"{name}.tar", 2)
    dataset.scan()
    return dataset


@pytest.fixture
def opened(monkeypatch):
    """The containers, shards and listings that are opened."""
    names, open_file, parquet = set(), Tree.open, Files.parquet

    def note_stored(files, name):
        if "index" not in name:
            names.add(name)
        return parquet(files, name)

    monkeypatch.setattr(Tree, "open", lambda tree, name: names.add(name) or open_file(tree, name))
    monkeypatch.setattr(Files, "parquet", note_stored)
    return names


def test_small_containers_share_a_shard_and_are_read_from_it(data):
    workspace = data.workspace()
    for shard in workspace.shards():
        resize_shard(workspace, shard)
    footers = map(workspace.files.footer, map(workspace.resized_file, workspace.shards()))
    assert [footer["ok"] for footer in footers] == [6, 6]
    assert len(workspace.files.names("listings")) == 1


def test_a_rescan_reads_only_what_has_changed(data, opened):
    stamps = {file: file.stat().st_mtime_ns for file in data.folder.glob("store/**/*")}
    assert (data.scan().unchanged, opened) == (12, set())
    assert stamps == {file: file.stat().st_mtime_ns for file in data.folder.glob("store/**/*")}
    data.pack("g.tar", 1)
    assert (data.scan().new, opened) == (1, {"g.tar", "shards/000002.parquet"})
    opened.clear()
    data.pack("b.tar", 2, "Changed")
    (data.source / "c.tar").unlink()
    changes = data.scan()
    assert (changes.changed, changes.removed, changes.unchanged) == (2, 2, 9)
    assert opened == {"b.tar", "shards/000000.parquet", "shards/000003.parquet"}
    assert [shard.live for shard in data.workspace().shards()] == [2, 6, 1, 2]
    assert data.stored() == data.listed()


@pytest.mark.parametrize("found_by", ["its time", "a reader", "a changed neighbour"])
def test_a_damaged_shard_of_unchanged_containers_is_replaced(data, found_by):
    before = (file := data.folder / "store/shards/000000.parquet").stat()
    file.write_bytes(bytes(before.st_size))
    if found_by != "its time":  # as when bits rot
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    if found_by == "a reader":
        with pytest.raises(DamagedFile):
            data.workspace().files.read_table(shard_file("000000"))
    if found_by == "a changed neighbour":
        data.pack("b.tar", 2, "Changed")
    assert data.scan(notes := Notes()).dropped == ["000000"]
    assert f"{file} is damaged" in notes.text
    assert data.stored() == data.listed()


def test_an_image_that_changed_while_it_was_read_is_taken_again(data):
    before, workspace = (file := data.source / "b.tar").stat(), data.workspace()
    os.utime(file, (99, 99))
    resize_shard(workspace, workspace.shards()[0])
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert [data.scan().changed for _ in range(2)] == [2, 0]


def test_a_postponed_container_is_not_taken_for_unchanged(data, monkeypatch):
    data.pack("b.tar", 2, "Changed")
    assert not data.scan(patient=True).has_changes
    later = time.time() + 61
    monkeypatch.setattr(time, "time", lambda: later)
    assert data.scan(patient=True).changed == 2


def test_a_new_labels_file_is_checked_against_skipped_containers(data, tmp_path):
    data.settings = {"labels": str(write_files(tmp_path, {"names": "cat Cat"}) / "names")}
    data.scan()
    write_files(tmp_path, {"names": "dog Dog"})
    with pytest.raises(UsageError, match="names none of the labels"):
        data.scan()


def test_a_manifest_that_names_a_skipped_containers_image_repeats_no_id(data):
    pq.write_table(pa.table({"path": ["a.tar/cat/0.jpg"]}), data.source / "list.parquet")
    assert [member.key for _, member in data.scan().incoming] == ["list.parquet/a.tar/cat/0.jpg"]


class Killed(BaseException):
    pass


def die(*_):
    raise Killed


@pytest.mark.parametrize("seed", range(4))
def test_after_any_history_the_store_holds_what_a_fresh_listing_finds(data, seed, monkeypatch):
    rng, store = random.Random(seed), data.folder / "store"
    if seed % 2:
        monkeypatch.setattr(spill, "BATCH_ROWS", 4)
        monkeypatch.setattr(spill, "MEMORY_BYTES", 0)
    data.settings["layout"] = "auto"

    def any_of(folder, pattern):
        return rng.choice(sorted(folder.glob(pattern)) or [data.folder / "none"])

    events = [
        lambda: data.pack(f"{rng.choice('abcdefgh')}.tar", rng.randint(1, 9), str(rng.random())),
        lambda: data.write(f"{rng.choice('bh')}.tar", b"cut short"),
        lambda: any_of(data.source, "[b-h].tar").unlink(missing_ok=True),
        lambda: data.settings.update(layout=rng.choice(["plain", "auto"])),
        lambda: data.settings.update(text_column=rng.choice([None, "none"])),
        lambda: data.write("metadata.csv", f"path,text\na.tar/cat/0.jpg,{rng.random()}"),
        lambda: (data.source / "metadata.csv").unlink(missing_ok=True),
        lambda: data.write("README.md", "Cats."),
        lambda: any_of(store, "shards/*").write_bytes(b"junk"),
        lambda: any_of(store, "scans/*").write_bytes(b"junk"),
        lambda: any_of(store, "listings/*").write_bytes(b"junk"),
    ]
    for _ in range(12):
        rng.choices(events, [6] + [1] * 10)[0]()
        if rng.random() < 0.25:
            with monkeypatch.context() as patch, contextlib.suppress(Killed):
                patch.setattr(*rng.choice([(ContainerIndex, "save"), (Store, "commit_scan")]), die)
                data.scan()
            continue
        with monkeypatch.context() as patch:
            patch.setattr(changes_module, "ContainerIndex", lambda *_: None)
            [whole] = compare(data.workspace())
        changes = data.scan()
        assert (changes.describe(), changes.retired) == (whole.describe(), whole.retired)
        assert data.stored() == data.listed()


def test_a_store_with_no_index_gets_one_and_no_new_shard(data, opened):
    shutil.rmtree(data.folder / "store/listings")
    assert not data.scan().has_changes
    opened.clear()
    assert (data.scan().unchanged, opened) == (12, set())


def test_a_slow_listing_keeps_reporting(data, monkeypatch):
    class Waiting(Progress):
        def detail(self, text):
            said.append(text)

    def open_when_heard(tree, name):
        deadline = time.monotonic() + 20
        while not said and time.monotonic() < deadline:
            time.sleep(0.01)
        return open_file(tree, name)

    said, open_file = [], Tree.open
    monkeypatch.setattr(changes_module, "_REPORT_SECONDS", 0.01)
    monkeypatch.setattr(Tree, "open", open_when_heard)
    data.pack("g.tar", 1)
    data.scan(Waiting())
    assert said[0].startswith("listed 0 images")


@given(st.lists(st.tuples(st.integers(1, 12), st.integers(0, 4), st.booleans())), st.integers(1, 8))
def test_shards_split_no_block_and_no_container_that_fits_in_one(files, size):
    places = [
        ("" if loose else str(number), n // block if block and not loose else None)
        for number, (count, block, loose) in enumerate(files)
        for n in range(count)
    ]
    start = 0
    for count in shard_sizes(places, size):
        shard, start = places[start : start + count], start + count
        assert len({container == "" for container, _ in shard}) == 1
        assert count <= size or set(shard[size - 1 :]) == {shard[-1]} != {(shard[-1][0], None)}
        container, block = shard[-1]
        if container and start < len(places) and places[start][0] == container:
            assert files[int(container)][0] > size
            assert block is None or block != places[start][1]
    assert start == len(places)
