"""Reads a list of images, in any of the shapes that datasets and trainers use, as plain rows."""

import ast
import contextlib
import dataclasses
import itertools
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from caption_assets.errors import UsageError, describe
from caption_assets.sources import rows
from caption_assets.sources.base import EXTENSIONS, Context, extension
from caption_assets.sources.columns import (
    PATH_NAMES,
    USUAL,
    Columns,
    Row,
    as_list,
    choose_columns,
    is_path,
    is_url,
    plain_name,
)
from caption_assets.sources.conventions import TEXT_WORDS, is_boxes, words
from caption_assets.sources.rows import SAMPLE_ROWS, NumberedRow, Rows, Text

_IMAGE_ID = re.compile(r"(image|img|photo|picture) ?(id|name)")
_ROW_IDS = {"id", "name", "key"}  # beside an image_id, these number the rows
_MORE_TEXT = ("comment", "sentence", "sentences", "caption str", "prompt", "tags")  # in this order
_IMAGE = rf"(?i:{'|'.join(map(re.escape, sorted(EXTENSIONS)))})"
# `1.jpg 3`, `1.jpg A dog.`, `1.jpg: A dog.`, `1.jpg - A dog.`, or Flickr's `1.jpg#0<tab>A dog .`
_LINE = re.compile(rf"([^\t]+?)#\d+[ \t]+([^\t]*)|([^\t]+?{_IMAGE})(?::| -)? +([^\s,;|][^\t]*)")
_NUMBERED = re.compile(rf'({_IMAGE})#\d+(?=["\t,;|]|$)', re.M)  # those, once a spreadsheet has them


def clean_path(path: str) -> str:
    """As a list may spell it, to forward slashes with no `./`."""
    path = path.strip().replace("\\", "/")
    return path if "://" in path else posixpath.normpath(path)


def is_absolute(path: str) -> bool:
    """For a clean path, from any system."""
    return bool(re.match(r"/|[A-Za-z]:/|~/", path))


def read_list(name: str, data: bytes, context: Context) -> Rows:
    if extension(name) == ".parquet":
        return _parquet(name, data)
    rows.refuse_workbook(name, data)
    return parse_list(name, Text.of(context.text(name, data)), context)


def parse_list(name: str, text: Text, context: Context) -> Rows:
    image_column = context.settings.image_column
    if context.plain:
        return rows.parse_rows(name, text, image_column)
    if extension(name) in rows.JSON_EXTENSIONS:
        return _reshape(name, rows.parse_rows(name, text, image_column), context)
    if _NUMBERED.search(text.head, 0, 10_000) and not _named_lines(Text.of(text.head[:10_000])):
        text = text.replace(_NUMBERED, r"\1")
    table = _named_lines(text) or rows.parse_rows(name, text, image_column)
    return _parse_list_cells(_name_values(name, _join_values(text, table), context))


def list_columns(
    name: str, table: Rows, context: Context, exists: Callable[[list[str]], bool]
) -> Columns:
    """`exists` says whether any of some ids, which have no extension, is an image's name."""
    sample, ids = table.sample(), []
    values = (v for row in sample for value in row.values() for v in as_list(value))
    if not (context.plain or context.settings.image_column or any(map(is_path, values))):
        named = [n for n in table.names if _IMAGE_ID.fullmatch(plain_name(n))]
        named = named or [n for n in table.names if plain_name(n) in _ROW_IDS]
        ids = [n for n in named if exists(paths_of(sample, n))][:1]
    elif not table.headed and table.names == ["path", "value"]:  # the second may be its mask
        ids = ["path"]
    columns = choose_columns(context, name, table.names, sample, ids)
    more = (n for usual in _MORE_TEXT for n in table.names if plain_name(n) == usual)
    text = None if columns.text or context.settings.text_column else next(more, None)
    if text and context.may(f"take text from the column {text!r}"):
        columns = dataclasses.replace(columns, text=text)
        context.findings.columns["text"] = text
    return columns


def paths_of(table: Iterable[Row], column: str) -> list[str]:
    """An id may be a number."""
    values = (value for row in table for value in as_list(row.get(column)))
    return [str(value) for value in values if type(value) in (str, int)]


def _parquet(name: str, data: bytes) -> Rows:
    try:
        table = pq.ParquetFile(pa.BufferReader(data)).read()
        return Rows("Parquet", table.column_names, list(enumerate(table.to_pylist(), 1)))
    except (pa.ArrowException, OSError, ValueError) as error:
        raise UsageError(f"{name} is damaged ({describe(error)}).") from None


def _named_lines(text: Text) -> Rows | None:
    """None unless most lines are an image's name, a space and a value."""

    def is_named(line: str) -> bool:
        match = _LINE.fullmatch(line.strip())
        return bool(match and not re.search(r'[,;|"]', match[1] or match[3]))

    head = [line for line in text.head[:100_000].split("\n")[:SAMPLE_ROWS] if line.strip()]
    if 2 * sum(map(is_named, head)) <= len(head):
        return None
    table = Rows("text", ["path", "text"], [], headed=False)

    def parse() -> Iterator[NumberedRow]:
        started = False  # titles stand above the rows
        for number, line in enumerate(map(str.strip, text.lines()), 1):
            if match := _LINE.fullmatch(line):
                path, value = match[1] or match[3], match[4] or match[2]
                if '""' in value and re.fullmatch(r'"([^"]|"")*"', value):  # from a spreadsheet
                    value = value[1:-1].replace('""', '"')
            elif is_path(path := re.sub(r"#\d+$", "", line)):
                value = None
            else:
                if started and line and not line.startswith("#"):
                    table.note_damage(number, "not an image's name, a space and its label or text")
                continue
            started = True
            yield number, {"path": path, "text": value}

    table.rows = rows.collect(parse, text.large)
    return table


def _join_values(text: Text, table: Rows) -> Rows:
    """Reads `1.jpg, A dog, running`, with no header or quotes, as a path and one value."""
    if table.headed or len(table.names) < 3 or not table.rows or text.contains(r', *"'):
        return table

    def lines() -> Iterator[tuple[int, list[str]]]:
        return ((n, line.split(",")) for n, line in enumerate(text.lines(), 1) if line.strip())

    def parse() -> Iterator[NumberedRow]:
        for number, (path, *rest) in lines():
            yield number, {"path": path.strip(), "text": ",".join(rest).strip() or None}

    if len({len(cells) for _, cells in lines()}) == 1 or not all(is_path(c[0]) for _, c in lines()):
        return table
    return Rows("text", ["path", "text"], rows.collect(parse, text.large), headed=False)


def _parse_list_cells(table: Rows) -> Rows:
    """Reads the cells in which pandas has written a list of captions, as `['A dog.', 'A pup.']`."""
    names = [n for n in table.names if plain_name(n) in {*USUAL["text"][0], "sentences", "raw"}]

    def parse_cells(row: Row) -> Row:
        for name in names:
            if (row[name] or "").startswith(("['", '["')):
                with contextlib.suppress(
                    ValueError, TypeError, SyntaxError, RecursionError, MemoryError
                ):
                    row = {**row, name: list(ast.literal_eval(row[name]))}
        return row

    return table.map(parse_cells, table.names) if names else table


def _name_values(name: str, table: Rows, context: Context) -> Rows:
    """Says what the values are, in a list of names and values that has no header."""
    if table.headed or table.names != ["path", "text"]:
        return table
    values = [row["text"] for row in table.sample() if row["text"]]
    column = _value_column(name, values, context)
    return table.map(lambda row: {"path": row["path"], column: row["text"]}, ["path", column])


def _value_column(name: str, values: Sequence[Any], context: Context) -> str:
    """Single words and numbers are labels. Boxes and masks' paths are neither labels nor text."""
    if context.settings.text_column == "text" or context.settings.label_column == "label":
        return "text" if context.settings.text_column == "text" else "label"
    texts = [str(item) for value in values for item in as_list(value)[:1]]
    if 2 * sum(is_path(text) or is_boxes(text) for text in texts) > len(texts):
        return "value"
    named = set(words(posixpath.basename(name)))
    # Chinese text has no spaces, so only ASCII counts as a word.
    single = sum(bool(re.fullmatch(r"[!-~]+|[\d ]+", text)) for text in texts)
    short = all(re.fullmatch(r"[!-~]+|[\d ]+|[\w'-]+( [\w'-]+){1,2}", text) for text in texts)
    is_word = short and 2 * single >= len(texts)  # "pug" and "golden retriever"
    if named & {"label", "labels", "class", "classes"} or (
        is_word and not named & {"token", *TEXT_WORDS - {"txt"}}
    ):
        return "label"
    return "text"


def _reshape(name: str, table: Rows, context: Context) -> Rows:
    """For JSON whose rows lie within one object, or whose captions lie deep in each row."""
    if table.kind == "JSON" and len(sample := table.sample()) == 1:
        table = _unpack(name, sample[0], context) or table
    if {"sentences", "conversations", "messages", "filepath"}.isdisjoint(table.names):
        return table
    flat = table.map(_flatten, [])
    flat.names, _ = rows.names_and_count(flat.rows)
    return flat


def _unpack(name: str, whole: Row, context: Context) -> Rows | None:
    """None if the object is itself a row."""
    if by_column := _transpose(whole):
        return by_column
    entries = list(whole.items())[:SAMPLE_ROWS]
    if 2 * sum(is_path(key) for key, _ in entries) <= len(entries):
        if any(is_path(v) or is_url(v) for _, value in entries for v in as_list(value)[:1]):
            return None
        lists = [v for _, v in entries if isinstance(v, list) and v and isinstance(v[0], dict)]
        if lists and len(entries) < 10:  # {"images": [...], "dataset": "coco"}
            first = max(lists, key=len)[0]
            paths = [key for key, value in first.items() if is_path(value)] or list(first)
            # {"train": [...], "val": [...]} has rows in both.
            alike = (row for each in lists if each[0].keys() >= set(paths) for row in each)
            return rows.from_objects("JSON", enumerate(alike, 1))
        names = {plain_name(key) for key, _ in entries}
        if names & (PATH_NAMES | _ROW_IDS) or any(map(_IMAGE_ID.fullmatch, names)):
            return None
    # By name: kohya's {"1.jpg": {"caption": ...}}, or {"1.jpg": "A dog."}
    column = _value_column(name, [v for _, v in entries if not isinstance(v, dict)], context)
    by_name = (
        {"key": key} | value if isinstance(value, dict) else {"key": key, column: value}
        for key, value in whole.items()
    )
    return rows.from_objects("JSON", enumerate(by_name, 1))


def _transpose(whole: Row) -> Rows | None:
    """For `{"image": [...], "caption": [...]}`, and pandas' `{"image": {"0": ...}, ...}`."""
    if PATH_NAMES.isdisjoint(map(plain_name, itertools.islice(whole, SAMPLE_ROWS))):
        return None
    columns = [list(v.values()) if isinstance(v, dict) else v for v in whole.values()]
    if not all(isinstance(v, list) for v in columns) or len(set(map(len, columns))) > 1:
        return None
    if not any(is_path(value) for column in columns for value in column[:1]):
        return None
    each = (dict(zip(whole, values, strict=True)) for values in zip(*columns, strict=True))
    return rows.from_objects("JSON", enumerate(each, 1))


def _flatten(row: Row) -> Row:
    flat = dict(row)
    match row:  # Karpathy's splits
        case {"filepath": str(folder), "filename": str(leaf)} if not is_path(folder):
            flat["filename"] = posixpath.join(flat.pop("filepath"), leaf)
    match row:
        case {"sentences": [{"raw": str()}, *_] as sentences}:
            flat["sentences"] = [each.get("raw") for each in sentences if isinstance(each, dict)]
        case {"conversations": [*turns]} | {"messages": [*turns]} if "caption" not in row:
            if replies := [text for turn in turns if (text := _reply(turn))]:
                flat["sentences"] = replies
    return flat


def _reply(turn: Any) -> str | None:
    """As LLaVA and OpenAI spell the model's turn."""
    match turn:
        case {"from": "gpt", "value": str(text)} | {"role": "assistant", "content": str(text)}:
            return text
        case {"role": "assistant", "content": [{"text": str(text)}, *_]}:
            return text
    return None
