"""`sql`."""

import csv
import decimal
import itertools
import json
import math
import sys
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from caption_assets.cli import options
from caption_assets.cli.output import err, table
from caption_assets.text_files import guarded

if TYPE_CHECKING:
    from caption_assets.tables.query import Answer

_TABLE_ROWS = 10_000


def sql(
    query: Annotated[str, typer.Argument(help="Such as: select key, caption from captions")],
    project: options.ProjectFolder = None,
    format: Annotated[Literal["table", "csv", "json"], typer.Option()] = "table",
    guard_formulas: Annotated[
        bool, typer.Option(help="In CSV, put ' before text that a spreadsheet would run.")
    ] = True,
) -> None:
    """Query the tables, read-only: images, captions, quality, final_captions."""
    from caption_assets.project import Project, project_folder
    from caption_assets.tables import query as tables

    opened = Project.open(project_folder(project))
    if tables.left_unbuilt(opened):
        from caption_assets.cli.progress import TerminalProgress
        from caption_assets.tables.build import catch_up

        with TerminalProgress() as progress:
            catch_up(opened, progress)
    with tables.query(opened, query) as answer:
        if format == "json":
            _print_json(answer)
        elif format == "csv":
            writer = csv.writer(sys.stdout)
            for row in itertools.chain([answer.columns], answer.rows):
                writer.writerow(_csv_cell(value, guard_formulas) for value in row)
        else:
            table(answer.columns, itertools.islice(answer.rows, _TABLE_ROWS))
            if next(answer.rows, None) is not None:
                err(f"These are the first {_TABLE_ROWS:,} rows. --format csv or json gives all.")


def _print_json(answer: "Answer") -> None:
    names: list[str] = []
    for name in answer.columns:  # a join can repeat a name, and an object cannot
        candidates = itertools.chain([name], (f"{name}_{n}" for n in itertools.count(1)))
        names.append(
            next(c for c in candidates if c not in names and (c == name or c not in answer.columns))
        )
    opening = "["
    for row in answer.rows:
        values = (
            json.loads(value) if kind == "JSON" and value is not None else value
            for kind, value in zip(answer.types, row, strict=True)
        )
        sys.stdout.write(opening + json.dumps(_native(dict(zip(names, values, strict=True)))))
        opening = ",\n "
    print("[]" if opening == "[" else "]")


def _native(value: object) -> object:
    """As JSON's own types. It has no NaN, so that becomes null."""
    match value:
        case None | bool() | int() | str():
            return value
        case float() | decimal.Decimal():
            return float(value) if math.isfinite(value) else None
        case list() | tuple():
            return [_native(item) for item in value]
        case dict():
            return {str(key): _native(item) for key, item in value.items()}
        case bytes():
            return value.hex()
    return str(value)


def _csv_cell(value: object, guard: bool) -> object:
    if isinstance(value, list | tuple | dict):
        return json.dumps(_native(value), ensure_ascii=False)
    return guarded(value) if guard and isinstance(value, str) else value
