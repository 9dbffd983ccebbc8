"""WebDataset and other tar archives, plain or compressed, and tars within them, as ImageNet's."""

import posixpath
import re
import tarfile
from typing import Any

from caption_assets.errors import describe
from caption_assets.sources import rows
from caption_assets.sources.archive import Archive, rest
from caption_assets.sources.base import Context, Member, extension
from caption_assets.sources.streams import DAMAGE, Guarded, Stream

_HEADER_BYTES = 1 << 20  # long names and extended headers are read whole


def list_tar(file: Guarded, name: str, context: Context) -> list[Member]:
    synset = re.search(r"(?:^|/)(n\d{8})\.[^/]+$", name)
    stream, archive = Stream(file, rows.MAX_BYTES), Archive(context, synset[1] if synset else None)
    faults: list[str] = []
    try:
        _walk(stream, "", archive, faults, context)
        while stream.compressed and stream.read(1 << 20):  # to its checksum
            pass
    except (tarfile.TarError, RecursionError, *DAMAGE) as error:
        faults.append(describe(error))
    for member in (members := archive.finish()):
        member.block = 0 if stream.compressed else None
    return members + [rest(fault) for fault in faults[:1]]


def _walk(
    stream: Stream, prefix: str, archive: Archive, faults: list[str], context: Context
) -> None:
    closed = False  # whether the last block was the zeros that end an archive

    class Header(tarfile.TarInfo):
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
    tar = tarfile.TarFile(fileobj=stream, tarinfo=Header, ignore_zeros=True)  # type: ignore[arg-type]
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
                _walk(stream, f"{posixpath.splitext(entry.name)[0]}/", archive, faults, context)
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
