"""Zip archives. A member is read from its own header, so no shard parses the directory again."""

import contextlib
import struct
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from caption_assets.errors import UnreadableImage, describe
from caption_assets.sources.archive import Archive, rest
from caption_assets.sources.base import Context, Member, too_large
from caption_assets.sources.streams import DAMAGE, Guarded, Payload

_HEADER = struct.Struct("<4s2xHH4xIIIHH")
_MARK, _DESCRIPTOR = b"PK\x03\x04", b"PK\x07\x08"
_ENCRYPTED, _SIZES_FOLLOW, _UTF8 = 0x1, 0x8, 0x800
_STEP = 1 << 16


class Place(NamedTuple):
    offset: int
    packed: int
    size: int
    crc: int


def list_zip(file: Guarded, name: str, context: Context) -> list[Member]:
    archive, lost = Archive(context), []
    try:
        with zipfile.ZipFile(file) as directory:
            entries = [
                (
                    _name(e.orig_filename, e.flag_bits),
                    Place(e.header_offset, e.compress_size, e.file_size, e.CRC),
                )
                for e in sorted(directory.infolist(), key=lambda entry: entry.header_offset)
            ]
    except (zipfile.BadZipFile, NotImplementedError, *DAMAGE) as error:
        entries, lost = [], [rest(f"its directory cannot be read ({error})")]
        with contextlib.suppress(*DAMAGE):
            for entry in _salvage(file):
                entries.append(entry)

    def load(place: Place) -> bytes:
        if isinstance(data := _read(file, place, place.size), bytes):
            return data
        context.findings.skipped["damaged text files"] += 1
        return b""

    for path, place in entries:
        if not path.endswith("/"):
            archive.add(path, place.size, place, lambda place=place: load(place))  # type: ignore[misc]
    return archive.finish() + lost


def read_zip(file: Guarded, places: Sequence[Any], max_bytes: int) -> Iterator[Payload]:
    return (_read(file, Place(*place), max_bytes) for place in places)


def _name(name: str, flags: int) -> str:
    if not flags & _UTF8:
        with contextlib.suppress(UnicodeError):  # macOS and Linux write UTF-8 and do not say so
            name = name.encode("cp437").decode()
    return name.replace("\\", "/")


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


def _salvage(file: Guarded) -> Iterator[tuple[str, Place]]:
    """The directory is at the end, so a cut archive is walked from header to header."""
    offset = file.seek(0)
    while (head := file.read(_HEADER.size)).startswith(_MARK):
        _, flags, method, crc, packed, size, name_size, extra_size = _HEADER.unpack(head)
        name = file.read(name_size).decode("utf-8" if flags & _UTF8 else "cp437")
        extra, start = file.read(extra_size), file.tell()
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
        yield _name(name, flags), Place(offset, packed, size, crc)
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
