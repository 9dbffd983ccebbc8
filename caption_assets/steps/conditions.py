"""A user's `where`: one SQL expression, whose result for an image depends on that image alone."""

import contextlib
import functools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import pyarrow as pa

from caption_assets.errors import ConditionFailed, UsageError
from caption_assets.sql import hide_progress_bar

if TYPE_CHECKING:
    import duckdb

Node = dict[str, Any]  # of DuckDB's syntax tree
_CLOCKS = {"current_date", "current_time", "current_timestamp", "localtime", "localtimestamp"}
_NOT_BY_ROW = {"SUBQUERY": "a subquery", "WINDOW": "a window function", "STAR": "* or columns()"}


@dataclass(frozen=True)
class Condition:
    """It is tested shard by shard and its result is stored, so it may not vary with either."""

    text: str
    what: str  # its name in errors, such as "[filter] where"
    paths: frozenset[tuple[str, ...]]  # in lower case; `Facts.style` is ("facts", "style")

    @classmethod
    def parse(cls, text: str, what: str) -> Self:
        try:
            tree = _tree(text)
        except ValueError as error:
            raise UsageError(f"{what} is not one SQL condition: {error}.") from None
        for node in _nodes(tree):
            if unfit := _unfit(node):
                raise UsageError(
                    f"{what} must depend on one image's values alone, so remove {unfit}."
                )
        return cls(text, what, frozenset(_paths(tree)))

    @property
    def names(self) -> frozenset[str]:
        """The columns that it reads, in lower case."""
        return frozenset(path[0] for path in self.paths)

    @functools.cached_property
    def parts(self) -> list["Condition"]:
        """Of `a and (b or c)`, those are `a` and `(b or c)`, as the user wrote them."""
        import duckdb

        if _tree(self.text)["type"] != "CONJUNCTION_AND":
            return [self]
        text, start, parts = self.text.encode(), 0, []
        for offset, _ in duckdb.tokenize(self.text):
            if re.match(rb"and\b", text[offset:], re.IGNORECASE):
                with contextlib.suppress(UsageError):  # this `and` lies inside a part
                    parts.append(self.parse(text[start:offset].decode().strip(), self.what))
                    start = offset + len("and")
        return [*parts, self.parse(text[start:].decode().strip(), self.what)]

    def holds(self, rows: pa.Table) -> pa.BooleanArray:
        """For each row: true, false or null. An empty table checks the names and types."""
        import duckdb

        if (place := rows.schema.get_field_index("metadata")) >= 0:  # as in the tables
            rows = rows.set_column(place, "metadata", rows[place].cast(pa.json_()))
        with contextlib.closing(_database().cursor()) as cursor:
            try:
                result = cursor.from_arrow(rows).select(duckdb.SQLExpression(self.text))
                if (kind := str(result.types[0])) != "BOOLEAN":
                    raise UsageError(
                        f"{self.what} gives a {kind}, and must be true or false. Compare it with "
                        "something, and put text in 'single quotes'."
                    )
                return result.to_arrow_table()[0].combine_chunks()
            except duckdb.Error as error:
                raise ConditionFailed(
                    f"{self.what}: {str(error).splitlines()[0]}\n"
                    f"The columns are {', '.join(rows.column_names)}. "
                    "Put text in 'single quotes', and use try_cast for values that may not fit."
                ) from None


@functools.cache
def _database() -> "duckdb.DuckDBPyConnection":
    import duckdb  # not above, as `bench` runs without it

    database = duckdb.connect(config={"enable_external_access": False})
    hide_progress_bar(database)
    return database


def _ask(sql: str, *parameters: str) -> list[str]:
    with contextlib.closing(_database().cursor()) as cursor:
        return [value for (value,) in cursor.execute(sql, parameters).fetchall()]


def _tree(text: str) -> Node:
    """Raises `ValueError` unless the text is one expression."""
    # One that closes our bracket, as `a) or (b` does, fails without it.
    for sql in (f"select {text}", f"select 1 where {text}", f"select 1 where ({text}\n)"):
        parsed = json.loads(_ask("select json_serialize_sql(?::varchar)", sql)[0])
        if parsed["error"]:
            raise ValueError(parsed["error_message"].splitlines()[0])
    return parsed["statements"][0]["node"]["where_clause"]


def _children(node: object) -> Iterator[Node]:
    values = node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
    for value in values:
        yield from [value] if isinstance(value, dict) and "class" in value else _children(value)


def _nodes(node: Node) -> Iterator[Node]:
    yield node
    for child in _children(node):
        yield from _nodes(child)


def _paths(node: Node) -> set[tuple[str, ...]]:
    """The columns under a node, less a lambda's own parameters."""
    if node["class"] == "COLUMN_REF":
        return {tuple(name.lower() for name in node["column_names"])}
    if node["class"] == "LAMBDA" and node["syntax_type"] == "LAMBDA_KEYWORD":  # else JSON's `->`
        own = {path[0] for path in _paths(node["lhs"])}
        return {path for path in _paths(node["expr"]) if path[0] not in own}
    paths = {path for child in _children(node) for path in _paths(child)}
    if node["class"] == "FUNCTION" and (owner := node["qualified_name"]["path"][:-1]):
        paths.add(tuple(name.lower() for name in owner))  # as in `label.lower()`
    return paths


def _unfit(node: Node) -> str | None:
    if node["class"] == "FUNCTION" and node["function_name"].lower() in _unfit_functions():
        return f"{node['function_name'].removesuffix('_star')}()"
    if node["class"] == "COLUMN_REF" and node["column_names"][0].lower() in _CLOCKS:
        return node["column_names"][0]
    return _NOT_BY_ROW.get(node["class"])


@functools.cache
def _unfit_functions() -> frozenset[str]:
    """Aggregates, and those such as random() and now()."""
    unfit = "function_type = 'aggregate' or stability != 'CONSISTENT'"
    return frozenset(
        ["unnest", *_ask(f"select function_name from duckdb_functions() where {unfit}")]
    )
