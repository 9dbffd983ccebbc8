"""Calls a function in a process that stays, and that can be killed if a call costs too much."""

import contextlib
import importlib
import math
import signal
import subprocess
import sys
import threading
import time
from multiprocessing.connection import Connection, Pipe
from typing import Any

import psutil

from caption_assets.errors import UsageError, describe
from caption_assets.system.heap import trim_heap

_POLL_SECONDS = 0.02
_GRACE_SECONDS = 5  # after which a call ends its own process, in case the parent was killed


class HelperProcess:
    """Starts at the first call, and again after it has died. Calls take turns."""

    def __init__(self, module: str, function: str) -> None:
        self._names = module, function
        self._running: tuple[subprocess.Popen[bytes], Connection] | None = None
        self._turn = threading.Lock()

    def call(self, *arguments: object, seconds: float = 0, memory: int = 0) -> Any:
        """Raises `TimeoutError` or `MemoryError` beyond a limit, of which 0 is none.

        A `UsageError` in the function stays one, and any other failure is a `ChildProcessError`.
        """
        with self._turn:
            try:
                process, pipe = self._start()
                pipe.send((arguments, seconds))
                started, watched = time.monotonic(), psutil.Process(process.pid)
                while not pipe.poll(_POLL_SECONDS):
                    if seconds and time.monotonic() - started > seconds:
                        raise TimeoutError
                    if memory and watched.memory_info().rss > memory:
                        raise MemoryError
                result, error = pipe.recv()
            except (EOFError, ConnectionError, psutil.Error):
                self.close()
                raise ChildProcessError("its process has died. Try again.") from None
            except BaseException:  # or its reply would be taken for the next call's
                self.close()
                raise
        if error:
            raise error
        return result

    def close_if_idle(self) -> None:
        if self._turn.acquire(blocking=False):
            self.close()
            self._turn.release()

    def close(self) -> None:
        running, self._running = self._running, None
        if running:
            running[0].kill()
            running[0].wait()

    def _start(self) -> tuple[subprocess.Popen[bytes], Connection]:
        if self._running is None or self._running[0].poll() is not None:
            ours, theirs = Pipe()
            with theirs:
                command = [sys.executable, "-P", "-m", __name__, *self._names, str(theirs.fileno())]
                process = subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    process_group=0,  # Ctrl-C is for the parent
                )
            self._running = process, ours
            ours.recv()  # its imports count towards no call's time
        return self._running


def _answer_calls(module: str, name: str, pipe: Connection) -> None:
    """Until the parent's end of the pipe closes."""
    function = getattr(importlib.import_module(module), name)
    with contextlib.suppress(EOFError, ConnectionError):
        pipe.send(None)
        while True:
            arguments, seconds = pipe.recv()
            signal.alarm(math.ceil(seconds) + _GRACE_SECONDS if seconds else 0)
            reply: tuple[object, Exception | None]
            try:
                reply = function(*arguments), None
            except UsageError as error:
                reply = None, UsageError(str(error))
            except Exception as error:
                reply = None, ChildProcessError(describe(error))
            signal.alarm(0)
            pipe.send(reply)
            del arguments, reply
            trim_heap()


if __name__ == "__main__":
    _answer_calls(sys.argv[1], sys.argv[2], Connection(int(sys.argv[3])))
