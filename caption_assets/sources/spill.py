"""Collections that move to a temporary file when they grow, so that a scan's memory stays flat."""

import contextlib
import os
import sqlite3
import tempfile
import weakref
from collections.abc import Iterator
from typing import IO

import pyarrow as pa

from caption_assets.errors import DiskFull, is_disk_full

BATCH_ROWS = 20_000  # in each table of a `Spool`
MEMORY_ROWS = 200_000  # up to here, keys, files and rows are simply held in Python
MEMORY_BYTES = 16 << 20  # the same for tables, and for a manifest's text


@contextlib.contextmanager
def reporting_full_disk() -> Iterator[None]:
    """Turns the error of a full temporary folder into one that names it."""
    try:
        yield
    except Exception as error:
        if is_disk_full(error) and not isinstance(error, DiskFull):
            raise DiskFull.at(f"{tempfile.gettempdir()} (set TMPDIR to use another)") from None
        raise


class Spool:
    """A list of Arrow tables that can be appended to, and read in order any number of times."""

    def __init__(self) -> None:
        self.rows = 0
        self._parts: list[pa.Table | tuple[int, int]] = []  # or its offset and length in the file
        self._bytes = 0
        self._file: IO[bytes] | None = None

    def append(self, table: pa.Table) -> None:
        self.rows += len(table)
        self._bytes += table.nbytes
        self._parts.append(table if self._bytes <= MEMORY_BYTES else self._write(table))

    def __iter__(self) -> Iterator[pa.Table]:
        for part in self._parts:
            if isinstance(part, tuple):
                assert self._file
                data = os.pread(self._file.fileno(), part[1], part[0])
                part = pa.ipc.open_stream(data).read_all()
            yield part

    def _write(self, table: pa.Table) -> tuple[int, int]:
        options = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
        with reporting_full_disk():
            if self._file is None:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115 (unnamed: a kill leaves none)
                weakref.finalize(self, self._file.close)
            start = self._file.tell()
            with pa.ipc.new_stream(self._file, table.schema, options=options) as writer:
                writer.write_table(table)
            self._file.flush()
        return start, self._file.tell() - start


class FirstValues:
    """A dict of strings in which a key keeps its first value. A large one moves to SQLite."""

    def __init__(self) -> None:
        self._values: dict[str, str] = {}
        self._cursor: sqlite3.Cursor | None = None

    def add(self, key: str, value: str) -> str | None:
        """Returns the value that the key already had, or None if it is new."""
        try:
            if self._cursor:
                return self._insert(self._cursor, key, value)
            if (old := self._values.get(key)) is None:
                self._values[key] = value
                if len(self._values) > MEMORY_ROWS:
                    self._move_to_disk()
            return old
        except sqlite3.Error:
            with reporting_full_disk():  # not around it all, as this runs once for each image
                raise

    def _move_to_disk(self) -> None:
        database = sqlite3.connect("", check_same_thread=False)  # "" is an unnamed temporary file
        weakref.finalize(self, database.close)
        database.execute("pragma journal_mode = off")
        database.execute("pragma cache_size = -100000")  # KiB
        database.execute("create table pairs (key blob primary key, value text) without rowid")
        self._cursor = database.cursor()
        for key, value in self._values.items():
            self._insert(self._cursor, key, value)
        self._values.clear()

    @staticmethod
    def _insert(cursor: sqlite3.Cursor, key: str, value: str) -> str | None:
        name = key.encode(errors="surrogatepass")
        if cursor.execute("insert or ignore into pairs values (?, ?)", (name, value)).rowcount:
            return None
        return cursor.execute("select value from pairs where key = ?", (name,)).fetchone()[0]
