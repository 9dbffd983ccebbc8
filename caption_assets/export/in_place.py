"""Writes a `.txt` beside each original. Nothing else writes into a source.

The store's log and the folder's marks hear of a file before it is written, and each file is renamed
into place whole. So after a kill at any point, each is the user's, or ours and known to be.
"""

import contextlib
import functools
import hashlib
import itertools
import os
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import duckdb

from caption_assets.errors import DiskFull, UsageError, is_disk_full
from caption_assets.export.clashes import folded, refuse_clashes
from caption_assets.export.left_out import CHANGED, Counts
from caption_assets.export.samples import one_line
from caption_assets.export.sidecar_file import Existing, Place, look, put, remove_drafts, take_back
from caption_assets.sources.base import MISSING, printable
from caption_assets.sources.containers import container_name
from caption_assets.sources.conventions import stem
from caption_assets.sources.export_marks import ExportMarks
from caption_assets.sources.files import Entry, local_signature
from caption_assets.sources.source import Source
from caption_assets.sources.unexported import UnexportedTree
from caption_assets.sql import read_sql
from caption_assets.steps.progress import Progress
from caption_assets.steps.workspace import Workspace
from caption_assets.store.parquet import tuples
from caption_assets.store.sidecars import LogRow, Sidecar, SidecarLog, Written, sidecar_text
from caption_assets.store.store import Shard, shard_file
from caption_assets.system.locks import hold
from caption_assets.system.prefetch import batches, prefetch

YOURS = "with a .txt that you or another project wrote or changed"
_IN_THE_WAY = "whose .txt is a folder, a list of the source's, or unreadable"
_BATCH, _BATCH_BYTES = 20_000, 64 << 20  # of sidecars, for each file of the log
_THREADS = 16  # a write is mostly a wait for the disk


@dataclass
class InPlace:
    """What an export has done in the sources."""

    folder: Path  # that holds them all
    files: Counter[str]  # written, unchanged and removed
    notes: list[str]


class _Image(NamedTuple):
    row: dict[str, Any]  # of in_place.sql
    path: str
    signature: str  # at the scan
    sidecar: Place


class _Change(NamedTuple):
    image: _Image
    old: Existing | None
    rows: list[LogRow]
    new: Sidecar | None  # None if the file is right, and only the log lacks its name or time


def write_in_place(
    workspace: Workspace,
    database: duckdb.DuckDBPyConnection,
    counts: Counts,
    overwrite: bool,
    progress: Progress,
) -> InPlace:
    """Writes the sidecars of the table `chosen`, and removes those of images not in `final`."""
    with hold(workspace.project.scan_lock, "a scan or another export", progress.note):
        export = _Export(workspace, database, counts, overwrite)
        try:
            progress.begin("Checking the folders")
            export.check()
            progress.begin("Exporting", len(database.table("chosen")))
            export.write(progress)
            export.remove_unneeded()
        except OSError as error:
            place = printable(str(error.filename2 or error.filename or export.folder))
            if is_disk_full(error):
                raise DiskFull.at(place) from None
            raise UsageError(
                f"Cannot write {place}: {error.strerror or error}. The sidecars so far are whole; "
                "put that right, and export again."
            ) from None
    return InPlace(export.folder, export.files, export.notes())


class _Export:
    def __init__(
        self,
        workspace: Workspace,
        database: duckdb.DuckDBPyConnection,
        counts: Counts,
        overwrite: bool,
    ) -> None:
        self._workspace, self._database = workspace, database
        self._counts, self._overwrite = counts, overwrite
        self._log = SidecarLog(workspace.store)
        self._trees: dict[str, UnexportedTree] = {}  # of the local sources
        for name in workspace.sources:
            if isinstance(source := workspace.open(name), Source) and (tree := source.local_tree()):
                self._trees[name] = tree
                tree.use_log(self._log)
        named = (
            path for s in workspace.sources.values() for path in (s.path, s.labels, s.annotations)
        )
        self._lists = set(map(workspace.project.locate, filter(None, named)))
        self._real_folder = functools.lru_cache(4096)(os.path.realpath)
        self._folders: set[str] = set()  # that are written to
        self._kept: set[int] = set()  # the hashes of the folded paths that are not removed
        self._yours = ""  # the name of the first such file
        self._replaced = self._untouched = 0
        self.files = Counter(written=0, unchanged=0, removed=0)
        self.folder = workspace.project.folder

    def check(self) -> None:
        """Raises `UsageError` for all that can be known before a file is written."""
        sources = self._database.sql("select distinct source from chosen order by 1").fetchall()
        for (source,) in sources:
            if source not in self._trees:
                raise self._refusal(source, "is not a folder on this machine")
        self.folder = Path(os.path.commonpath([self._trees[name].root for (name,) in sources]))

        def files() -> Iterator[tuple[str, str]]:
            for image in self._images():
                if local_signature(image.path) != MISSING:
                    self._kept.add(hash(folded(image.sidecar.path)))
                    if image.row["is_chosen"]:
                        self._folders.add(os.path.dirname(image.sidecar.path))
                        yield image.sidecar.path, image.row["key"]
                    else:
                        self._untouched += bool((old := self._look(image.sidecar)) and old.ours)

        fix = "Rename one of each pair, or leave it out with --where, --dedupe or `edit`."
        refuse_clashes(self._database, files(), fix)
        for folder in sorted(self._folders):
            if not (os.access(folder, os.W_OK) and os.stat(folder).st_mode & 0o222):  # even as root
                raise UsageError(
                    f"{printable(folder)} is read-only, so nothing was written. Make it writable, "
                    "or export a copy: --format sidecar --names original --out DIR."
                )

    def write(self, progress: Progress) -> None:
        for folder in self._folders:
            remove_drafts(folder)

        def planned() -> Iterator[_Change]:
            for image in self._images():
                if image.row["is_chosen"]:
                    progress.advance(1)
                    yield from filter(None, [self._plan(image)])

        def size(change: _Change) -> int:
            return len(change.image.row["caption"]) + len((change.old and change.old.users) or b"")

        def write(change: _Change) -> bool:
            assert change.new
            return put(change.image.sidecar, change.new, change.old)

        for batch in batches(planned(), size, _BATCH, _BATCH_BYTES):
            self._log.append([row for change in batch for row in change.rows])
            _mark_folders(batch)
            needed = [change for change in batch if change.new]
            done = prefetch(write, needed, threads=_THREADS, depth=_THREADS, cancel=lambda: None)
            with contextlib.closing(done):  # no write outlives the lock
                for change, is_written in zip(needed, done, strict=True):
                    if is_written:
                        self._count(change.image, "written")
                        self._replaced += bool(change.old and not change.old.ours)
                    else:
                        self._leave(change.image)

    def remove_unneeded(self) -> None:
        """Removes our sidecars that no image needs. A user's file that one replaced comes back."""
        if not self._log or not (self._counts.exported or self._yours):
            return
        seen = (  # a sidecar may have been renamed with its image since it was written
            (shard.source, _sidecar_name(locator))
            for shard in self._workspace.store.shards()
            if shard.size and shard.source in self._trees
            for locator, _ in self._members(shard).values()
            if not container_name(locator)
        )
        for source, name in itertools.chain(self._log.names(), seen):
            if source not in self._trees:
                continue
            place = self._place(source, name)
            if hash(folded(place.path)) not in self._kept and (old := self._look(place)):
                self.files["removed"] += take_back(place, old)

    def notes(self) -> list[str]:
        notes = []
        if self._yours:
            notes.append(
                f"Such files, as {self._yours}, are kept as they are. --overwrite replaces "
                "them, and the text of your own stays the images' source text."
            )
        if self._replaced:
            notes.append(f"{self._replaced:,} files were replaced. The store keeps yours.")
        if self._untouched:
            notes.append(
                f"{self._untouched:,} images outside this export keep an earlier export's sidecar."
            )
        if self._counts.left_out.total() > self._counts.left_out[YOURS] + self._untouched:
            notes.append(
                "A trainer that reads the folder also takes the images that were left out. Move "
                "them away, or export a copy: --format sidecar --names original --out DIR."
            )
        return notes

    def _images(self) -> Iterator[_Image]:
        """The loose local images that have a final caption. Any other must not be chosen."""
        shards = {shard.key: shard for shard in self._workspace.shards()}
        self._database.execute(read_sql("export/in_place"))
        keys = self._database.sql("select distinct shard from in_place order by 1").fetchall()
        for (key,) in keys:
            if key not in shards or (source := shards[key].source) not in self._trees:
                continue
            rows = self._database.sql("from in_place where shard = ? order by key", params=[key])
            members, tree = self._members(shards[key]), self._trees[source]
            for row in rows.to_arrow_table().to_pylist():
                locator, signature = members[row["image_id"]]
                path = tree.path(os.fsdecode(locator))
                if not (container := container_name(locator)) and path.startswith("/"):
                    yield _Image(row, path, signature, self._place(source, _sidecar_name(locator)))
                elif row["is_chosen"]:
                    what = f"in the container {printable(container)}" if container else "at URLs"
                    raise self._refusal(source, f"has its images {what}")

    def _members(self, shard: Shard) -> dict[str, tuple[bytes, str]]:
        columns = ["image_id", "locator", "signature"]
        table = self._workspace.files.read_table(shard_file(shard.key), columns)
        return {id: (locator, signature) for id, locator, signature in tuples(table)}

    def _place(self, source: str, name: str) -> Place:
        folder, leaf = os.path.split(self._trees[source].path(name))
        return Place(source, name, os.path.join(self._real_folder(folder), leaf))

    def _refusal(self, source: str, why: str) -> UsageError:
        others = f" To write the others' sidecars: --where \"source != '{source}'\"."
        return UsageError(
            f"The source {source} {why}, so no .txt can lie beside them, and nothing was written. "
            "Export a copy: --format sidecar --names original --out DIR."
            + (others if len(self._workspace.sources) > 1 else "")
        )

    def _look(self, place: Place) -> Existing | None:
        return look(self._trees[place.source], place)

    def _plan(self, image: _Image) -> _Change | None:
        """Counts an image for which no file is written."""
        place, content_hash = image.sidecar, image.row["content_hash"]
        if not _is_as_captioned(image):
            self._counts.left_out[CHANGED] += 1
            self._counts.unread += 1
            return None
        text, old = sidecar_text(one_line(image.row["caption"]).encode()), self._look(place)
        is_right = bool(old and old.file and old.file.text == text)
        rows = []  # first that of the file as it is, which may have been copied or renamed
        if old and old.file and not old.is_link and (old.ours or is_right):
            # Another project's file with our very text becomes ours.
            row = LogRow(old.file, content_hash, Written(None) if old.users is None else old.ours)
            rows = [] if self._log.has(row) else [row]
        if is_right:
            self._count(image, "unchanged")
            return _Change(image, old, rows, None) if rows else None
        if place.path in self._lists or (old and not (old.file or old.is_link)):
            self._counts.left_out[_IN_THE_WAY] += 1
            return None
        if old and not (old.ours or self._overwrite):
            self._leave(image)
            return None
        new = Sidecar(place.source, place.name, text, str(time.time_ns()))
        rows.append(LogRow(new, content_hash, Written(old.users if old else None)))
        return _Change(image, old, rows, new)

    def _count(self, image: _Image, what: str) -> None:
        self._counts.exported[image.row["chosen_from"]] += 1
        self.files[what] += 1

    def _leave(self, image: _Image) -> None:
        self._counts.left_out[YOURS] += 1
        self._yours = self._yours or printable(image.sidecar.name)


def _mark_folders(changes: list[_Change]) -> None:
    by_folder = defaultdict[str, list[Sidecar]](list)
    for change in changes:
        for row in change.rows:
            if row.written:
                by_folder[os.path.dirname(change.image.sidecar.path)].append(row.file)
    for folder, files in by_folder.items():
        ExportMarks(folder).add(files)


def _sidecar_name(locator: bytes) -> str:
    return f"{stem(os.fsdecode(locator))}.txt"


def _is_as_captioned(image: _Image) -> bool:
    """The picture is read only if its size or time has changed since the scan."""
    if (signature := local_signature(image.path)) == image.signature:
        return True
    if not Entry(image.path, signature).is_file:
        return False
    with open(image.path, "rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest() == image.row["content_hash"]
