"""Turns a stream of images to read into resized rows, on all cores."""

import signal
import threading
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor

import loky

from caption_assets.config.schema import Resize
from caption_assets.cores import usable_cores
from caption_assets.engine.prefetch import prefetch
from caption_assets.errors import UnreadableImage, describe
from caption_assets.sources.base import Changed
from caption_assets.sources.files import Loaded, LocalFile
from caption_assets.sources.source import Read
from caption_assets.stages.resize_rows import Input, Row, resize_ordinary, resize_row

MANY = 500  # fewer images do not repay the start of processes
_STARTING = threading.Lock()
_CHUNK = 32
_CHUNK_BYTES = 16 << 20


def resize_all(reads: Iterable[Read], count: int, settings: Resize) -> Generator[Row, None, None]:
    """In order, the columns of each resized row but for its id.

    Pillow's encoder holds the GIL, which would cap threads at about four cores, so processes do
    the work. They read local files themselves; threads fetch anything else for them.
    """
    cores, options = usable_cores(), settings.model_dump(exclude={"max_bytes"})
    pool = _pool(cores) if count >= MANY and cores > 1 else None

    def convert(batch: list[Input]) -> list[Row]:
        assert pool is not None
        try:
            rows = pool.submit(resize_ordinary, batch, options).result()
        except BrokenExecutor as error:
            raise OSError(f"a process that resizes images died: {describe(error)}") from None
        # What was rejected is tried here again, with the real limit on pixels.
        return [
            r if r["status"] == "ok" else resize_row(s, options)
            for r, s in zip(rows, batch, strict=True)
        ]

    def work(chunk: list[Read]) -> list[Row]:
        if pool is None:
            return [resize_row(read, options) for read in chunk]
        rows: list[Row] = []
        batch: list[Input] = []
        for read in chunk:
            try:
                batch.append(read if isinstance(read, LocalFile) else read())
            except (UnreadableImage, Changed):
                rows, batch = [*rows, *convert(batch), resize_row(read, options)], []
            if sum(len(data) for data in batch if isinstance(data, bytes)) > _CHUNK_BYTES:
                rows, batch = rows + convert(batch), []
        return rows + convert(batch)

    for rows in prefetch(
        work, _chunks(reads, _CHUNK if pool else 1), threads=2 * cores, depth=2 * cores + 2
    ):
        yield from rows


def _pool(cores: int) -> Executor:
    """One for all shards. Its processes leave Ctrl-C to their parent, and end when idle."""
    with _STARTING:  # two threads that ask before it has started would each get their own
        pool = loky.get_reusable_executor(
            cores,
            timeout=5,
            reuse=True,
            initializer=signal.signal,
            initargs=(signal.SIGINT, signal.SIG_IGN),
        )
        pool.submit(int)
    return pool


def _chunks(reads: Iterable[Read], size: int) -> Iterator[list[Read]]:
    chunk: list[Read] = []
    held = 0
    for read in reads:
        chunk.append(read)
        held += len(read.data) if isinstance(read, Loaded) else 0
        if len(chunk) >= size or held > _CHUNK_BYTES:
            yield chunk
            chunk, held = [], 0
    if chunk:
        yield chunk
