"""Tar and zip archives: plain or compressed, WebDataset's, and tars within a tar, as ImageNet's."""

import contextlib
import functools
import json
import posixpath
import re
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from caption_assets.errors import UnreadableImage, describe
from caption_assets.sources import rows
from caption_assets.sources.base import (
    CLUTTER,
    JOIN_ZIP,
    Context,
    Member,
    extension,
    is_clutter,
    is_image,
    printable,
    too_large,
)
from caption_assets.sources.companions import (
    MASK_BYTES,
    annotate,
    byte_limit,
    is_always_read,
    is_companion,
    sample_group,
)
from caption_assets.sources.streams import DAMAGE, Guarded, Payload, Stream


def decode_name(name: bytes, context: Context, otherwise: str = "utf-8") -> str:
    """In the source's `encoding`, else as UTF-8, else as its format's standard has it.

    Nothing is guessed: names are too short for that, and an image's id is a hash of its key.
    """
    if name.isascii():
        return name.decode()
    chosen, utf8 = _decoded(name, context.settings.encoding), _decoded(name, "utf-8")
    if chosen and utf8 and chosen != utf8:
        context.findings.note(
            f"Names in an archive were read as {context.settings.encoding}, but some may be UTF-8. "
            "If keys or labels look wrong, make that archive a source without `encoding`.",
        )
    if text := chosen or utf8:
        return text
    context.findings.note(
        "Names in an archive are not UTF-8, so keys and labels may be garbled. Give their encoding "
        "with --encoding or the source's `encoding` key, such as gbk, cp932 (Shift-JIS) or cp866.",
    )
    return name.decode(otherwise, errors="surrogateescape")


def _decoded(name: bytes, encoding: str | None) -> str | None:
    with contextlib.suppress(UnicodeError):
        if encoding and "/".encode(encoding) == b"/":  # UTF-16 is meant for text files only
            return name.decode(encoding)
    return None


class Archive:
    def __init__(self, context: Context, label: str | None = None) -> None:
        self._label = label  # for members that get no other
        self._finished: list[Member] = []
        self._images: dict[str, Member] = {}
        self._context = context
        self._others: dict[str, bytes | None] = {}
        self._samples: dict[str, bytes] = {}  # of what may be masks, by group

    def add(self, name: str, size: int, place: Any, load: Callable[[], bytes]) -> Member | None:
        """`place` is what the reader needs to find it again. A name is never used as a path."""
        if printable(name) != name:  # a tar's, with bytes that are not UTF-8
            name = decode_name(name.encode(errors="surrogateescape"), self._context)
        name = posixpath.normpath(f"/{name}").lstrip("/")
        if name in self._images or (name in self._others and is_always_read(name)):
            self.finish()  # archives were joined, and each has its own sidecars
        if any(map(is_clutter, name.split("/"))):
            self._context.findings.skipped[CLUTTER] += 1
        elif is_image(name):
            self._images[name] = Member(name, json.dumps(place).encode(), label=self._label)
            group = None if self._context.plain else sample_group(name)
            if group and group not in self._samples:
                self._samples[group] = load() if size <= MASK_BYTES else b""
            return self._images[name]
        else:
            wanted = is_companion(name) and size <= byte_limit(name, self._context)
            self._others[name] = load() if wanted else None
        return None

    def finish(self) -> list[Member]:
        members, others = list(self._images.values()), self._others

        def load(name: str, limit: int) -> bytes | None:
            data = others[name] if name in others else self._samples[sample_group(name) or ""]
            return None if data is None or len(data) > limit else data

        annotate(members, others, load, self._context)
        self._finished += members
        self._images, self._others, self._samples = {}, {}, {}
        return self._finished


def rest(reason: str) -> Member:
    """Stands for whatever a damaged container has lost."""
    return Member("", error=f"the container is damaged, and images may be lost: {reason}")


_HEADER_BYTES = 1 << 20  # long names and extended headers are read whole


def list_tar(file: Guarded, name: str, context: Context) -> list[Member]:
    synset = re.search(r"(?:^|/)(n\d{8})\.[^/]+$", name)
    stream, archive = Stream(file, rows.MAX_BYTES), Archive(context, synset[1] if synset else None)
    faults: list[str] = []
    try:
        _walk_tar(stream, "", archive, faults, context)
        while stream.compressed and stream.read(1 << 20):  # to its checksum
            pass
    except (tarfile.TarError, RecursionError, *DAMAGE) as error:
        faults.append(describe(error))
    for member in (members := archive.finish()):
        member.block = 0 if stream.compressed else None
    return members + [rest(fault) for fault in faults[:1]]


def _walk_tar(
    stream: Stream, prefix: str, archive: Archive, faults: list[str], context: Context
) -> None:
    closed = False  # whether the last block was the zeros that end an archive

    class TarHeader(tarfile.TarInfo):
        """Notes the damage that tarfile passes over in silence."""

        @classmethod
        def fromtarfile(cls, tar: tarfile.TarFile) -> Any:
            nonlocal closed
            try:
                header = super().fromtarfile(tar)
            except tarfile.HeaderError as error:
                kind = type(error).__name__
                closed = kind == "EOFHeaderError" or (closed and kind == "EmptyHeaderError")
                if kind == "InvalidHeaderError" and not faults:
                    faults.append(f"a bad header at byte {tar.offset:,}")
                raise
            closed = False
            return header

        def _proc_member(self, tar: tarfile.TarFile) -> Any:
            whole = self.type in (b"L", b"K", b"x", b"X", b"g")
            if self.size < 0 or (whole and self.size > _HEADER_BYTES):
                raise ValueError(f"a header claims {self.size:,} bytes")
            return super()._proc_member(tar)  # type: ignore[misc]

    # With ignore_zeros, it reads on after a bad header, and through archives that were joined.
    tar = tarfile.TarFile(fileobj=stream, tarinfo=TarHeader, ignore_zeros=True)  # type: ignore[arg-type]
    spans: dict[str, tuple[int, int]] = {}
    while (entry := tar.next()) is not None:
        tar.members.clear()  # type: ignore[attr-defined]
        if entry.size < 0 or tar.offset <= entry.offset:
            raise ValueError(f"a header claims {entry.size:,} bytes")
        span = (entry.offset_data, entry.size)
        if entry.islnk() and entry.linkname in spans:  # how tar stores a second copy
            span = spans[entry.linkname]
        elif not entry.isfile():
            if not entry.isdir():
                context.findings.skipped["links and devices in archives"] += 1
            continue
        spans[entry.name] = span
        if extension(entry.name) == ".tar" and not prefix and entry.isfile():
            outer, stream.end = stream.end, entry.offset_data + entry.size
            try:
                _walk_tar(stream, f"{posixpath.splitext(entry.name)[0]}/", archive, faults, context)
            except tarfile.TarError as error:
                faults.append(f"{entry.name}: {error}")
            stream.end = outer
            continue
        member = archive.add(prefix + entry.name, span[1], span, lambda s=span: _load(stream, *s))  # type: ignore[misc]
        if member and entry.sparse is not None:
            member.error = "it is stored as a sparse file; pack the archive without --sparse"
    if not closed:
        faults.append("it is cut short")


def _load(stream: Stream, offset: int, size: int) -> bytes:
    stream.seek(offset)
    if len(data := stream.read(size)) < size:
        raise EOFError("it is cut short")
    return data


_HEADER = struct.Struct("<4s2xHH4xIIIHH")
_MARK, _DESCRIPTOR, _END = b"PK\x03\x04", b"PK\x07\x08", b"PK\x05\x06"
_END_BYTES, _UNICODE_PATH = 22 + 0xFFFF, 0x7075  # the end record with its comment; an extra field
_ENCRYPTED, _SIZES_FOLLOW, _UTF8 = 0x1, 0x8, 0x800
_STEP = 1 << 16


class ZipPlace(NamedTuple):
    offset: int
    packed: int
    size: int
    crc: int


class ZipHeader(NamedTuple):
    name: bytes
    flags: int
    extra: bytes
    place: ZipPlace
    part: int = 0  # of a split zip


def list_zip(file: Guarded, name: str, context: Context) -> list[Member]:
    archive, lost, last_part = Archive(context), [], _last_part(file)
    try:
        headers = _zip_directory(file)
    except (zipfile.BadZipFile, NotImplementedError, *DAMAGE) as error:
        if last_part:
            return [Member("", error=f"it is the last part of a split zip; {JOIN_ZIP}")]
        headers, lost = [], [rest(f"its directory cannot be read ({error})")]
        with contextlib.suppress(*DAMAGE):
            for header in _salvage_zip(file):
                headers.append(header)

    def load(place: ZipPlace) -> bytes:
        if isinstance(data := _read_zip_member(file, place, place.size), bytes):
            return data
        reason = "text files in other parts of a split zip" if last_part else "damaged text files"
        context.findings.skipped[reason] += 1
        return b""

    for header in headers:
        path, place = _zip_name(header, context).replace("\\", "/"), header.place
        if not path.endswith("/"):
            member = archive.add(path, place.size, place, functools.partial(load, place))
            if member and header.part < last_part and not _begins_here(file, header):
                member.error = f"it is in another part of a split zip; {JOIN_ZIP}"
    return archive.finish() + lost


def read_zip(file: Guarded, places: Sequence[Any], max_bytes: int) -> Iterator[Payload]:
    return (_read_zip_member(file, ZipPlace(*place), max_bytes) for place in places)


def _last_part(file: Guarded) -> int:
    """0 unless this file ends a split zip. Only the members that begin in it can be read."""
    file.seek(max(0, file.size - _END_BYTES))
    _, found, end = file.read().rpartition(_END)
    if not found or len(end) != 18 + int.from_bytes(end[16:18], "little"):
        return 0
    return int.from_bytes(end[:2], "little") % 0xFFFF  # some Zip64 writers fill every field


def _begins_here(file: Guarded, header: ZipHeader) -> bool:
    """Some writers number the one part of a whole zip wrongly."""
    file.seek(max(0, header.place.offset + _HEADER.size))
    return file.read(len(header.name)) == header.name


def _zip_directory(file: Guarded) -> list[ZipHeader]:
    with zipfile.ZipFile(file) as directory:
        return [
            ZipHeader(
                e.orig_filename.encode("utf-8" if e.flag_bits & _UTF8 else "cp437"),
                e.flag_bits,
                e.extra,
                ZipPlace(e.header_offset, e.compress_size, e.file_size, e.CRC),
                e.volume,
            )
            for e in sorted(directory.infolist(), key=lambda entry: entry.header_offset)
        ]


def _zip_name(header: ZipHeader, context: Context) -> str:
    with contextlib.suppress(UnicodeError):
        if header.flags & _UTF8:
            return header.name.decode()
        if (name := _unicode_path(header)) != header.name and context.may(
            "take a zip's Unicode names"
        ):
            return name.decode()
    return decode_name(header.name, context, "cp437")  # macOS and Linux write UTF-8, unflagged


def _unicode_path(header: ZipHeader) -> bytes:
    """The UTF-8 name that Info-ZIP and WinRAR add, unless the member was renamed since."""
    extra, start = header.extra, b"\x01" + zlib.crc32(header.name).to_bytes(4, "little")
    while len(extra) >= 4:
        kind, size = struct.unpack_from("<HH", extra)
        field, extra = extra[4 : 4 + size], extra[4 + size :]
        if kind == _UNICODE_PATH and field.startswith(start):
            return field.removeprefix(start) or header.name
    return header.name


def _read_zip_member(file: Guarded, place: ZipPlace, max_bytes: int) -> Payload:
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


def _salvage_zip(file: Guarded) -> Iterator[ZipHeader]:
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
        yield ZipHeader(name, flags, extra, ZipPlace(offset, packed, size, crc))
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
