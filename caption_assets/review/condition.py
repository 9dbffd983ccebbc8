"""Runs a user's SQL condition in a process of its own, where it can read only the tables.

DuckDB checks neither its memory limit nor an interrupt within one call of a function, so the limits
are kept from outside. Its own settings bar files and extensions, and are then locked.
"""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import duckdb
import numpy as np
import pyarrow as pa

from caption_assets.errors import UsageError
from caption_assets.sql import read_sql, set_variables

SECONDS, MEMORY = 10, 1_000_000_000
_SETTINGS: dict[str, Any] = {
    "memory_limit": "500MB",
    "threads": 2,
    "temp_directory": "",
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
}
_OVERLAID = ("images", "edits", "final_captions", "final_variants")
_TABLE_FUNCTIONS = {"unnest", "range", "generate_series", "json_each", "json_tree"}
_BARRED_FUNCTIONS = {"current_setting", "getvariable", "getenv", "write_log"}


class BadCondition(UsageError):
    """A filter's SQL is wrong or too costly."""


class Condition(NamedTuple):
    text: str
    variant: str
    captioner: str | None
    file: Path
    stamp: tuple[int, ...]  # of the build that the overlay's places are of
    overlay: Mapping[str, pa.Table]


def file_stamp(file: Path) -> tuple[int, ...]:
    """Differs after each build. Empty if there is no such file."""
    try:
        status = file.stat()
    except FileNotFoundError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns


def places_where(condition: Condition) -> np.ndarray | None:
    """The places of the images that meet it. None if the tables have been built anew."""
    with duckdb.connect(config=_SETTINGS) as database:  # a new one, so that no query leaves a trace
        path = str(condition.file).replace("'", "''")
        database.execute(f"attach '{path}' as stored (read_only)")
        if file_stamp(condition.file) != condition.stamp:
            return None
        tables = _make_views(database, condition.overlay)
        set_variables(database, name=condition.captioner or condition.variant)
        database.execute("set enable_external_access = false; set lock_configuration = true")

        rows = database.sql(
            read_sql(f"review/with_{'caption' if condition.captioner else 'final'}")
        )
        try:
            _require_only_tables(database, condition.text, tables)
            found = _narrowed(database, rows, condition).select("place::integer as place")
            return found.to_arrow_table()["place"].to_numpy()
        except duckdb.OutOfMemoryException:
            raise UsageError(too_much_memory()) from None
        except duckdb.BinderException as error:
            columns = ", ".join(name for name in rows.columns if name != "place")
            raise UsageError(f"{_first_line(error)}\nThe columns are {columns}.") from None
        except duckdb.Error as error:
            raise UsageError(_first_line(error)) from None


def too_much_memory() -> str:
    return "The condition takes too much memory. Simplify it, or use `caption-assets sql`."


def _first_line(error: duckdb.Error) -> str:
    """The rest quotes our own SQL around the condition."""
    return str(error).partition("\n")[0]


def _make_views(database: duckdb.DuckDBPyConnection, overlay: Mapping[str, pa.Table]) -> set[str]:
    """Gives each table a view of its name, and returns the names."""
    database.execute("create schema bookkeeping")
    for name, rows in overlay.items():
        database.from_arrow(rows).create(f"bookkeeping.new_{name}")
    database.execute(read_sql("review/overlay"))
    tables = {name for (name,) in database.sql("show tables from stored.main").fetchall()}
    for name in tables.difference(_OVERLAID):
        quoted = name.replace('"', '""')
        database.execute(f'create view "{quoted}" as from stored."{quoted}"')
    return tables


def _narrowed(
    database: duckdb.DuckDBPyConnection, rows: duckdb.DuckDBPyRelation, condition: Condition
) -> duckdb.DuckDBPyRelation:
    """A condition on the images' own columns needs no join."""
    if not condition.captioner and "columns" not in condition.text.lower():
        try:
            images = database.sql("from bookkeeping.placed_images").set_alias("images")
            return images.filter(condition.text)
        except duckdb.BinderException:
            pass
    return rows.set_alias("images").filter(condition.text)


def _require_only_tables(database: duckdb.DuckDBPyConnection, text: str, tables: set[str]) -> None:
    """Refuses all but one expression that reads these tables, by DuckDB's own parse of it."""
    [(serialized,)] = database.execute(
        "select json_serialize_sql(?)", [f"select {text}"]
    ).fetchall()
    parsed = json.loads(serialized)
    query = parsed["statements"][0]["node"] if len(parsed.get("statements", ())) == 1 else {}
    clauses = ("where_clause", "modifiers", "group_expressions", "having", "qualify")
    if (
        len(query.get("select_list", ())) != 1
        or query["from_table"]["type"] != "EMPTY"
        or any(map(query.get, clauses))
    ):
        why = f"{parsed['error_message']}\n" if parsed.get("error_type") == "parser" else ""
        raise UsageError(
            f"{why}Write one condition, as after `where`: width < 512 and score < 0.05"
        )
    nodes = list(_nodes(query))
    own = {each["key"] for node in nodes for each in node.get("cte_map", {}).get("map", ())}
    if own:  # outside its `with`, such a name would mean DuckDB's own view
        system = database.sql("select view_name from duckdb_views() where internal").fetchall()
        own = {name.lower() for name in own} - {name for (name,) in system}
    readable = {name.lower() for name in tables | own}
    for node in nodes:
        name = None
        match node.get("type"):
            case "BASE_TABLE":
                path = [node["catalog_name"], node["schema_name"], node["table_name"]]
                name = ".".join(filter(None, path))
                name = None if name.lower() in readable else name
            case "TABLE_FUNCTION":
                name = node["function"]["function_name"]
                name = None if name.lower() in _TABLE_FUNCTIONS else f"{name}()"
            case "FUNCTION" if node["function_name"].lower() in _BARRED_FUNCTIONS:
                name = f"{node['function_name']}()"
            case "SHOW_REF":
                name = "the catalog"
        if name:
            listed = ", ".join(sorted(tables))
            raise UsageError(f"A condition cannot read {name}. It can read the tables {listed}.")


def _nodes(value: object) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    if isinstance(value, list):
        for each in value:
            yield from _nodes(each)
