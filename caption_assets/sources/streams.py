"""A container's bytes: fetched in ranges, decompressed, and with I/O errors told from damage."""

import bisect
import bz2
import gzip
import io
import lzma
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, BinaryIO

import pyarrow as pa
from fsspec.utils import merge_offset_ranges

from caption_assets.errors import UnreadableImage, describe
from caption_assets.sources.base import too_large

THREADS = 16  # requests side by side
_LEAST_AHEAD, _MOST_AHEAD = 4 << 10, 4 << 20
_GAP = 4 << 10  # between ranges that one request gets

Fetch = Callable[[int, int], bytes]  # a half-open range; any thread may call it
Blocks = list[tuple[int, bytes]]  # with their starts, sorted


class RangeFile(io.RawIOBase):
    """Reads further ahead the longer it is read in order, as an operating system does."""

    def __init__(self, fetch: Fetch, size: int, read_ahead: bool, kept: Blocks | None) -> None:
        """What it fetches is added to `kept`, if that is given, for the file's next reader."""
        self._fetch, self._size, self._read_ahead = fetch, size, read_ahead
        self._blocks, self._keeps = [] if kept is None else kept, kept is not None
        self._latest = (0, b"")
        self._position = self._ahead = 0

    def prefetch(self, ranges: Iterable[tuple[int, int]]) -> None:
        """Gets these side by side, and holds them for as long as the file is open."""
        wanted = sorted(
            (start, end)
            for start, end in ranges
            if 0 <= start < end <= self._size and len(self._held(start)) < end - start
        )
        if wanted:
            starts, ends = map(list, zip(*wanted, strict=True))
            _, starts, ends = merge_offset_ranges([""] * len(wanted), starts, ends, _GAP)
            with ThreadPoolExecutor(THREADS) as pool:
                for block in pool.map(self._block, starts, ends):
                    bisect.insort(self._blocks, block)

    def read(self, size: int = -1) -> bytes:
        end = self._size if size < 0 else min(self._size, self._position + size)
        parts = []
        while self._position < end:
            if not (held := self._held(self._position)):
                self._advance(self._position, end)
                held = self._held(self._position)
            parts.append(held[: end - self._position])
            self._position += len(parts[-1])
        return b"".join(parts)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = (0, self._position, self._size)[whence] + offset
        return self._position

    def _held(self, position: int) -> memoryview:
        """From there to the end of its block; empty if it is in none."""
        before = bisect.bisect_left(self._blocks, (position + 1,))
        for start, data in (self._latest, *self._blocks[max(0, before - 1) : before]):
            if start <= position < start + len(data):
                return memoryview(data)[position - start :]
        return memoryview(b"")

    def _advance(self, start: int, end: int) -> None:
        if self._read_ahead:
            in_order = 0 <= start - self._latest[0] - len(self._latest[1]) <= _MOST_AHEAD
            self._ahead = min(_MOST_AHEAD, max(_LEAST_AHEAD, 2 * self._ahead if in_order else 0))
        following = bisect.bisect_left(self._blocks, (start + 1,))
        stop = self._blocks[following][0] if following < len(self._blocks) else self._size
        self._latest = self._block(start, min(stop, end + self._ahead))
        if self._keeps:
            bisect.insort(self._blocks, self._latest)

    def _block(self, start: int, end: int) -> tuple[int, bytes]:
        data = self._fetch(start, end)
        if len(data) == self._size:  # a web server may ignore the range
            return 0, data
        if len(data) != end - start:
            raise OSError(f"bytes {start:,} to {end:,} were asked for, and {len(data):,} came")
        return start, data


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
        try:
            self._file.seek(self._position)
            data = self._file.read(size)
        except Exception:
            with _faults():  # not around it all, as this runs for each header of a tar
                raise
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
