"""The commands that query, export and delete a project's results: `sql`, `export`, `gc`."""

import csv
import itertools
import json
import sys
import tempfile
from pathlib import Path
from typing import IO, TYPE_CHECKING, Annotated, Literal

import typer
from typer import Option

import caption_assets
from caption_assets.cli import options
from caption_assets.cli.output import Reply, err, json_value, say, table
from caption_assets.errors import UsageError
from caption_assets.export.formats import FORMATS
from caption_assets.text_files import guarded

if TYPE_CHECKING:
    from caption_assets.api.results import ExportResult, GcItem, GcResult
    from caption_assets.tables.query import Answer

    Format = str
else:
    Format = Literal[tuple(FORMATS)]

_TABLE_ROWS = 10_000
_GARBAGE = {"resized": "pixels", "removed": "pixels", "leftovers": "files", "steps": "results"}


def sql(
    query: Annotated[str, typer.Argument(help="Such as: select key, caption from captions")],
    project: options.ProjectFolder = None,
    format: Annotated[Literal["table", "csv", "json"], typer.Option()] = "table",
    guard_formulas: Annotated[
        bool, typer.Option(help="In CSV, put ' before text that a spreadsheet would run.")
    ] = True,
    as_json: options.Json = False,
) -> Reply:
    """Query the tables, read-only: images, captions, quality, final_captions."""
    from caption_assets.api.project import stream_query

    if as_json and format == "csv":
        raise UsageError("--json and --format csv ask for two formats. Give one.")
    with stream_query(caption_assets.CaptionProject(project).folder, query) as answer:
        if as_json:  # held back, as a query that fails half way must print only its error
            rows = tempfile.TemporaryFile("w+")  # noqa: SIM115 - printing it closes it
            _write_json(answer, rows)
            return Reply(rows)
        if format == "json":
            _write_json(answer, sys.stdout)
        elif format == "csv":
            writer = csv.writer(sys.stdout)
            for row in itertools.chain([answer.columns], answer.rows):
                writer.writerow(_csv_cell(value, guard_formulas) for value in row)
        else:
            table(answer.columns, itertools.islice(answer.rows, _TABLE_ROWS))
            if next(answer.rows, None) is not None:
                err(f"These are the first {_TABLE_ROWS:,} rows. --format csv or json gives all.")
    return Reply(None)


def _write_json(answer: "Answer", stream: IO[str]) -> None:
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
        stream.write(opening + json.dumps(json_value(dict(zip(names, values, strict=True)))))
        opening = ",\n "
    print("[]" if opening == "[" else "]", file=stream)


def _csv_cell(value: object, guard: bool) -> object:
    if isinstance(value, list | tuple | dict):
        return json.dumps(json_value(value), ensure_ascii=False)
    return guarded(value) if guard and isinstance(value, str) else value


def export(
    out: Annotated[Path | None, Option(metavar="DIR", help="A new or empty folder.")] = None,
    format: Annotated[Format | None, Option(help="Default: parquet.")] = None,
    project: options.ProjectFolder = None,
    in_place: Annotated[
        bool, Option("--in-place", help="Instead of --out: a .txt beside each original.")
    ] = False,
    overwrite: Annotated[
        bool, Option("--overwrite", help="With --in-place, also replace .txt files of your own.")
    ] = False,
    variant: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Repeatable, or all. The first is the caption. Default: main."),
    ] = None,
    split: Annotated[
        list[str] | None,
        Option(
            metavar="NAME=SHARE", help="Such as val=0.01, or source to keep theirs. Repeatable."
        ),
    ] = None,
    names: Annotated[
        Literal["id", "original"], Option(help="original keeps the images' folders and names.")
    ] = "id",
    where: Annotated[
        str | None,
        Option(metavar="SQL", help="On the columns of final_captions and images, and answers."),
    ] = None,
    captioner: Annotated[
        str | None, Option(metavar="NAME", help="Only its captions, and your edits.")
    ] = None,
    keep_flagged: Annotated[bool, Option(help="Where an image has no other caption.")] = False,
    dedupe: Annotated[bool, Option(help="One of each group of exact and near duplicates.")] = False,
    resized: Annotated[bool, Option(help="The stored pictures, not the originals.")] = False,
    images: Annotated[bool, Option(help="parquet, jsonl and csv can do without.")] = True,
    shuffle: Annotated[
        bool | None,
        Option(help="Default: for webdataset, parquet and conversations, which trainers stream."),
    ] = None,
    seed: Annotated[int, Option(metavar="N", help="Seeds the shuffle and the splits.")] = 0,
    samples_per_file: Annotated[
        int, Option(metavar="N", min=0, help="In each tar or Parquet file; 0 chooses.")
    ] = 0,
    instruction: Annotated[
        str, Option(metavar="TEXT", help="The user's turn in conversations and llava.")
    ] = "Describe this image.",
    pack_tokens: Annotated[
        int, Option(metavar="N", min=0, help="Pack conversations into rows of so many tokens.")
    ] = 0,
    pack_images: Annotated[int, Option(metavar="N", min=1, help="And so many images.")] = 3,
    image_tokens: Annotated[int, Option(metavar="N", min=0, help="What an image costs.")] = 64,
    tokenizer: Annotated[
        Path | None, Option(metavar="FILE", help="The trainer's tokenizer.json, for exact counts.")
    ] = None,
    as_json: options.Json = False,
) -> Reply:
    """Write the final captions and their images as a trainer reads them, with a dataset card."""
    arguments = options.keywords(locals())
    result = caption_assets.CaptionProject(project).export(**arguments, allow_missing=True)
    return Reply(result, lambda: _print_export(result), 1 if result.missing else 0)


def _print_export(result: "ExportResult") -> None:
    say(f"Exported {result.exported:,} images to {result.folder}")
    several = result.variants if len(result.variants) > 1 else {}
    parts = {"variants": several, "splits": result.splits, "sidecars": result.sidecars}
    for what, counts in parts.items():
        if counts:
            say(f"  {what}: {', '.join(f'{count:,} {name}' for name, count in counts.items())}")
    for reason, count in result.left_out.items():
        say(f"  left out {count:,} {reason}")
    for note in result.notes:
        say(note)
    if result.missing:
        other = "and export again" if result.sidecars else "or export with --resized"
        say(f"Bring the project up to date with `caption-assets run`, {other}.")


def gc(
    project: options.ProjectFolder = None,
    delete: Annotated[
        bool, typer.Option(help="Delete unused pixels and leftovers, and what is named below.")
    ] = False,
    captions: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Also these old captions or results, as listed."),
    ] = None,
    removed: Annotated[
        bool, typer.Option(help="Also the pixels of images that were removed or changed.")
    ] = False,
    as_json: options.Json = False,
) -> Reply:
    """List what the configuration no longer reaches. Deletes nothing without --delete."""
    result = caption_assets.CaptionProject(project).gc(
        delete=delete, captions=captions or [], removed=removed
    )
    return Reply(result.items, lambda: _print_garbage(result, delete))


def _print_garbage(result: "GcResult", deleted: bool) -> None:
    from rich.filesize import decimal

    if not result.items:
        say("The store holds nothing that the configuration does not reach.")
        return

    def row(item: "GcItem") -> list[str]:
        by_name = f" --captions {item.name}"
        flag = {"captions": by_name, "steps": by_name, "removed": " --removed"}.get(item.kind, "")
        fate = "deleted" if item.deleted else f"--delete{flag}"
        what = _GARBAGE.get(item.kind, item.kind)
        return [what, item.name, decimal(item.bytes), fate, item.description]

    table(["what", "name", "size", "goes with", "about"], map(row, result.items))
    size = decimal(result.bytes)
    say(f"\nFreed {size}." if deleted else f"\nNothing was deleted. --delete would free {size}.")
