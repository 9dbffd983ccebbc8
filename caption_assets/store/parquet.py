"""Reads the store's Parquet files, and tells damage from a failure to read."""

import contextlib
import errno
import io
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
from fsspec.utils import merge_offset_ranges

from caption_assets.errors import describe

_GAP = 64 << 10  # reading over a gap this wide costs less than another request


class RemoteFile(io.RawIOBase):
    """What was not fetched ahead is fetched when it is read."""

    def __init__(self, fs: fsspec.AbstractFileSystem, path: str, size: int) -> None:
        self._fs, self._path, self._size = fs, path, size
        self._position = 0
        self._parts: dict[int, bytes] = {}  # by start

    def fetch(self, ranges: Iterable[tuple[int, int]]) -> None:
        """Gets these half-open ranges side by side, in place of those fetched before."""
        ranges = sorted(ranges)
        if all(self._held(*each) is not None for each in ranges):
            return
        starts, ends = map(list, zip(*ranges, strict=True))
        paths, starts, ends = merge_offset_ranges([self._path] * len(starts), starts, ends, _GAP)
        parts = self._fs.cat_ranges(paths, starts, ends, on_error="return")
        for part, start, end in zip(parts, starts, ends, strict=True):
            if isinstance(part, FileNotFoundError):
                raise part
            if isinstance(part, BaseException) or len(part) != end - start:
                # With an errno, so that a network fault is not taken for a damaged file.
                why = part if isinstance(part, BaseException) else "it changed while it was read"
                raise OSError(errno.EIO, f"cannot read {self._path}: {why}")
        self._parts = dict(zip(starts, parts, strict=True))

    def read(self, size: int = -1) -> bytes:
        start = self._position
        end = self._size if size < 0 else min(self._size, start + size)
        if end <= start:
            return b""
        self.fetch([(start, end)])
        self._position = end
        return self._held(start, end) or b""

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = (0, self._position, self._size)[whence] + offset
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def _held(self, start: int, end: int) -> bytes | None:
        for first, data in self._parts.items():
            if first <= start and end <= first + len(data):
                return data[start - first : end - first]
        return None


FOOTER_KEY = b"caption_assets"
Footer = dict[str, Any]


def tuples(table: pa.Table) -> Iterator[tuple[Any, ...]]:
    """Its rows, made faster than `to_pylist` makes them."""
    return zip(*table.to_pydict().values(), strict=True)


class Parquet:
    """An open file. Bad bytes raise what `damaged` returns."""

    def __init__(self, stream: BinaryIO | RemoteFile, damaged: Callable[[str], Exception]) -> None:
        self._stream = stream
        self._damaged = damaged
        with self._checked():
            self._file = pq.ParquetFile(stream, page_checksum_verification=True, pre_buffer=False)
        self.groups: int = self._file.num_row_groups

    def footer(self) -> Footer:
        with self._checked():
            return json.loads((self._file.metadata.metadata or {})[FOOTER_KEY])

    def read(self, columns: list[str] | None = None, group: int | None = None) -> pa.Table:
        """Of all row groups, or one."""
        groups = range(self.groups) if group is None else [group]
        with self._checked():
            if isinstance(self._stream, RemoteFile):
                self._stream.fetch(r for each in groups for r in self._ranges(each, columns))
            table = self._file.read_row_groups(groups, columns, use_threads=False)
        return table.replace_schema_metadata()

    def _ranges(self, group: int, columns: list[str] | None) -> Iterator[tuple[int, int]]:
        chunks = self._file.metadata.row_group(group)
        for chunk in map(chunks.column, range(chunks.num_columns)):
            if columns is None or chunk.path_in_schema.partition(".")[0] in columns:
                start = chunk.dictionary_page_offset or chunk.data_page_offset
                yield start, start + chunk.total_compressed_size

    @contextlib.contextmanager
    def _checked(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, KeyError, NotImplementedError, OSError) as error:
            # Arrow reports bad bytes as an OSError too, but never with an errno.
            if isinstance(error, OSError) and (error.errno or type(error) is not OSError):
                raise
            raise self._damaged(describe(error)) from None
