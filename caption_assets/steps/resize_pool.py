"""Turns a stream of images to read into resized rows, on all cores."""

import contextlib
import os
import re
import threading
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import BrokenExecutor, Executor
from typing import Any

import loky

from caption_assets.config.schema import Resize
from caption_assets.errors import UnreadableImage, describe
from caption_assets.sources.base import Changed
from caption_assets.sources.files import Loaded, LocalFile
from caption_assets.sources.source import Read
from caption_assets.steps.resize_rows import (
    Input,
    Row,
    resize_ordinary,
    resize_row,
    serve,
    unread,
)
from caption_assets.system.prefetch import batches, prefetch
from caption_assets.system.processes import usable_cores

_CRASH = re.compile("SIG(SEGV|ABRT|BUS|ILL|FPE)")
_CHUNK = 64
_CHUNK_BYTES = 16 << 20
_IDLE_SECONDS = 5
# Or glibc maps and zeroes each picture's buffers anew.
_KEEP_BUFFERS = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(64 << 20)}


# loky warns when a process ends by idling just as work arrives, and then starts another.
warnings.filterwarnings("ignore", "A worker stopped while some jobs", module="loky")


class _Pool:
    """Processes for all shards and threads. They end when idle, and start anew after a crash."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._executor: Executor | None = None
        self._starting = threading.Lock()

    def call(self, function: Callable[..., Any], *arguments: object) -> Any:
        with self._starting:
            executor = self._executor = self._executor or loky.ProcessPoolExecutor(
                self._size,
                timeout=_IDLE_SECONDS,
                initializer=serve,
                initargs=(os.getpid(),),
                env=_KEEP_BUFFERS,
            )
        try:
            return executor.submit(function, *arguments).result()
        except BrokenExecutor:
            with self._starting:
                if self._executor is executor:
                    self._executor = None
            raise


_SHARED, _SINGLE, _ALONE = _Pool(usable_cores()), _Pool(1), threading.Lock()


class _Cores:
    """Lets only as many batches into the pool as there are cores that others do not need."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._taken = 0
        self._freed = threading.Condition()

    @contextlib.contextmanager
    def take(self, reserved: Callable[[], int]) -> Iterator[None]:
        with self._freed:
            # With none reserved there is no limit, so the pool has the next batches at hand.
            while reserved() and self._taken >= max(1, self._count - reserved()):
                self._freed.wait(0.1)
            self._taken += 1
        try:
            yield
        finally:
            with self._freed:
                self._taken -= 1
                self._freed.notify()


_CORES = _Cores(usable_cores())


def resize_all(
    reads: Iterable[Read],
    count: int,
    settings: Resize,
    reserved_cores: Callable[[], int] = lambda: 0,
) -> Generator[Row, None, None]:
    """In order, the columns of each resized row but for its id.

    Processes do the work: Pillow's encoder holds the GIL, and a decoder can crash. They read local
    files themselves; threads fetch anything else for them.
    """
    cores, options = usable_cores(), settings.model_dump(exclude={"max_bytes"})

    def convert(batch: list[Input]) -> list[Row]:
        try:
            with _CORES.take(reserved_cores):
                rows = _SHARED.call(resize_ordinary, batch, options) if batch else []
        except BrokenExecutor:
            rows = [None] * len(batch)
        return [row or _alone(item, options) for row, item in zip(rows, batch, strict=True)]

    def work(chunk: list[Read]) -> list[Row]:
        rows: list[Row] = []
        batch: list[Input] = []
        held = 0
        for read in chunk:
            try:
                batch.append(item := read if isinstance(read, LocalFile) else read())
                held += len(item) if isinstance(item, bytes) else 0
            except (UnreadableImage, Changed) as error:
                rows, batch, held = [*rows, *convert(batch), unread(error)], [], 0
            if held > _CHUNK_BYTES:  # downloads, whose size `_held` cannot see
                rows, batch, held = rows + convert(batch), [], 0
        return rows + convert(batch)

    chunks = batches(reads, _held, max(1, min(_CHUNK, count // (4 * cores))), _CHUNK_BYTES)
    for rows in prefetch(work, chunks, threads=2 * cores, depth=2 * cores + 2):
        yield from rows


def _alone(item: Input, options: Mapping[str, Any]) -> Row:
    """For a huge picture, so that memory does not grow with the cores, and after a crash."""
    with _ALONE:
        try:
            return _SINGLE.call(resize_row, item, options)
        except BrokenExecutor as error:
            if not _CRASH.search(str(error)):  # as when memory runs out: not the image's fault
                raise OSError(f"a process that resizes images died: {describe(error)}") from None
            return {"status": "rejected", "error": "it crashes the image decoder"}


def _held(read: Read) -> int:
    return len(read.data) if isinstance(read, Loaded) else 0
