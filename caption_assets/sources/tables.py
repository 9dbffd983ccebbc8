"""Parquet and Arrow files with images in a column: as structs, as bytes, or as lists of either."""

import contextlib
import itertools
import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from caption_assets.errors import UnreadableImage, describe
from caption_assets.images import looks_like_image
from caption_assets.sources import spill
from caption_assets.sources.archive import rest
from caption_assets.sources.base import Context, Member, too_large
from caption_assets.sources.columns import Row, as_list, choose_columns, fill
from caption_assets.sources.rows import SAMPLE_ROWS, Rows, collect
from caption_assets.sources.streams import DAMAGE, Guarded, Payload

_DAMAGE = (pa.ArrowException, *DAMAGE)
_PIXEL_ROWS = 16  # decoded at a time, as a row group may hold gigabytes


class NamesFiles(Exception):
    """The table holds paths and no pictures, so it is a manifest."""

    def __init__(self, rows: Rows) -> None:
        self.rows = rows


class _Parquet:
    def __init__(self, file: Guarded) -> None:
        self._file = pq.ParquetFile(
            file, buffer_size=8 << 20, pre_buffer=False, page_checksum_verification=True
        )
        self.schema: pa.Schema = self._file.schema_arrow
        self._source = file

    def prefetch(self, without: Collection[str]) -> None:
        """Of a remote file, gets all but these columns' pixels side by side."""
        heavy = tuple(f"{column}." for column in without)
        groups = map(self._file.metadata.row_group, range(self._file.metadata.num_row_groups))
        self._source.prefetch(
            (start, start + chunk.total_compressed_size)
            for group in groups
            for chunk in map(group.column, range(group.num_columns))
            if not f"{chunk.path_in_schema}.".startswith(heavy)
            or chunk.path_in_schema.endswith(".path")
            for start in [chunk.dictionary_page_offset or chunk.data_page_offset]
        )

    def groups(self) -> Iterator[tuple[int, int]]:
        """Each group's block and number of rows."""
        metadata = self._file.metadata
        return ((n, metadata.row_group(n).num_rows) for n in range(metadata.num_row_groups))

    def batches(self, group: int, columns: list[str], rows: int = 1024) -> Iterator[pa.RecordBatch]:
        return self._file.iter_batches(rows, [group], columns, use_threads=False)

    def lengths(self, group: int, column: str) -> list[int | None]:
        """Of a column of lists: from its paths if it has them, which leaves the pixels unread."""
        leaves = (self._file.schema.column(n).path for n in range(len(self._file.schema)))
        paths = [
            leaf for leaf in leaves if leaf.startswith(f"{column}.") and leaf.endswith(".path")
        ]
        batches = self.batches(group, paths[:1] or [column], _PIXEL_ROWS)
        return [n for batch in batches for n in pc.list_value_length(batch[0]).to_pylist()]

    def lacks_bytes(self, column: str) -> bool:
        """By the footer's counts of nulls."""
        metadata = self._file.metadata
        groups = map(metadata.row_group, range(metadata.num_row_groups))
        chunks = [
            chunk
            for group in groups
            for chunk in map(group.column, range(group.num_columns))
            if chunk.path_in_schema.startswith(f"{column}.")
            and chunk.path_in_schema.endswith(".bytes")
        ]
        return bool(chunks) and all(
            chunk.is_stats_set and chunk.statistics.null_count == chunk.num_values
            for chunk in chunks
        )


class _Arrow:
    """A local file is mapped, so that passing over a batch costs nothing."""

    def __init__(self, file: Guarded) -> None:
        self._source = (
            pa.memory_map(file.local_path) if file.local_path else pa.PythonFile(file, "r")
        )
        self._mapped = bool(file.local_path)
        self._open()

    def _open(self) -> None:
        self._source.seek(0)
        if self._source.read(6) == b"ARROW1":
            reader = pa.ipc.open_file(self._source)
            self._rest = map(reader.get_batch, range(reader.num_record_batches))
        else:
            self._source.seek(0)
            self._rest = reader = pa.ipc.open_stream(self._source)
        self.schema, self._at = reader.schema, -1

    def _batch(self, group: int) -> pa.RecordBatch | None:
        if group < self._at:
            self._open()
        while self._at < group:
            self._current, self._at = next(self._rest, None), self._at + 1
        return self._current

    def groups(self) -> Iterator[tuple[int, int]]:
        for group in itertools.count():
            if (batch := self._batch(group)) is None:
                return
            yield group if self._mapped else 0, len(batch)

    def batches(self, group: int, columns: list[str], rows: int = 1024) -> Iterator[pa.RecordBatch]:
        if (batch := self._batch(group)) is None:
            raise EOFError("it is cut short")
        batch = batch.select(columns)
        batch.validate(full=True)  # bad offsets would otherwise be read as memory addresses
        return (batch.slice(start, rows) for start in range(0, len(batch), rows))

    def lengths(self, group: int, column: str) -> list[int | None]:
        return [
            n for b in self.batches(group, [column]) for n in pc.list_value_length(b[0]).to_pylist()
        ]


def _open(file: Guarded) -> _Parquet | _Arrow:
    file.seek(0)
    return _Parquet(file) if file.read(4) == b"PAR1" else _Arrow(file)


def list_table(file: Guarded, name: str, context: Context) -> Iterator[Member]:
    """Raises `NamesFiles` for a manifest."""
    try:
        yield from _list(_open(file), name, context)
    except _DAMAGE as error:
        yield rest(describe(error))


def _list(table: _Parquet | _Arrow, name: str, context: Context) -> Iterator[Member]:
    schema = table.schema
    if (first := next((n for n, (_, rows) in enumerate(table.groups()) if rows), None)) is None:
        return
    heavy = [field.name for field in schema if _has_bytes(field.type)]
    light = [column for column in schema.names if column not in heavy]
    features = _features(schema) or context.features
    classes = {column: names for column in light if (names := _class_names(features.get(column)))}
    pictures = [column for column in heavy if _holds_pictures(table, first, column, features)]

    def rows_of(group: int, count: int) -> Iterator[Row]:
        if not light:
            yield from [{}] * count
        for batch in table.batches(group, light) if light else ():
            for row in batch.to_pylist():
                yield row | {key: _named(row[key], classes[key]) for key in classes}

    def rows_with_paths(group: int, count: int) -> Iterator[Row]:
        values = _values(table, group, columns.image)
        for row, value in zip(rows_of(group, count), values, strict=True):
            yield {**row, columns.image: [item and item["path"] for item in as_list(value.as_py())]}

    sample = list(itertools.islice(rows_of(first, 0), SAMPLE_ROWS))
    columns = choose_columns(context, name, schema.names, sample, pictures, classes)
    if isinstance(table, _Parquet):
        table.prefetch(without=heavy)
    if columns.image in light:
        raise NamesFiles(_manifest_rows(table, light, rows_of))
    if _names_files(table, first, columns.image):
        raise NamesFiles(_manifest_rows(table, [*light, columns.image], rows_with_paths))

    listed, start = _is_list(schema.field(columns.image).type), 0
    for group, (block, count) in enumerate(table.groups()):
        try:
            rows = list(rows_of(group, count))
            lengths = table.lengths(group, columns.image) if listed else [1] * count
            found = list(enumerate(zip(rows, lengths, strict=True)))
        except _DAMAGE as error:
            found = []
            yield rest(f"rows {start:,} to {start + count - 1:,}: {describe(error)}")
        for index, (row, length) in found:
            for item in range(length or 1):
                place = json.dumps([columns.image, group, index, item]).encode()
                key = f"{start + index}/{item}" if listed else str(start + index)
                yield fill(Member(key, place, block=block), row, columns, context)
        start += count


def _manifest_rows(
    table: _Parquet | _Arrow, names: list[str], rows_of: Callable[[int, int], Iterator[Row]]
) -> Rows:
    """All rows, numbered from 0. A large table is read as they are used, so keep its file open."""
    counts = [count for _, count in table.groups()]
    large = sum(counts) > spill.MEMORY_ROWS
    for group in range(len(counts)) if large else ():  # damage must show before any row is used
        for batch in table.batches(group, names):
            batch.validate(full=True)

    def parse() -> Iterator[tuple[int, Row]]:
        return enumerate(row for n, count in enumerate(counts) for row in rows_of(n, count))

    return Rows("Parquet", names, collect(parse, large))


def _names_files(table: _Parquet | _Arrow, group: int, column: str) -> bool:
    """Whether its structs hold only paths, whose files must be watched as a manifest's are."""
    if not isinstance(table, _Parquet) or not table.lacks_bytes(column):
        return False
    return any(isinstance(_payload(value, 0, 0), str) for value in _values(table, group, column))


def read_table(file: Guarded, places: Sequence[Any], max_bytes: int) -> Iterator[Payload]:
    table = _open(file)
    for (column, group), wanted in itertools.groupby(places, lambda place: place[:2]):
        values, at, value, damage = _values(table, group, column), -1, None, None
        for _, _, index, item in wanted:
            try:
                while at < index and damage is None:
                    value, at = next(values), at + 1
            except (StopIteration, *_DAMAGE) as error:
                damage = UnreadableImage(f"the container is damaged here ({describe(error)})")
            yield damage or _payload(value, item, max_bytes)


def _values(table: _Parquet | _Arrow, group: int, column: str) -> Iterator[pa.Scalar]:
    for batch in table.batches(group, [column], _PIXEL_ROWS):
        yield from batch[0]


def _payload(value: Any, item: int, max_bytes: int) -> Payload:
    if _is_list(value.type):
        value = value[item] if value.is_valid and item < len(value) else None
    picture = None if value is None else value.as_py()
    if isinstance(picture, dict):
        picture = picture.get("bytes") or picture.get("path")
    if isinstance(picture, bytes) and len(picture) > max_bytes:
        return UnreadableImage(too_large(len(picture), max_bytes))
    return picture if isinstance(picture, bytes | str) else UnreadableImage("the row has no image")


def _is_list(kind: pa.DataType) -> bool:
    return (
        pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
    )


def _has_bytes(kind: pa.DataType) -> bool:
    if kind.num_fields:
        return any(_has_bytes(kind.field(n).type) for n in range(kind.num_fields))
    return kind in (pa.binary(), pa.large_binary(), pa.binary_view())


def _holds_pictures(table: _Parquet | _Arrow, group: int, column: str, features: Mapping) -> bool:
    if column in features and '"_type": "Value"' not in (feature := json.dumps(features[column])):
        return '"_type": "Image"' in feature  # audio and video are stored alike
    with contextlib.suppress(*_DAMAGE):
        values = itertools.islice(_values(table, group, column), _PIXEL_ROWS)
        payloads = [p for value in values if isinstance(p := _payload(value, 0, 1 << 62), bytes)]
        return not payloads or any(map(looks_like_image, payloads))
    return True


def _features(schema: pa.Schema) -> dict[str, Any]:
    """What `datasets` noted of the columns."""
    try:
        return dict(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    except (TypeError, KeyError, ValueError):
        return {}


def _class_names(feature: Any) -> list[str] | None:
    feature = next(iter(as_list(feature)), None)
    if not isinstance(feature, dict):
        return None
    if feature.get("_type") == "ClassLabel" and isinstance(feature.get("names"), list):
        return feature["names"]
    return _class_names(feature.get("feature"))


def _named(value: Any, names: list[str]) -> Any:
    """-1, which marks an unlabelled row, is no class."""
    if isinstance(value, list):
        return [_named(item, names) for item in value]
    if isinstance(value, int):
        return names[value] if 0 <= value < len(names) else None
    return value
