"""TFRecord files of `tf.train.Example`, plain or gzip, without TensorFlow."""

import json
import struct
from collections.abc import Iterator
from typing import Any

import google_crc32c

from caption_assets.errors import describe
from caption_assets.images import looks_like_image
from caption_assets.sources.archive import rest
from caption_assets.sources.base import Context, Member, too_large
from caption_assets.sources.columns import Columns, choose_columns, fill
from caption_assets.sources.streams import DAMAGE, Guarded, Stream

_BYTES, _FLOATS, _INTEGERS = 1, 2, 3  # the fields of a Feature
Span = tuple[int, int]  # from, to


def checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def list_tfrecord(file: Guarded, name: str, context: Context) -> Iterator[Member]:
    limit = context.max_bytes + context.settings.max_record_bytes
    stream, columns, number = Stream(file, max(limit, 1 << 20)), None, 0
    block = 0 if stream.compressed else None
    try:
        while head := stream.read(12):
            if checksum(head[:8]) != head[8:]:
                raise ValueError(f"record {number} has a bad header")
            [size], start = struct.unpack("<Q", head[:8]), stream.tell()
            found = [Member(str(number), error=too_large(size, context.max_bytes))]
            if size <= limit:
                data, crc = stream.read(size), stream.read(4)
                if len(crc) < 4:
                    raise EOFError(f"it is cut short in record {number}")
                try:
                    if crc != checksum(data):
                        raise ValueError("its checksum is wrong")
                    features = parse_example(data)
                except (ValueError, struct.error) as error:
                    found[0].error = f"the record is damaged ({error})"
                else:
                    columns = columns or _choose(context, name, data, features)
                    found = _members(number, start, data, features, columns, context)
            stream.seek(start + size + 4)
            for member in found:
                member.block = block
                yield member
            number += 1
    except DAMAGE as error:
        yield rest(describe(error))


def _choose(context: Context, name: str, data: bytes, features: dict[str, list[Any]]) -> Columns:
    pictures = [
        key
        for key, values in features.items()
        if values and isinstance(values[0], tuple) and looks_like_image(data[slice(*values[0])])
    ]
    usual = [key for key in features if key == "image/encoded"]  # beside it, others are masks
    named = [key for key in features if key in ("image", "image_raw")]  # if this one is damaged
    return choose_columns(context, name, list(features), [], usual or pictures or named)


def _members(
    number: int,
    start: int,
    data: bytes,
    features: dict[str, list[Any]],
    columns: Columns,
    context: Context,
) -> list[Member]:
    row = {}
    for key, values in features.items():
        if key != columns.image:
            values = [_text(data[slice(*v)]) if isinstance(v, tuple) else v for v in values]
            row[key] = values[0] if len(values) == 1 else values
    spans = [value for value in features.get(columns.image, []) if isinstance(value, tuple)]
    members = [
        Member(
            f"{number}/{n}" if len(spans) > 1 else str(number),
            json.dumps([start + a, b - a]).encode(),
        )
        for n, (a, b) in enumerate(spans)
    ]
    members = members or [Member(str(number), error=f"the record has no {columns.image}")]
    return [fill(member, row, columns, context) for member in members]


def _text(data: bytes) -> str | bytes:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data


def parse_example(data: bytes) -> dict[str, list[Any]]:
    """Numbers, and for bytes where they lie, so that an image is later read with no parsing."""
    features: dict[str, list[Any]] = {}
    for whole in _spans(data, (0, len(data)), 1):
        for entry in _spans(data, whole, 1):
            name = b"".join(data[slice(*span)] for span in _spans(data, entry, 1)).decode()
            values = features[name] = []
            for feature in _spans(data, entry, 2):
                for kind, items in _fields(data, feature):
                    if isinstance(items, tuple):
                        values += [
                            v for _, item in _fields(data, items) for v in _values(data, kind, item)
                        ]
    return features


def _values(data: bytes, kind: int, item: int | Span) -> Iterator[Any]:
    """Numbers come one to a field, or packed."""
    if isinstance(item, int):
        yield _signed(item)
    elif kind == _BYTES:
        yield item
    elif kind == _FLOATS:
        yield from (value for [value] in struct.iter_unpack("<f", data[slice(*item)]))
    elif kind == _INTEGERS:
        position, end = item
        while position < end:
            value, position = _varint(data, position, end)
            yield _signed(value)


def _spans(data: bytes, within: Span, number: int) -> Iterator[Span]:
    return (v for field, v in _fields(data, within) if field == number and isinstance(v, tuple))


def _fields(data: bytes, within: Span) -> Iterator[tuple[int, int | Span]]:
    """Protocol Buffers' wire format."""
    position, end = within
    while position < end:
        tag, position = _varint(data, position, end)
        if (wire := tag & 7) not in (0, 1, 2, 5):
            raise ValueError("it is no tf.train.Example")
        value, position = (
            _varint(data, position, end) if wire in (0, 2) else ({1: 8, 5: 4}[wire], position)
        )
        if wire == 0:
            yield tag >> 3, value
            continue
        if position + value > end:
            raise ValueError("it is no tf.train.Example")
        yield tag >> 3, (position, position + value)
        position += value


def _varint(data: bytes, position: int, end: int) -> tuple[int, int]:
    value = 0
    for index in range(position, min(end, position + 10)):
        value |= (data[index] & 0x7F) << 7 * (index - position)
        if data[index] < 0x80:
            return value, index + 1
    raise ValueError("it is no tf.train.Example")


def _signed(value: int) -> int:
    return value - (1 << 64) if value >> 63 else value
