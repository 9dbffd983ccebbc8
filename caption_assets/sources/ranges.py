"""Reads a remote container in byte ranges: few requests, and few bytes that nobody asked for."""

import bisect
import io
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

from fsspec.utils import merge_offset_ranges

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
