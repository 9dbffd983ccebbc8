"""Compares a source's listing with its shards in DuckDB, which spills to disk what does not fit."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from caption_assets.sources import spill
from caption_assets.sources.base import Member, printable
from caption_assets.sql import hide_progress_bar, read_sql
from caption_assets.store import schemas
from caption_assets.store.parquet import tuples
from caption_assets.system.locks import temporary_folder
from caption_assets.system.prefetch import batches
from caption_assets.system.processes import usable_cores

if TYPE_CHECKING:
    import duckdb

COMPARED = ["locator", "signature", "label", "source_text", "metadata", "error"]
_LISTED = pa.schema([*schemas.SHARD, ("container", pa.binary()), ("block", pa.int64())])
_BATCH_BYTES = 16 << 20
_MEMORY_LIMIT, _MOST_THREADS = "600MB", 4  # each thread needs a share of the memory


class Listing:
    """A source's listed images, spooled in order, and which of them go into new shards.

    Its length and its iteration are of those incoming images alone.
    """

    def __init__(self, members: Iterable[tuple[str, Member]] = ()) -> None:
        """Takes (image_id, member) pairs. Until `Diff.compare` has run, all count as new."""
        self.spool = spill.Spool()
        for batch in batches(members, _text_bytes, spill.BATCH_ROWS, _BATCH_BYTES):
            self.spool.append(_to_table(batch))
        self.is_incoming = np.ones(self.spool.rows, bool)  # by position in the listing
        self.is_changed = np.zeros(self.spool.rows, bool)  # incoming, and replaces a live image

    def __len__(self) -> int:
        return int(np.count_nonzero(self.is_incoming))

    def __iter__(self) -> Iterator[tuple[str, Member]]:
        for table in self.tables():
            for id, *values, container, block in tuples(table):
                name = container.decode(errors="surrogatepass")
                yield id, Member(*values, container=name, block=block)  # type: ignore[misc]

    def tables(self) -> Iterator[pa.Table]:
        """The incoming images, with a shard's columns and then `container` and `block`."""
        start = 0
        for table in self.spool if self.is_incoming.any() else ():
            yield table.filter(self.is_incoming[start : start + len(table)])
            start += len(table)


def _text_bytes(item: tuple[str, Member]) -> int:
    return len(item[1].metadata) + len(item[1].source_text or "")


def _to_table(batch: list[tuple[str, Member]]) -> pa.Table:
    members = [member for _, member in batch]
    columns = {name: [getattr(m, name) for m in members] for name in [*COMPARED, "block"]}
    columns["image_id"] = [id for id, _ in batch]
    columns["key"] = [printable(m.key) for m in members]
    columns["container"] = [m.container.encode(errors="surrogatepass") for m in members]
    return pa.table(columns, _LISTED)


class Diff:
    """One scan's database. It is opened at first use, which a first scan never comes to."""

    def __init__(self) -> None:
        self._closing = contextlib.ExitStack()
        self._known_rows = 0

    def __enter__(self) -> "Diff":
        self._closing.enter_context(spill.reporting_full_disk())
        return self

    def __exit__(self, *error: Any) -> None:
        self._closing.__exit__(*error)

    @functools.cached_property
    def _database(self) -> "duckdb.DuckDBPyConnection":
        import duckdb  # not above, as `bench` runs without it

        folder = str(self._closing.enter_context(temporary_folder()) / "spill")
        threads = min(_MOST_THREADS, usable_cores())
        config: dict[str, Any] = {"memory_limit": _MEMORY_LIMIT, "threads": threads}
        database = duckdb.connect(config=config | {"temp_directory": folder})
        self._closing.callback(database.close)
        hide_progress_bar(database)
        return database.execute(read_sql("steps/scan_tables"))

    def add_listed(
        self, source: int, listing: Listing, lot: Callable[[str], int] | None = None
    ) -> None:
        """`source` is a number for it. `lot` gives each id its place in a sample's order."""
        start = 0
        for table in listing.spool:
            lots = map(lot, table["image_id"].to_pylist()) if lot else [None] * len(table)
            table = table.append_column("lot", pa.array(lots, pa.uint64()))
            self._insert(read_sql("steps/scan_listed"), table, start, source=source)
            start += len(table)

    def add_known(self, tables: Iterable[pa.Table]) -> int:
        """Adds the store's images for the next `compare`, and counts them.

        The tables have `image_id`, `COMPARED`, `shard`, `pending` and `unopened_size`.
        """
        for batch in batches(tables, lambda table: table.nbytes, 100, _BATCH_BYTES):
            table = pa.concat_tables(batch)
            self._insert(read_sql("steps/scan_known"), table, self._known_rows)
            self._known_rows += len(table)
        return self._known_rows

    def rank(self, stratify: bool) -> int:
        """Puts all listed images in a sample's order, and counts them."""
        plain = "create table ranked as select lot, image_id from listed order by lot, image_id"
        self._database.execute(read_sql("steps/scan_stratify") if stratify else plain)
        return self._database.execute("select count(*) from ranked").fetchall()[0][0]

    def ranked_lots(self) -> Iterator[int]:
        for batch in self._batches("select lot from ranked"):
            yield from batch["lot"].to_pylist()

    def choose(self, count: int, others: list[str]) -> None:
        """Makes the sample the first `count` ranked images, and these other ids."""
        sql = "insert into chosen select image_id from ranked where rowid < ?"
        self._database.execute(sql, [count])
        table = pa.table({"image_id": pa.array(others, pa.string())})
        self._insert("insert into chosen select image_id from batch", table, 0)

    def compare(
        self, source: int, listing: Listing, take_all: bool
    ) -> tuple[dict[str, int], spill.Spool]:
        """Marks the listing's incoming images. Returns counts, and the images to retire."""
        database = self._database
        database.execute(read_sql("steps/scan_diff"), {"source": source, "take_all": take_all})
        listing.is_incoming[:] = False
        for batch in self._batches("select position, shard is not null from diff where incoming"):
            positions, changed = (column.to_numpy(zero_copy_only=False) for column in batch.columns)
            listing.is_incoming[positions] = True
            listing.is_changed[positions] = changed
        retired = spill.Spool()
        for batch in self._batches(read_sql("steps/scan_retired")):
            retired.append(pa.table(batch))
        counts = database.sql(read_sql("steps/scan_counts"), params={"source": source})
        [found] = counts.to_arrow_table().to_pylist()
        database.execute("truncate known")
        self._known_rows = 0
        return found, retired

    def _insert(self, sql: str, table: pa.Table, start: int, **parameters: object) -> None:
        """Runs `sql` with the table as `batch`, whose `position` counts from `start`."""
        positions = pa.array(np.arange(start, start + len(table)))
        self._database.register("batch", table.append_column("position", positions))
        self._database.execute(sql, parameters)

    def _batches(self, sql: str) -> Iterator[pa.RecordBatch]:
        """On a cursor of its own, so that a reader may stop early."""
        cursor = self._closing.enter_context(self._database.cursor())
        return iter(cursor.sql(sql).to_arrow_reader(100_000))
