"""Reads the package's .sql files, and runs them over Arrow tables."""

import contextlib
import functools
from importlib import resources
from typing import TYPE_CHECKING

import pyarrow as pa

if TYPE_CHECKING:
    import duckdb


@functools.cache
def read_sql(name: str) -> str:
    """`tables/final` is the text of `caption_assets/tables/sql/final.sql`."""
    package, file = name.split("/")
    return resources.files(__package__).joinpath(f"{package}/sql/{file}.sql").read_text("utf-8")


def hide_progress_bar(database: "duckdb.DuckDBPyConnection") -> None:
    """DuckDB would draw it on stdout. In a notebook without ipywidgets, setting it is an error."""
    if database.sql("select current_setting('enable_progress_bar')").fetchall() == [(True,)]:
        database.execute("set enable_progress_bar = false")


def set_variables(database: "duckdb.DuckDBPyConnection", **values: object) -> None:
    """For `getvariable`, through which a user's text reaches our SQL as a value."""
    for name, value in values.items():
        database.execute(f"set variable {name} = ?", [value])


def run_sql(name: str, tables: dict[str, pa.Table], **parameters: object) -> pa.Table:
    with contextlib.closing(_database().cursor()) as cursor:
        for table_name, table in tables.items():
            cursor.register(table_name, table)
        return cursor.sql(read_sql(name), params=parameters).to_arrow_table()


@functools.cache
def _database() -> "duckdb.DuckDBPyConnection":
    """Opening one costs more than merging a shard."""
    import duckdb  # not above, as `bench` runs without it

    return duckdb.connect()
