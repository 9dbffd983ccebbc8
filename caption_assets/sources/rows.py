"""Reads rows from CSV, TSV, JSON Lines, JSON and COCO files, as programs and people save them."""

import codecs
import csv
import functools
import io
import itertools
import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Set
from dataclasses import dataclass, field
from typing import Any, BinaryIO, Self

from caption_assets.errors import UsageError
from caption_assets.sources.base import Context, extension, note_encoding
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
MAX_BYTES = 4 << 30  # of a file that is parsed in memory
SAMPLE_ROWS = 200  # from which a list's columns are chosen
_BLOCK_CHARS = 1 << 20
_DECODER = json.JSONDecoder(strict=False)
csv.field_size_limit(2**31 - 1)


NumberedRow = tuple[int, Row]  # with its line or place, counted from 1


class StreamedRows:
    """The rows of a large file, which is parsed again on each pass over them."""

    def __init__(self, parse: Callable[[], Iterable[NumberedRow]]) -> None:
        self._parse = parse

    def __iter__(self) -> Iterator[NumberedRow]:
        return iter(self._parse())

    def __bool__(self) -> bool:
        return next(iter(self), None) is not None


def collect(
    parse: Callable[[], Iterable[NumberedRow]], large: bool
) -> list[NumberedRow] | StreamedRows:
    return StreamedRows(parse) if large else list(parse())


@dataclass
class Rows:
    """A parsed list. If it is `large`, `damaged` is complete only after a pass over `rows`."""

    kind: str
    names: list[str]
    rows: list[NumberedRow] | StreamedRows
    damaged: list[tuple[int, str]] = field(default_factory=list)  # lines, with the reason
    headed: bool = True  # or its columns' names are ours

    @property
    def large(self) -> bool:
        return isinstance(self.rows, StreamedRows)

    def sample(self) -> list[Row]:
        return [row for _, row in itertools.islice(self.rows, SAMPLE_ROWS)]

    def map(self, change: Callable[[Row], Row], names: list[str]) -> "Rows":
        rows = collect(lambda: ((n, change(row)) for n, row in self.rows), self.large)
        return Rows(self.kind, names, rows, self.damaged, self.headed)

    def note_damage(self, number: int, reason: str) -> None:
        """Records a line once, however many passes meet it."""
        if not self.damaged or number > self.damaged[-1][0]:
            self.damaged.append((number, reason))


class Text:
    """A file's text in blocks of whole lines. A small file is one block, its `head`."""

    def __init__(self, blocks: Callable[[], Iterator[str]], large: bool) -> None:
        self.large = large
        self.head = next(blocks(), "")
        self.blocks = blocks if large else lambda: iter([self.head])

    @classmethod
    def of(cls, text: str) -> Self:
        return cls(lambda: iter([text]), large=False)

    @classmethod
    def stream(cls, name: str, reopen: Callable[[], BinaryIO], context: Context) -> Self:
        """Decodes a large file as `Context.text` decodes a small one."""
        encoding = context.settings.encoding or _detect_encoding(reopen)

        def blocks() -> Iterator[str]:
            with io.TextIOWrapper(reopen(), encoding, errors="replace") as file:
                block = (file.read(_BLOCK_CHARS) + file.readline()).lstrip("\ufeff")
                while following := file.read(_BLOCK_CHARS) + file.readline():
                    yield block
                    block = following
                yield block.rstrip("\x1a\0")

        text = cls(blocks, large=True)
        if context.settings.encoding or encoding != "utf-8":
            piece = next((block for block in blocks() if "\ufffd" in block), None)
            piece = piece or next((block for block in blocks() if not block.isascii()), text.head)
            note_encoding(name, piece, encoding, context.settings.encoding, context.findings)
        return text

    def lines(self) -> Iterator[str]:
        """Each with its line end."""
        return itertools.chain.from_iterable(map(io.StringIO, self.blocks()))

    def contains(self, pattern: str) -> bool:
        return any(re.search(pattern, block) for block in self.blocks())

    def replace(self, pattern: str | re.Pattern[str], replacement: str) -> "Text":
        """The pattern must not span lines."""
        change = functools.partial(re.sub, pattern, replacement)
        return Text(lambda: map(change, self.blocks()), self.large)

    def with_head(self, head: str) -> "Text":
        return Text(
            lambda: itertools.chain([head], itertools.islice(self.blocks(), 1, None)), self.large
        )


def _detect_encoding(reopen: Callable[[], BinaryIO]) -> str:
    """UTF-16 and UTF-32 show in a file's start. To be UTF-8, all of it must be valid."""
    with reopen() as file:
        head = file.read(1 << 16)
        for end in (None, -4, -8):  # the cut may fall within a character
            if (encoding := decode(head[:end]).encoding).startswith(("utf-16", "utf-32")):
                return encoding
        chunks = itertools.chain([head], iter(lambda: file.read(_BLOCK_CHARS), b""))
        try:
            for _ in codecs.iterdecode(chunks, "utf-8"):
                pass
        except UnicodeDecodeError:
            return "cp1252"
    return "utf-8"


def read_rows(
    name: str, data: bytes, image_column: str | None = None, headers: Set[str] = frozenset()
) -> Rows:
    """`image_column` and other `headers` help to find a CSV's header."""
    refuse_workbook(name, data)
    return parse_rows(name, Text.of(decode(data).text), image_column, headers)


def refuse_workbook(name: str, data: bytes) -> None:
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise UsageError(f"{name} is a workbook, not text. Save it as CSV UTF-8.")


def parse_rows(
    name: str, text: Text, image_column: str | None = None, headers: Set[str] = frozenset()
) -> Rows:
    if extension(name) in JSON_EXTENSIONS:
        return _json(name, text)
    return _csv(name, text, PATH_NAMES | set(map(plain_name, [image_column or "path", *headers])))


def parse_json(text: str) -> Any:
    """Raises `ValueError`, also for nesting that is too deep."""
    try:
        return _DECODER.decode(text)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _json(name: str, text: Text) -> Rows:
    try:
        whole = parse_json(text.head if _starts_as_lines(name, text) else _whole(name, text))
    except ValueError as error:
        found, count = _from_objects("JSON Lines", lambda: _json_lines(text), text.large)
        if text.head.strip() and count < max(1, len(found.damaged)):
            raise UsageError(
                f"{name} is not valid JSON or JSON Lines: {error}. Correct it."
            ) from None
        return found
    if isinstance(whole, dict) and isinstance(whole.get("annotations"), list) and "images" in whole:
        return _coco(name, whole)
    return from_objects("JSON", enumerate(whole if isinstance(whole, list) else [whole], 1))


def _starts_as_lines(name: str, text: Text) -> bool:
    """Whether a value ends on the first line and more follows, so that it is no one document."""
    first, _, rest = text.head.lstrip().partition("\n")
    if not (text.large and rest.strip()):
        return False
    try:
        parse_json(first.strip().removesuffix(","))
    except ValueError:  # by its name, a first line that is damaged
        return not name.lower().endswith(".json") and first.strip() != "{" and first[0] != "["
    return True


def _whole(name: str, text: Text) -> str:
    blocks, size = [], 0
    for block in text.blocks():
        blocks.append(block)
        if (size := size + len(block)) > MAX_BYTES:
            raise UsageError(
                f"{name} is over {MAX_BYTES >> 30} GiB. Save it as JSON Lines, or split it and "
                "give a glob."
            )
    return "".join(blocks)


def _json_lines(text: Text) -> Iterator[tuple[int, Any]]:
    """Each line's value, or its error."""
    for number, line in enumerate(map(str.strip, text.lines()), 1):
        if line:
            try:
                yield number, parse_json(line.lstrip("\ufeff").removesuffix(","))
            except ValueError as error:
                yield number, error


def from_objects(kind: str, values: Iterable[tuple[int, Any]]) -> Rows:
    return _from_objects(kind, lambda: values, large=False)[0]


def _from_objects(
    kind: str, values: Callable[[], Iterable[tuple[int, Any]]], large: bool
) -> tuple[Rows, int]:
    """The values that are objects, and their count."""
    found = Rows(kind, [], [])

    def parse() -> Iterator[NumberedRow]:
        for number, value in values():
            if isinstance(value, dict):
                yield number, value
            else:
                why = f" ({value})" if isinstance(value, ValueError) else ""
                found.note_damage(number, f"not a JSON object{why}")

    found.rows = collect(parse, large)
    found.names, count = names_and_count(found.rows)
    return found, count


def names_and_count(rows: Iterable[NumberedRow]) -> tuple[list[str], int]:
    """The keys that any row has, in order of appearance, and the number of rows."""
    names: dict[str, Any] = {}
    count = 0
    for _, row in rows:
        names.update(row)
        count += 1
    return list(names), count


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


def _header(rows: Cells, known: set[str]) -> tuple[list[str], list[str] | None, int]:
    """From the first rows: the columns' names, the header as written, and where the body starts."""
    # Titles may stand above the header, which may be missing.
    first = next((n for n, (_, row) in enumerate(rows) if any(map(is_path, row))), None)
    above = rows[: 20 if first is None else first]
    named = [n for n, (_, row) in enumerate(above) if known & set(map(plain_name, row))]
    header = named[0] if named else 0 if first is None else first - 1
    only_titles = not named and first and len(rows[header][1]) < len(rows[first][1])
    if header >= 0 and not only_titles:
        cells = rows[header][1]
        return _unique([" ".join(cell.lower().split()) for cell in cells]), cells, header + 1
    cells = rows[start := first or 0][1]
    width = len(cells)
    names = ["path", "text"][:width] if width < 3 and is_path(cells[0]) else [""] * width
    return _unique(names), None, start


def _csv(name: str, text: Text, known: set[str]) -> Rows:
    if declared := re.match(r'"?sep=(.)"?\n', text.head):
        text = text.with_head("\n" + text.head[declared.end() :])
    delimiter = declared[1] if declared else _delimiter(text.head, known)
    read_cells = _cell_reader(name, text, delimiter)
    if not (top := list(itertools.islice(read_cells(), SAMPLE_ROWS))):
        return Rows("CSV", [], [])
    names, header, start = _header(top, known)
    kind = "TSV" if delimiter == "\t" and len(names) > 1 else "CSV"
    table, last = Rows(kind, names, [], headed=header is not None), len(names) - 1

    def parse() -> Iterator[NumberedRow]:
        for number, cells in itertools.islice(read_cells(), start, None):
            if "".join(cells[last + 1 :]).strip():
                # A delimiter was typed without quotes. Only a last column of text makes it clear.
                if plain_name(names[last]) not in USUAL["text"][0]:
                    why = f"longer than the header; quote cells that hold {delimiter!r}"
                    table.note_damage(number, why)
                    continue
                cells = [*cells[:last], delimiter.join(cells[last:])]
            if cells != header:  # files that were joined repeat it
                values = [cell.strip() or None for cell in cells[: last + 1]]
                yield number, dict(itertools.zip_longest(names, values))

    table.rows = collect(parse, text.large)
    blank = {name for name in names if name.startswith("column ")}
    for _, row in table.rows:
        if not (blank := {name for name in blank if not row[name]}):
            return table
    kept = [name for name in names if name not in blank]
    return table.map(lambda row: {name: row[name] for name in kept}, kept)


def _cell_reader(
    name: str, text: Text, delimiter: str
) -> Callable[[], Iterator[tuple[int, list[str]]]]:
    """A function that yields the rows that are not blank, with their line numbers."""

    def read(**options: Any) -> Iterator[tuple[int, list[str]]]:
        reader = csv.reader(text.lines(), delimiter=delimiter, skipinitialspace=spaced, **options)
        line = 1
        try:
            for row in reader:
                if "".join(row).strip():
                    yield line, row
                line = reader.line_num + 1
        except csv.Error as error:
            raise UsageError(
                f"{name} has a stray quote in the row that starts on line {line} ({error}). "
                'Put the cell in quotes, and write each quote within it as "".'
            ) from None

    spaced = text.contains(re.escape(f'{delimiter} "'))
    text = text.replace(r'" +(?=\n|\Z)', '"')
    if delimiter in "\t|" and text.contains('"'):
        try:
            for _ in read(strict=True):
                pass
        except UsageError:
            return lambda: read(quoting=csv.QUOTE_NONE)  # most who write these never quote
    return lambda: read(strict=True)


def _unique(names: list[str]) -> list[str]:
    unique: dict[str, None] = {}
    for number, name in enumerate(names, 1):
        name = name or f"column {number}"
        while name in unique:
            name = f"{name} {number}"
        unique[name] = None
    return list(unique)
