"""Gives image files, in a folder or an archive, the text and labels that lie beside them."""

import posixpath
import re
import unicodedata
from collections.abc import Callable, Collection

import pyarrow as pa
import pyarrow.parquet as pq

from caption_assets.errors import UsageError, describe
from caption_assets.sources import rows
from caption_assets.sources.base import Context, Member, extension, printable, skip_reason
from caption_assets.sources.columns import (
    Columns,
    NoImages,
    Row,
    as_list,
    as_text,
    choose_columns,
    fill,
    loose_columns,
    oversized,
)
from caption_assets.text_files import decode

_SIDECARS = (".json", ".cls", ".txt", ".caption")  # a later one overrides
_TABLE = re.compile(r"(^|/)(metadata\.(jsonl|csv|tsv|parquet)|captions_\w+\.json)$", re.I)

Load = Callable[[str, int], bytes | None]  # a file's bytes; None if it has more than so many


def is_companion(name: str) -> bool:
    return extension(name) in _SIDECARS or bool(_TABLE.search(name))


def byte_limit(name: str, context: Context) -> int:
    return rows.MAX_BYTES if _TABLE.search(name) else context.settings.max_record_bytes


def clean_path(path: str) -> str:
    """As a manifest may spell it, to forward slashes with no `./`."""
    path = path.strip().replace("\\", "/")
    return path if "://" in path else posixpath.normpath(path)


def annotate(
    members: Collection[Member], others: Collection[str], load: Load, context: Context
) -> None:
    """A member's key is its path. `others` are the files that are no images.

    The label is the folder's name unless a table or a sidecar gives one.
    """
    unused = dict.fromkeys(others)
    described: dict[str, tuple[Row, Columns]] = {}
    sidecars: dict[str, dict[str, str]] = {}
    for name in others:
        if _TABLE.search(name):
            del unused[name]
            described = _read_table(name, load, context) | described
        elif extension(name) in _SIDECARS:
            sidecars.setdefault(_same(posixpath.splitext(name)[0]), {})[extension(name)] = name

    matched = set()
    taken = {posixpath.splitext(member.key)[0] for member in members} if sidecars else set()
    for member in members:
        folder, _, leaf = member.key.rpartition("/")
        if context.settings.label_column != "none":
            member.label = printable(folder.rpartition("/")[2]) or member.label
        for spelling in (_same(member.key), f"*/{_same(leaf)}") if described else ():
            if spelling in described:
                matched.add(spelling)
                fill(member, *described[spelling], context)
                break
        if sidecars:
            # WebDataset's own rule cuts a name at its first dot. That may be another image's stem.
            short = posixpath.join(folder, leaf.partition(".")[0])
            stems = [short] * (short not in taken) + [posixpath.splitext(member.key)[0], member.key]
            found = {k: v for stem in stems for k, v in sidecars.get(_same(stem), {}).items()}
            for kind in (kind for kind in _SIDECARS if kind in found):
                unused.pop(found[kind], None)
                _apply(member, kind, load(found[kind], byte_limit(found[kind], context)), context)
    context.findings.skipped.update(map(skip_reason, unused))
    if unmatched := len(described) - len(matched):
        context.findings.skipped["metadata rows that match no image"] += unmatched


def _same(path: str) -> str:
    """Equal however a system composes accents."""
    return path if path.isascii() else unicodedata.normalize("NFC", path)


def _apply(member: Member, kind: str, data: bytes | None, context: Context) -> None:
    if data is None:
        oversized(member, context)
        return
    text, settings, said = decode(data).text, context.settings, context.findings.columns
    if kind == ".json":
        try:
            row = rows.parse_json(text)
        except ValueError:
            context.findings.skipped["damaged .json sidecars"] += 1
            return
        row = row if isinstance(row, dict) else {"json": row}
        columns = loose_columns(context, row)
        said |= {role: name for role, name in columns.describe().items() if role not in said}
        fill(member, row, columns, context)
    elif kind == ".cls" and settings.label_column in (None, "cls"):
        member.label, said["label"] = None if text.strip() == "-1" else as_text(text), ".cls files"
    elif kind != ".cls" and settings.text_column in (None, kind[1:]) and as_text(text):
        member.source_text, said["text"] = as_text(text), f"{kind} files"


def _read_table(name: str, load: Load, context: Context) -> dict[str, tuple[Row, Columns]]:
    """By path. A COCO file's rows match a file of that name in any folder."""
    try:
        if (data := load(name, rows.MAX_BYTES)) is None:
            raise NoImages(f"{name} is over {rows.MAX_BYTES >> 30} GiB.")
        try:
            if extension(name) == ".parquet":
                table = _parquet_rows(name, data)
            else:
                table = rows.read_rows(name, data, context.settings.image_column)
        except UsageError as error:
            raise NoImages(str(error)) from None
        columns = choose_columns(context, name, table.names, [row for _, row in table.rows[:200]])
    except NoImages as error:
        context.findings.notes.append(f"Not used: {error}")
        return {}
    context.findings.columns["rows"] = printable(name)
    if table.damaged:
        number, reason = table.damaged[0]
        context.findings.skipped[f"damaged lines of {name}"] += len(table.damaged)
        context.findings.notes.append(f"Line {number} of {name} is {reason}.")
    folder = "*" if table.kind == "COCO" else posixpath.dirname(name)
    return {
        _same(clean_path(posixpath.join(folder, clean_path(path)))): (row, columns)
        for _, row in reversed(table.rows)  # so that the first row of an image stands
        for path in as_list(row.get(columns.image))
        if isinstance(path, str)
    }


def _parquet_rows(name: str, data: bytes) -> rows.Rows:
    try:
        table = pq.ParquetFile(pa.BufferReader(data)).read()
        return rows.Rows("Parquet", table.column_names, list(enumerate(table.to_pylist(), 1)))
    except (pa.ArrowException, OSError, ValueError) as error:
        raise UsageError(f"{name} is damaged ({describe(error)}).") from None
