"""The log of the sidecars that `export --in-place` has written, by which they are known again.

A file is ours if it has a text that we wrote, and also that file's time, name or picture. The text
alone would claim a user's equal caption; any one of the others is lost by a copy, a rename or a
retouch. A text that we have since replaced counts only with its time, as a user who goes back to it
has changed the file. Rows are stored before their files are written, and never removed.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from caption_assets.errors import UsageError
from caption_assets.store.files import DamagedFile
from caption_assets.store.parquet import tuples
from caption_assets.store.store import Store
from caption_assets.text_files import decode

_MARKS = ["text_mark", "time_mark", "name_mark", "picture_mark", "place_mark"]
_SCHEMA = pa.schema(
    {"source": pa.string(), "name": pa.binary(), "ours": pa.bool_(), "replaced": pa.large_binary()}
    | dict.fromkeys(_MARKS, pa.uint64())
)


class Sidecar(NamedTuple):
    """A text file as it lies in a source."""

    source: str
    name: str  # relative to the source's root; may hold surrogates
    text: str  # as `sidecar_text` gives it
    time: str  # of its last change, as in its signature


class Written(NamedTuple):
    """What the log knows of a file of ours."""

    replaced: bytes | None  # the user's file that it took the place of


class LogRow(NamedTuple):
    """A row of the log. A user's file has one if it has our text, lest it be taken for a copy."""

    file: Sidecar
    content_hash: str  # of its picture
    written: Written | None  # None for a user's file

    def marks(self) -> list[int]:
        file, picture = self.file, self.content_hash if self.written else ""
        clues = [(), (file.time,), (file.source, file.name), (picture,)]
        return [*(mark(file.text, *clue) for clue in clues), mark("", file.source, file.name, "")]


def sidecar_text(data: bytes) -> str:
    """The same after an editor has saved the file with a BOM, in UTF-16 or with a line end."""
    return decode(data).text.strip()


class SidecarLog:
    """As it was when it was opened. It holds 90 bytes for each row, and the replaced files."""

    def __init__(self, store: Store) -> None:
        self._store = store
        columns = [*_MARKS, "ours", "replaced"]
        table = pa.concat_tables([_SCHEMA.empty_table().select(columns), *self._read(columns)])
        self._ours = table["ours"].to_numpy()
        self._times = table["time_mark"].to_numpy()
        self._replaced = table["replaced"].combine_chunks()
        marks = np.stack([table[name].to_numpy() for name in _MARKS], axis=1).ravel()
        self._order = marks.argsort(kind="stable")
        self._marks = marks[self._order]
        _, from_the_end = np.unique(table["place_mark"].to_numpy()[::-1], return_index=True)
        self._is_latest = np.zeros(len(table), bool)  # of the rows with its source and name
        self._is_latest[len(table) - 1 - from_the_end] = True

    def __len__(self) -> int:
        return len(self._replaced)

    def find(self, file: Sidecar, pictures: Callable[[], Iterable[str]]) -> Written | None:
        """None if it is the user's. `pictures` hashes those beside it, and is seldom called."""
        if self._row(mark(file.text)) is None:
            return None

        timed, named = self._timed(file), self._named(file)
        if named is not None and self._times[named] == mark(file.text, file.time):
            row: int | None = named
        elif timed is not None and not self._ours[timed]:
            row = timed
        elif timed is None and named is not None and self._is_latest[named]:
            row = named
        else:  # a copy gives many files one time, so the picture goes before that
            rows = (self._row(mark(file.text, content_hash)) for content_hash in pictures())
            row = next((row for row in rows if row is not None and self._is_latest[row]), timed)
        return Written(self._replaced[row].as_py()) if row is not None and self._ours[row] else None

    def knows(self, file: Sidecar) -> tuple[bool, bool]:
        """Whether any row has its text with its time, and with its name."""
        return self._timed(file) is not None, self._named(file) is not None

    def has(self, row: LogRow) -> bool:
        """Whether it knows the file by its present time, name and picture."""
        named, time = self._named(row.file), mark(row.file.text, row.file.time)
        is_known = named is not None and self._times[named] == time
        return is_known and None not in map(self._row, row.marks())

    def names(self) -> Iterator[tuple[str, str]]:
        """The source and name of every file in the log."""
        for table in self._read(["source", "name"]):
            for source, name in tuples(table):
                yield source, name.decode(errors="surrogateescape")

    def append(self, rows: list[LogRow]) -> None:
        """The caller holds the scan lock."""
        values = [
            (
                row.file.source,
                row.file.name.encode(errors="surrogateescape"),
                row.written is not None,
                row.written and row.written.replaced,
                *row.marks(),
            )
            for row in rows
        ]
        name = f"sidecars/{self._store.next_index('sidecars', 1):06d}.parquet"
        table = pa.table(list(map(list, zip(*values, strict=True))), schema=_SCHEMA)
        self._store.files.write_table(name, table, {})

    def _timed(self, file: Sidecar) -> int | None:
        return self._row(mark(file.text, file.time))

    def _named(self, file: Sidecar) -> int | None:
        return self._row(mark(file.text, file.source, file.name))

    def _row(self, value: int) -> int | None:
        """The latest that has this mark."""
        at = int(self._marks.searchsorted(np.uint64(value), side="right")) - 1
        return int(self._order[at]) // len(_MARKS) if at >= 0 and self._marks[at] == value else None

    def _read(self, columns: list[str]) -> Iterator[pa.Table]:
        for name in self._store.files.names("sidecars"):
            try:
                yield self._store.files.read_table(name, columns)
            except DamagedFile as error:
                raise UsageError(
                    f"{error}. Restore it, or delete it: the sidecars that it lists then need "
                    "--overwrite, and any files of yours that they replaced are lost."
                ) from None


def mark(*parts: str) -> int:
    data = "\0".join(parts).encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest())
