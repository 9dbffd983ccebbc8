"""A container's bytes, decompressed if need be, with I/O errors told apart from damage."""

import bz2
import gzip
import io
import lzma
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, BinaryIO

import pyarrow as pa

from caption_assets.errors import UnreadableImage, describe
from caption_assets.sources.base import too_large
from caption_assets.sources.ranges import RangeFile

# What decoders raise on bad bytes. The file's own errors become `ReadFault` before they get here.
DAMAGE = (OSError, EOFError, ValueError, OverflowError, struct.error, zlib.error, lzma.LZMAError)
_CODECS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b\x08": lambda file: gzip.GzipFile(fileobj=file),
    b"BZh": bz2.BZ2File,
    b"\xfd7zXZ\0": lzma.LZMAFile,
    b"\x28\xb5\x2f\xfd": lambda file: pa.CompressedInputStream(pa.PythonFile(file, "r"), "zstd"),
}
_STEP = 1 << 20

Payload = bytes | UnreadableImage | str  # an image, why there is none, or the path of its file


class ReadFault(Exception):
    """The disk or the network failed, so trying again may help."""


class Guarded(io.RawIOBase):
    def __init__(
        self, file: BinaryIO | RangeFile, size: int, local_path: str | None = None
    ) -> None:
        self.size = size
        self.local_path = local_path
        self._file = file
        self._position = 0

    def close(self) -> None:
        """Readers that wrap it come and go; the file is its opener's to close."""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = 0) -> int:
        position = offset + (0, self._position, self.size)[whence]
        if position < 0:
            raise OSError("an offset lies before the file's start")
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        left = max(0, self.size - self._position)
        if (size := left if size is None or size < 0 else min(size, left)) == 0:
            return b""
        with _faults():
            self._file.seek(self._position)
            data = self._file.read(size)
        self._position += len(data)
        return data

    def prefetch(self, ranges: Iterable[tuple[int, int]]) -> None:
        """Of a remote file, gets these half-open ranges side by side, for the reads to come."""
        if isinstance(self._file, RangeFile):
            ranges = list(ranges)  # an error in working them out is no fault of the network
            with _faults():
                self._file.prefetch(ranges)


@contextmanager
def _faults() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # each remote file system has its own
        raise ReadFault(describe(error)) from error


class Stream:
    """Seeks forward in a compressed file by reading on. No one read exceeds `limit` bytes."""

    _reader: Any

    def __init__(self, file: Guarded, limit: int) -> None:
        file.seek(0)
        head = file.read(6)
        self._codec = next(
            (open for magic, open in _CODECS.items() if head.startswith(magic)), None
        )
        self.compressed = self._codec is not None
        self.end = 1 << 62  # reading stops here, as at the end of an archive within the archive
        self._file = file
        self._limit = limit
        self._rewind()

    def tell(self) -> int:
        return self._position

    def seek(self, position: int, whence: int = 0) -> int:
        if not self.compressed:
            self._position = self._reader.seek(position)
            return position
        if position < self._position:
            self._rewind()
        while self._position < position and self.read(
            min(_STEP, self._limit, position - self._position)
        ):
            pass
        return self._position

    def read(self, size: int) -> bytes:
        if not 0 <= size <= self._limit:
            raise ValueError(f"a header asks for {size:,} bytes")
        size = max(0, min(size, self.end - self._position))
        parts = []
        while size and (part := self._reader.read(min(size, 16 * _STEP))):  # a size may be a lie
            parts.append(part)
            size -= len(part)
            self._position += len(part)
        return b"".join(parts)

    def _rewind(self) -> None:
        self._position = self._file.seek(0)
        self._reader = self._codec(self._file) if self._codec else self._file


def read_spans(file: Guarded, spans: Sequence[Any], max_bytes: int) -> Iterator[Payload]:
    """For images that lie whole at (offset, size) of the decompressed stream."""
    stream, damage = Stream(file, max_bytes), None
    for offset, size in spans:
        data = b""
        if size > max_bytes:
            yield UnreadableImage(too_large(size, max_bytes))
            continue
        try:
            if damage is None:
                stream.seek(offset)
                data = stream.read(size)
        except DAMAGE as error:
            damage = describe(error)
        why = f"is damaged ({damage})" if damage else "ends"
        yield (
            data if len(data) == size else UnreadableImage(f"the container {why} within this image")
        )
