"""Read-only queries of the tables."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import duckdb

from caption_assets.errors import UsageError
from caption_assets.project import Project
from caption_assets.sql import hide_progress_bar
from caption_assets.store.fingerprints import fingerprint

THREAD_BYTES = 320_000_000  # of memory, for each of DuckDB's threads: it cannot spill their buffers
_FINAL_SETTINGS = "select comment from duckdb_tables() where table_name = 'final_captions'"


@dataclass(frozen=True)
class Answer:
    """The result of a user's query. Its rows are fetched as they are read."""

    columns: list[str]
    types: list[str]
    rows: Iterator[tuple[Any, ...]]


def edit_marker(project: Project) -> Path:
    """Exists from just before an edit is stored until the tables have it."""
    return project.scratch / "edited"


def watch_marker(project: Project) -> Path:
    """An open review page touches it every few seconds while a run is at work."""
    return project.scratch / "watched"


def left_unbuilt(project: Project) -> bool:
    """Whether a run or an edit has begun that the tables lack. Needs no store."""
    return project.unbuilt.exists() or edit_marker(project).exists()


def final_settings(project: Project) -> str:
    """A hash of the keys that choose and reword final captions."""
    config = project.config
    moved = {c.name: c.competes_in for c in config.captioners if c.variant or not c.output}
    settings = [config.model_dump(include={"variants", "final"}), moved]
    if modes := {name: each.verify for name, each in config.verified.items()}:
        settings += [modes, config.flags.model_dump(include={"invented_below", "prune_below"})]
    return fingerprint(settings)


def behind(project: Project) -> bool:
    """Whether the tables lack a run, an edit or a change of `final_settings`. Needs no store."""
    return left_unbuilt(project) or final_settings_differ(project)


def final_settings_differ(project: Project) -> bool:
    """Whether there are tables whose final captions were chosen under other settings."""
    if not project.database.exists():
        return False
    rows = records(project, _FINAL_SETTINGS)
    if rows and rows[0]["comment"]:
        return rows[0]["comment"] != final_settings(project)
    return bool(project.config.variants)  # the file is from before there were any


def fit_threads(database: duckdb.DuckDBPyConnection, most: int | None = None) -> tuple[int, int]:
    """Lowers DuckDB's threads to those that its memory can feed. Returns them, and that memory.

    It starts from DuckDB's own defaults, which follow a container's or a Slurm job's limits.
    """
    [(threads, memory)] = database.sql(
        "select current_setting('threads'), parse_formatted_bytes(current_setting('memory_limit'))"
    ).fetchall()
    threads = max(1, min(threads, most or threads, memory // THREAD_BYTES))
    database.execute(f"set threads = {threads}")
    return threads, memory


def connect(project: Project) -> duckdb.DuckDBPyConnection:
    """Opens the tables read-only. The connection goes on showing them as they are now."""
    if not project.database.exists():
        raise UsageError(
            f"There are no tables at {project.database}. Build them with `caption-assets run`, "
            "or name another project with --project."
        )
    # By its path, DuckDB would give the old file for as long as this process has that open.
    fit_threads(database := duckdb.connect())
    try:
        path = str(project.database).replace("'", "''")  # ATTACH takes no parameter
        database.execute(f"attach '{path}' as captions (read_only); use captions")
    except duckdb.Error as error:
        raise UsageError(
            f"Cannot open {project.database}: {error}\nClose any program that has it open for "
            "writing, or rebuild it with `caption-assets run`."
        ) from None
    hide_progress_bar(database)
    return database


def records(project: Project, sql: str, **parameters: object) -> list[dict[str, Any]]:
    """Runs one of the package's own queries, and returns its rows as dicts."""
    with connect(project) as database:
        try:
            return database.sql(sql, params=parameters).to_arrow_table().to_pylist()
        except (duckdb.CatalogException, duckdb.BinderException) as error:
            raise UsageError(f"{error}\nRebuild the tables with `caption-assets run`.") from None


def narrowed(rows: duckdb.DuckDBPyRelation, where: str) -> duckdb.DuckDBPyRelation:
    """Filters rows by a user's condition. It is tried on all here, so its errors name --where."""
    try:
        (chosen := rows.filter(where)).count("*").fetchall()
    except duckdb.Error as error:
        raise UsageError(
            f"--where: {error}\nThe columns are {', '.join(rows.columns)}. "
            'Flagged captions are "len(flags) > 0".'
        ) from None
    return chosen


@contextlib.contextmanager
def query(project: Project, sql: str) -> Iterator[Answer]:
    """Runs a user's SQL, and turns DuckDB's errors into `UsageError`."""
    with connect(project) as database:
        try:
            if not database.extract_statements(sql):
                raise UsageError('The query is empty. Try "from captions limit 5".')
            result = database.execute(sql)
            columns = result.description or []
            rows = itertools.chain.from_iterable(iter(lambda: result.fetchmany(10_000), []))
            yield Answer([c[0] for c in columns], [str(c[1]) for c in columns], rows)
        except duckdb.Error as error:
            raise UsageError(
                f"{error}\nThe tables are read-only. "
                'To list them and their columns: caption-assets sql "show all tables"'
            ) from None
