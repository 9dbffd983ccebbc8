"""Refuses an export in which two images would need one file."""

from collections.abc import Iterable

import duckdb
import pyarrow as pa

from caption_assets.errors import UsageError
from caption_assets.sources.base import printable
from caption_assets.sources.conventions import same
from caption_assets.sql import read_sql
from caption_assets.system.prefetch import batches

_MOST_SHOWN = 5


def folded(path: str) -> str:
    """Equal for the names that macOS or Windows take for one."""
    return same(printable(path)).casefold()


def refuse_clashes(
    database: duckdb.DuckDBPyConnection, files: Iterable[tuple[str, str]], fix: str
) -> None:
    """`files` are paths, each with the key of the image that needs it."""
    database.execute("create or replace temp table files (folded text, path text, key text)")
    for batch in batches(files, lambda _: 0, 50_000, 1):
        rows = [(folded(path), printable(path), key) for path, key in batch]
        columns = dict(zip(("folded", "path", "key"), zip(*rows, strict=True), strict=True))
        database.register("more_files", pa.table(columns))
        database.execute("insert into files from more_files")
    clashes = database.sql(read_sql("export/clashes")).limit(_MOST_SHOWN).fetchall()
    database.execute("drop table files")
    if not clashes:
        return
    lines = [
        f"  {first} and {second} would share {path}"
        + ("" if spellings == 1 else ", on a disk that ignores case")
        for path, (first, second), spellings, _ in clashes
    ]
    if more := clashes[0][-1] - len(clashes):
        lines.append(f"  and {more:,} more")
    raise UsageError("\n".join(["Names clash, so nothing was written:", *lines, fix]))
