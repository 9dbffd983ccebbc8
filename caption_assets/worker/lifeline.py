"""Ends a rank with its parents. torchrun's ranks would otherwise outlive a SIGKILL of either."""

import ctypes
import os
import select
import signal
import sys
import threading
from collections.abc import Callable

_PR_SET_PDEATHSIG = 1


def die_with_parents(last_words: Callable[[], None]) -> None:
    """Calls `last_words` and exits on SIGTERM, when torchrun is gone, or when stdin closes.

    stdin is a pipe from the process that started torchrun, which never writes to it.
    """
    torchrun = os.getppid()
    if sys.platform == "linux":  # works even where the interpreter is stuck
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # Python runs handlers only on the main thread, between kernels. The wakeup pipe hears at once.
    signalled, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.signal(signal.SIGTERM, lambda *_: None)
    signal.set_wakeup_fd(wakeup)

    def watch() -> None:
        while os.getppid() == torchrun and not select.select([0, signalled], [], [], 0.5)[0]:
            pass
        try:
            last_words()
        finally:
            os._exit(128 + signal.SIGTERM)

    threading.Thread(target=watch, name="lifeline", daemon=True).start()
