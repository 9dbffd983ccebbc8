"""Finds stored results by what they were made from, so that no model is paid twice for one.

That covers copies, renames, touched files, a corrected class name and a changed filter.
"""

import contextlib
import hashlib
import sqlite3
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from caption_assets.errors import DiskFull, describe, is_disk_full
from caption_assets.sql import read_sql
from caption_assets.store.captions import Row, ShardCaptions
from caption_assets.store.files import DamagedFile, Files
from caption_assets.store.fingerprints import fingerprint
from caption_assets.store.parquet import tuples
from caption_assets.store.store import chunk_folder, shard_of

Key = tuple[str, ...]  # all that a result is made from: a content hash, and for a caption a prompt


class ReuseIndex:
    """Which shard holds the result for each key, among the folders of one model and its settings.

    The SQLite file is only a cache. It is brought up to date with the store when it is opened, and
    each hit is checked against the stored row itself.
    """

    def __init__(
        self,
        path: Path,
        files: Files,
        kind: type[ShardCaptions],
        fingerprints: Collection[str],
        columns: Sequence[str],
    ) -> None:
        """`columns` are those of a key. Nothing is read until the first `find`."""
        self._path = path
        self._files = files
        self._kind = kind
        self._fingerprints = fingerprints
        self._columns = list(columns)
        self._database: sqlite3.Connection | None = None
        self._shards: dict[int, ShardCaptions] = {}  # by their id in the index

    @property
    def is_empty(self) -> bool:
        return not self._stored()

    def find(self, keys: Collection[Key]) -> dict[Key, Row]:
        """The stored `ok` row of each key that has one."""
        if not keys:
            return {}
        by_shard = defaultdict(set)
        with self._connected() as database:
            for key in keys:
                for (id,) in database.execute(
                    "select shard from keys where hash = ?", [_hash(key)]
                ):
                    by_shard[id].add(key)
        found: dict[Key, Row] = {}
        for id in sorted(by_shard.keys() & self._shards.keys()):  # `gc` may have taken the others
            for name in self._shards[id].parts():
                if wanted := by_shard[id] - found.keys():
                    found |= self._read(name, wanted)
        return found

    def add(self, results: ShardCaptions) -> None:
        """Takes in a shard's new results. If that fails, the next `find` does."""
        if self._database:
            with contextlib.suppress(OSError), self._connected() as database:
                self._update(database, results)

    def close(self) -> None:
        if self._database:
            with contextlib.suppress(sqlite3.Error), contextlib.closing(self._database):
                self._database.commit()
            self._database, self._shards = None, {}

    @contextlib.contextmanager
    def _connected(self) -> Iterator[sqlite3.Connection]:
        """After an error, the next call opens it anew."""
        try:
            if self._database is None:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._database = sqlite3.connect(self._path)
                self._database.executescript(read_sql("steps/reuse"))
                self._catch_up(self._database)
            yield self._database
        except OSError:
            self.close()
            raise
        except sqlite3.Error as error:
            self.close()
            self._path.unlink(missing_ok=True)
            if is_disk_full(error):
                raise DiskFull.at(self._path.parent) from None
            raise OSError(f"{self._path} cannot be used: {describe(error)}") from None

    def _stored(self) -> list[ShardCaptions]:
        files, area, stored = self._files, self._kind.area, list[ShardCaptions]()
        for folder in self._fingerprints:
            names = [*files.names(f"{area}/{folder}"), *files.names(chunk_folder(area, folder))]
            keys = {shard_of(name) for name in names if name.endswith(".parquet")}
            stored += [self._kind(files, folder, key) for key in sorted(keys)]
        return stored

    def _catch_up(self, database: sqlite3.Connection) -> None:
        stored = self._stored()
        if not self._files.local:
            with ThreadPoolExecutor(16) as pool:  # `files` keeps the footers
                list(pool.map(self._kind.footer, stored))
        for results in stored:
            self._update(database, results)
        database.commit()

    def _update(self, database: sqlite3.Connection, results: ShardCaptions) -> None:
        """Keys are only ever added, as one that has lost its row does no harm."""
        version = fingerprint([(results.footer() or {}).get("write_id"), results.chunks()])
        database.execute("insert or ignore into shards (file) values (?)", [results.file])
        id, indexed = database.execute(
            "select id, version from shards where file = ?", [results.file]
        ).fetchone()
        self._shards[id] = results
        if indexed != version:
            hashes = {_hash(key) for name in results.parts() for key in self._keys(name) if key}
            rows = ((each, id) for each in sorted(hashes))
            database.executemany("insert or ignore into keys values (?, ?)", rows)
            database.execute("update shards set version = ? where id = ?", [version, id])

    def _keys(self, name: str) -> list[Key | None]:
        """By row of the file. None for a row that is not `ok`."""
        with contextlib.suppress(FileNotFoundError, DamagedFile):
            table = self._files.read_table(name, ["status", *self._columns])
            return [row[1:] if row[0] == "ok" else None for row in tuples(table)]
        return []

    def _read(self, name: str, wanted: set[Key]) -> dict[Key, Row]:
        rows = {key: row for row, key in enumerate(self._keys(name)) if key and key in wanted}
        if rows:
            with contextlib.suppress(FileNotFoundError, DamagedFile):
                found = self._files.read_table(name).take(list(rows.values())).to_pylist()
                return dict(zip(rows, found, strict=True))
        return {}


def _hash(key: Key) -> int:
    digest = hashlib.blake2b("\0".join(key).encode(), digest_size=8).digest()
    return int.from_bytes(digest, signed=True)
