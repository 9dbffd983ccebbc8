"""Hands freed memory back to the system, for a process that stays after a large job."""

import ctypes
import platform


def trim_heap() -> None:
    if platform.libc_ver()[0] == "glibc":  # which keeps what is freed below a live block
        ctypes.CDLL(None).malloc_trim(0)
