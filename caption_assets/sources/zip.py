"""Zip archives. A member is read from its own header, so no shard parses the directory again."""

import contextlib
import functools
import struct
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from caption_assets.errors import UnreadableImage, describe
from caption_assets.sources.archive import Archive, decode_name, rest
from caption_assets.sources.base import JOIN_ZIP, Context, Member, too_large
from caption_assets.sources.streams import DAMAGE, Guarded, Payload

_HEADER = struct.Struct("<4s2xHH4xIIIHH")
_MARK, _DESCRIPTOR, _END = b"PK\x03\x04", b"PK\x07\x08", b"PK\x05\x06"
_END_BYTES, _UNICODE_PATH = 22 + 0xFFFF, 0x7075  # the end record with its comment; an extra field
_ENCRYPTED, _SIZES_FOLLOW, _UTF8 = 0x1, 0x8, 0x800
_STEP = 1 << 16


class Place(NamedTuple):
    offset: int
    packed: int
    size: int
    crc: int


class Header(NamedTuple):
    name: bytes
    flags: int
    extra: bytes
    place: Place
    part: int = 0  # of a split zip


def list_zip(file: Guarded, name: str, context: Context) -> list[Member]:
    archive, lost, last_part = Archive(context), [], _last_part(file)
    try:
        headers = _directory(file)
    except (zipfile.BadZipFile, NotImplementedError, *DAMAGE) as error:
        if last_part:
            return [Member("", error=f"it is the last part of a split zip; {JOIN_ZIP}")]
        headers, lost = [], [rest(f"its directory cannot be read ({error})")]
        with contextlib.suppress(*DAMAGE):
            for header in _salvage(file):
                headers.append(header)

    def load(place: Place) -> bytes:
        if isinstance(data := _read(file, place, place.size), bytes):
            return data
        reason = "text files in other parts of a split zip" if last_part else "damaged text files"
        context.findings.skipped[reason] += 1
        return b""

    for header in headers:
        path, place = _name(header, context).replace("\\", "/"), header.place
        if not path.endswith("/"):
            member = archive.add(path, place.size, place, functools.partial(load, place))
            if member and header.part < last_part and not _begins_here(file, header):
                member.error = f"it is in another part of a split zip; {JOIN_ZIP}"
    return archive.finish() + lost


def read_zip(file: Guarded, places: Sequence[Any], max_bytes: int) -> Iterator[Payload]:
    return (_read(file, Place(*place), max_bytes) for place in places)


def _last_part(file: Guarded) -> int:
    """0 unless this file ends a split zip. Only the members that begin in it can be read."""
    file.seek(max(0, file.size - _END_BYTES))
    _, found, end = file.read().rpartition(_END)
    if not found or len(end) != 18 + int.from_bytes(end[16:18], "little"):
        return 0
    return int.from_bytes(end[:2], "little") % 0xFFFF  # some Zip64 writers fill every field


def _begins_here(file: Guarded, header: Header) -> bool:
    """Some writers number the one part of a whole zip wrongly."""
    file.seek(max(0, header.place.offset + _HEADER.size))
    return file.read(len(header.name)) == header.name


def _directory(file: Guarded) -> list[Header]:
    with zipfile.ZipFile(file) as directory:
        return [
            Header(
                e.orig_filename.encode("utf-8" if e.flag_bits & _UTF8 else "cp437"),
                e.flag_bits,
                e.extra,
                Place(e.header_offset, e.compress_size, e.file_size, e.CRC),
                e.volume,
            )
            for e in sorted(directory.infolist(), key=lambda entry: entry.header_offset)
        ]


def _name(header: Header, context: Context) -> str:
    with contextlib.suppress(UnicodeError):
        if header.flags & _UTF8:
            return header.name.decode()
        if (name := _unicode_path(header)) != header.name and context.may(
            "take a zip's Unicode names"
        ):
            return name.decode()
    return decode_name(header.name, context, "cp437")  # macOS and Linux write UTF-8, unflagged


def _unicode_path(header: Header) -> bytes:
    """The UTF-8 name that Info-ZIP and WinRAR add, unless the member was renamed since."""
    extra, start = header.extra, b"\x01" + zlib.crc32(header.name).to_bytes(4, "little")
    while len(extra) >= 4:
        kind, size = struct.unpack_from("<HH", extra)
        field, extra = extra[4 : 4 + size], extra[4 + size :]
        if kind == _UNICODE_PATH and field.startswith(start):
            return field.removeprefix(start) or header.name
    return header.name


def _read(file: Guarded, place: Place, max_bytes: int) -> Payload:
    if max(place.size, place.packed // 2 - 1024) > max_bytes:
        return UnreadableImage(too_large(max(place.size, place.packed), max_bytes))
    try:
        file.seek(place.offset)
        mark, flags, method, _, _, _, name, extra = _HEADER.unpack(file.read(_HEADER.size))
        if mark != _MARK:
            raise ValueError("a bad header")
        if flags & _ENCRYPTED or method not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            how = "encrypted" if flags & _ENCRYPTED else f"packed by method {method}"
            return UnreadableImage(f"it is {how}; unpack the archive, and give the folder")
        file.seek(name + extra, 1)
        data = file.read(place.packed)
        if method == zipfile.ZIP_DEFLATED:
            data = zlib.decompressobj(-15).decompress(data, place.size + 1)
        if (len(data), zlib.crc32(data)) != (place.size, place.crc):
            raise ValueError("its checksum is wrong")
    except DAMAGE as error:
        return UnreadableImage(f"the container is damaged within this image ({describe(error)})")
    return data


def _salvage(file: Guarded) -> Iterator[Header]:
    """The directory is at the end, so a cut archive is walked from header to header."""
    offset = file.seek(0)
    while (head := file.read(_HEADER.size)).startswith(_MARK):
        _, flags, method, crc, packed, size, name_size, extra_size = _HEADER.unpack(head)
        name, extra, start = file.read(name_size), file.read(extra_size), file.tell()
        wide = extra.startswith(b"\x01\x00")  # Zip64
        if flags & _SIZES_FOLLOW:
            packed = _deflated_size(file) if method == zipfile.ZIP_DEFLATED else _stored_size(file)
            file.seek(start + packed)
            if file.read(4) != _DESCRIPTOR:  # that mark is optional
                file.seek(-4, 1)
            layout = struct.Struct("<IQQ" if wide else "<III")
            crc, _, size = layout.unpack(file.read(layout.size))
        else:
            if wide and packed == 0xFFFFFFFF:
                size, packed = struct.unpack_from("<QQ", extra, 4)
            file.seek(start + packed)
        yield Header(name, flags, extra, Place(offset, packed, size, crc))
        offset = file.tell()


def _deflated_size(file: Guarded) -> int:
    start, inflater = file.tell(), zlib.decompressobj(-15)
    while not inflater.eof:
        if not (data := file.read(_STEP)):
            raise EOFError
        inflater.decompress(data)  # deflate grows a step by about 1,000 times at most
    return file.tell() - len(inflater.unused_data) - start


def _stored_size(file: Guarded) -> int:
    """Up to the descriptor that gives that very size."""
    start = position = file.tell()
    while len(data := file.read(_STEP + 12)) >= 12:
        found = -1
        while 0 <= (found := data.find(_DESCRIPTOR, found + 1)) <= len(data) - 12:
            if struct.unpack_from("<I", data, found + 8)[0] == position + found - start:
                return position + found - start
        position = file.seek(position + _STEP)
    raise EOFError
