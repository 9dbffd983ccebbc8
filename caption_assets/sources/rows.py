"""Reads rows from CSV, TSV, JSON Lines, JSON and COCO files, as programs and people save them."""

import csv
import io
import itertools
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass, field
from typing import Any

from caption_assets.errors import UsageError
from caption_assets.sources.base import extension
from caption_assets.sources.columns import (
    PATH_NAMES,
    USUAL,
    NoImages,
    Row,
    is_path,
    is_url,
    plain_name,
)
from caption_assets.text_files import decode

JSON_EXTENSIONS = frozenset({".json", ".jsonl", ".ndjson"})
EXTENSIONS = JSON_EXTENSIONS | {".csv", ".tsv", ".txt", ".token"}
MAX_BYTES = 4 << 30  # a file is parsed in memory
csv.field_size_limit(2**31 - 1)


@dataclass
class Rows:
    kind: str
    names: list[str]
    rows: list[tuple[int, Row]]  # with their line or place, counted from 1
    damaged: list[tuple[int, str]] = field(default_factory=list)  # with the reason
    headed: bool = True  # or its columns' names are ours


def read_rows(
    name: str, data: bytes, image_column: str | None = None, headers: Set[str] = frozenset()
) -> Rows:
    """`image_column` and other `headers` help to find a CSV's header."""
    refuse_workbook(name, data)
    return parse_rows(name, decode(data).text, image_column, headers)


def refuse_workbook(name: str, data: bytes) -> None:
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise UsageError(f"{name} is a workbook, not text. Save it as CSV UTF-8.")


def parse_rows(
    name: str, text: str, image_column: str | None = None, headers: Set[str] = frozenset()
) -> Rows:
    if extension(name) in JSON_EXTENSIONS:
        return _json(name, text)
    return _csv(name, text, PATH_NAMES | set(map(plain_name, [image_column or "path", *headers])))


def parse_json(text: str) -> Any:
    """Raises `ValueError`, also for nesting that is too deep."""
    try:
        return json.loads(text, strict=False)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _json(name: str, text: str) -> Rows:
    try:
        whole = parse_json(text)
    except ValueError as error:
        found = _lines(text)
        if text.strip() and len(found.rows) < max(1, len(found.damaged)):
            raise UsageError(
                f"{name} is not valid JSON or JSON Lines: {error}. Correct it."
            ) from None
        return found
    if isinstance(whole, dict) and isinstance(whole.get("annotations"), list) and "images" in whole:
        return _coco(name, whole)
    return from_objects("JSON", enumerate(whole if isinstance(whole, list) else [whole], 1))


def _lines(text: str) -> Rows:
    def parsed(line: str) -> Any:
        try:
            return parse_json(line.strip().lstrip("\ufeff").removesuffix(","))
        except ValueError as error:
            return error

    lines = enumerate(text.split("\n"), 1)
    return from_objects("JSON Lines", ((n, parsed(line)) for n, line in lines if line.strip()))


def from_objects(kind: str, values: Iterable[tuple[int, Any]]) -> Rows:
    found = Rows(kind, [], [])
    for number, value in values:
        if isinstance(value, dict):
            found.rows.append((number, value))
        else:
            why = f" ({value})" if isinstance(value, ValueError) else ""
            found.damaged.append((number, f"not a JSON object{why}"))
    found.names = list({name: None for _, row in found.rows for name in row})
    return found


def _coco(name: str, whole: dict[str, Any]) -> Rows:
    try:
        captions = defaultdict(list)
        for note in whole["annotations"]:
            if "caption" in note:
                captions[note["image_id"]].append(note["caption"].strip())
        rows = [{**image, "captions": captions[image["id"]]} for image in whole["images"]]
    except (KeyError, TypeError, AttributeError) as error:
        raise NoImages(
            f"{name} has annotations, but not in COCO's form ({error!r}). It needs `images`, "
            "each with an id and a file_name."
        ) from None
    return from_objects("COCO", enumerate(rows, 1))


Cells = list[tuple[int, list[str]]]  # rows, with their line numbers


def _delimiter(text: str, known: set[str]) -> str:
    head = "\n".join(text[:200_000].split("\n")[:200])

    def fitness(delimiter: str) -> tuple[bool, bool, int]:
        rows = list(csv.reader(io.StringIO(head), delimiter=delimiter, skipinitialspace=True))
        wide = [row for row in rows if len(row) > 1]
        named = any(plain_name(cell) in known for row in wide[:20] for cell in row)
        paths = sum(any(is_path(cell) or is_url(cell) for cell in row) for row in wide)
        alike = max(Counter(map(len, wide)).values(), default=0)
        return named, paths * 2 > len(rows), alike

    delimiter = max("\t,;|", key=fitness)
    top, *lines = head.strip().split("\n")
    bare = (is_path(top) or delimiter not in top) and all(map(is_path, lines[:-1]))
    if bare and not any(fitness(delimiter)[:2]):
        return "\t"  # a list of paths, which may hold commas
    return delimiter


def _header(rows: Cells, known: set[str]) -> tuple[list[str], list[str] | None, Cells]:
    """The columns' names, the header as it is written, and the rows below it."""
    # Titles may stand above the header, which may be missing.
    first = next((n for n, (_, row) in enumerate(rows[:200]) if any(map(is_path, row))), None)
    above = rows[: 20 if first is None else first]
    named = [n for n, (_, row) in enumerate(above) if known & set(map(plain_name, row))]
    header = named[0] if named else 0 if first is None else first - 1
    if not named and first and len(rows[header][1]) < len(rows[first][1]):
        header, rows = -1, rows[first:]
    if header >= 0:
        names = _unique([" ".join(cell.lower().split()) for cell in rows[header][1]])
    else:
        width = len(rows[0][1])
        names = _unique(
            ["path", "text"][:width] if width < 3 and is_path(rows[0][1][0]) else [""] * width
        )
    return names, rows[header][1] if header >= 0 else None, rows[header + 1 :]


def _csv(name: str, text: str, known: set[str]) -> Rows:
    declared = re.match(r'"?sep=(.)"?\n', text)
    text = "\n" + text[declared.end() :] if declared else text
    delimiter = declared[1] if declared else _delimiter(text, known)
    rows = _cells(name, text, delimiter)
    if not rows:
        return Rows("CSV", [], [])
    names, header, rows = _header(rows, known)
    body: list[tuple[int, Row]] = []
    damaged = []
    for number, cells in rows:
        last = len(names) - 1
        if any(cell.strip() for cell in cells[last + 1 :]):
            # A delimiter was typed without quotes. Only in a last column of text is it clear where.
            if plain_name(names[last]) not in USUAL["text"][0]:
                damaged.append(
                    (number, f"longer than the header; quote cells that hold {delimiter!r}")
                )
                continue
            cells = [*cells[:last], delimiter.join(cells[last:])]
        if cells != header:  # files that were joined repeat it
            values = (cell.strip() or None for cell in cells[: last + 1])
            body.append((number, dict(itertools.zip_longest(names, values))))
    blank = [n for n in names if n.startswith("column ") and not any(row[n] for _, row in body)]
    body = [(number, {k: v for k, v in row.items() if k not in blank}) for number, row in body]
    return Rows(
        "TSV" if delimiter == "\t" and len(names) > 1 else "CSV",
        [n for n in names if n not in blank],
        body,
        damaged,
        headed=header is not None,
    )


def _cells(name: str, text: str, delimiter: str) -> Cells:
    """The rows that are not blank, with their line numbers."""

    def read(**options: Any) -> Iterator[tuple[int, list[str]]]:
        reader = csv.reader(
            io.StringIO(text), delimiter=delimiter, skipinitialspace=spaced, **options
        )
        line = 1
        try:
            for row in reader:
                if any(cell.strip() for cell in row):
                    yield line, row
                line = reader.line_num + 1
        except csv.Error as error:
            raise UsageError(
                f"{name} has a stray quote in the row that starts on line {line} ({error}). "
                'Put the cell in quotes, and write each quote within it as "".'
            ) from None

    spaced = f'{delimiter} "' in text
    text = re.sub(r'" +(?=\n|\Z)', '"', text)
    try:
        return list(read(strict=True))
    except UsageError:
        if delimiter not in "\t|":
            raise
        return list(read(quoting=csv.QUOTE_NONE))  # most who write these never quote


def _unique(names: list[str]) -> list[str]:
    unique: dict[str, None] = {}
    for number, name in enumerate(names, 1):
        name = name or f"column {number}"
        while name in unique:
            name = f"{name} {number}"
        unique[name] = None
    return list(unique)
