"""Preprocesses batches ahead of the model, in processes that end with this one."""

import multiprocessing
import os
import pickle
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

from caption_assets.backends.base import Request
from caption_assets.backends.fallback.inputs import Inputs, open_preprocessor, to_dtype
from caption_assets.config.schema import CaptionerSettings
from caption_assets.errors import describe
from caption_assets.system.prefetch import prefetch

_preprocess: Callable[[list[Request]], Inputs]  # of a loader process


class Loaders:
    def __init__(
        self,
        count: int,
        folder: str,
        settings: CaptionerSettings,
        dtype: torch.dtype,
        warn: Callable[[str], None],
    ) -> None:
        """They start in the background, while the weights load."""
        self.count = count
        self._warn = warn
        # A fork would inherit the rank's held locks, and the pipe by which SIGTERM stops it.
        context = multiprocessing.get_context("spawn")
        arguments = (folder, settings, dtype, context.Barrier(count))
        self._pool = ProcessPoolExecutor(count, context, _start, arguments)
        self._started = [self._pool.submit(os.getpid) for _ in range(count)]  # each starts one

    def wait(self) -> None:
        """Until all are ready, or one has failed."""
        for future in self._started:
            if error := future.exception():
                self._give_up(error)

    def ahead(
        self, batches: Iterable[list[Request]]
    ) -> Iterator[tuple[list[Request], Inputs | None]]:
        """In order. None stands for inputs that the caller must make itself, and so see fail."""
        threads = max(1, self.count)
        return prefetch(self._prepare, batches, threads=threads, depth=threads)

    def close(self) -> None:
        self.count = 0
        self._pool.shutdown(wait=False, cancel_futures=True)

    def _prepare(self, batch: list[Request]) -> tuple[list[Request], Inputs | None]:
        try:
            inputs = self._pool.submit(_load, batch).result() if self.count else None
        except (RuntimeError, OSError) as error:  # one has died, perhaps for lack of memory
            self._give_up(error)
            return batch, None
        return batch, pickle.loads(inputs) if isinstance(inputs, bytes) else inputs

    def _give_up(self, error: BaseException) -> None:
        if self.count:
            self.close()
            self._warn(f"A loader process failed ({describe(error)}); going on without loaders.")


def _start(folder: str, settings: CaptionerSettings, dtype: torch.dtype, ready: Any) -> None:
    global _preprocess
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the rank's to handle
    threading.Thread(target=_die_with_parent, daemon=True).start()
    torch.set_num_threads(1)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    preprocessor = open_preprocessor(folder, settings)
    _preprocess = lambda batch: to_dtype(preprocessor(batch), dtype)  # noqa: E731
    ready.wait()


def _die_with_parent() -> None:
    """The wait is on a pipe, which closes even if the parent is killed."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _load(batch: list[Request]) -> Inputs | bytes | None:
    """Tensors travel in shared memory, or as bytes where a container leaves too little of it."""
    try:
        inputs = _preprocess(batch)
    except Exception:
        return None
    try:
        for tensor in filter(torch.is_tensor, inputs.values()):
            tensor.share_memory_()
    except RuntimeError:
        return pickle.dumps(inputs)
    return inputs
