"""Batches a stream of work, and runs it ahead of its consumer in bounded memory."""

import itertools
import queue
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def pauses() -> Iterator[float]:
    """Seconds to sleep between polls: short at first, as most waits are."""
    return itertools.chain((0.002, 0.004, 0.008, 0.016, 0.032), itertools.repeat(0.05))


def batches(
    items: Iterable[T], size: Callable[[T], int], most: int, most_bytes: int
) -> Iterator[list[T]]:
    batch: list[T] = []
    held = 0
    for item in items:
        batch.append(item)
        held += size(item)
        if len(batch) >= most or held >= most_bytes:
            yield batch
            batch, held = [], 0
    if batch:
        yield batch


def prefetch(
    function: Callable[[T], R],
    items: Iterable[T],
    *,
    threads: int,
    depth: int,
    initializer: Callable[[], None] | None = None,
    cancel: Callable[[], None] | None = None,
) -> Generator[R, None, None]:
    """`map(function, items)` in order, at most `depth` items ahead of the consumer.

    `items` is pulled on a thread too. An error from either is raised in the consumer.
    At the end, calls in flight are left to finish; with `cancel`, that is called and they are
    waited for.
    """
    ready: queue.SimpleQueue[Future[R] | None] = queue.SimpleQueue()
    room = threading.Semaphore(depth)
    closed = threading.Event()
    pool = ThreadPoolExecutor(threads, "prefetch", initializer)

    def feed() -> None:
        try:
            room.acquire()
            for item in items:
                ready.put(pool.submit(function, item))
                room.acquire()
                if closed.is_set():
                    return
            ready.put(None)
        except BaseException as error:
            failed: Future[R] = Future()
            failed.set_exception(error)
            ready.put(failed)

    threading.Thread(target=feed, name="feed", daemon=True).start()
    try:
        while (future := ready.get()) is not None:
            room.release()
            yield future.result()
    finally:
        closed.set()
        room.release()
        if cancel:
            cancel()
        pool.shutdown(wait=cancel is not None, cancel_futures=True)
