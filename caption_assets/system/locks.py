"""Locks between processes and between threads. The system frees them when their holder dies."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Self

import filelock

from caption_assets.errors import UsageError

_TEMPORARY_PREFIX = "caption-assets-job-"


class Lock:
    """Held from a successful `take` to the end of the block, or else of the process.

    It opens the file itself, because `filelock.FileLock` refuses another user's file in /tmp, and
    any file that it may only read. Users share the lock of a GPU, and may share a project's.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        except PermissionError:
            if not path.exists():
                raise
            self._descriptor = os.open(path, os.O_RDONLY)
        with contextlib.suppress(OSError):  # only its owner can
            os.fchmod(self._descriptor, 0o666)  # whatever the umask: its folder decides who may

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._descriptor)

    def take(self, *, wait: bool = False) -> bool:
        try:
            return filelock.lock_descriptor(self._descriptor, blocking=wait)
        except OSError as error:
            mount = next(filter(os.path.ismount, self._path.resolve().parents))
            raise UsageError(
                f"Cannot lock {self._path}: the file system mounted at {mount} refuses flock "
                f"({error.strerror}). Mount it with file locks (Lustre: -o flock; NFS: without "
                "lockd, -o local_lock=flock), or use a folder on another: --project moves the "
                "project, and $TMPDIR the temporary files."
            ) from None


@contextlib.contextmanager
def hold(path: Path, holder: str, note: Callable[[str], None]) -> Iterator[None]:
    """Says who it waits for, if it has to wait."""
    with Lock(path) as lock:
        if not lock.take():
            note(waiting_for(holder))
            lock.take(wait=True)
        yield


@contextlib.contextmanager
def temporary_folder() -> Iterator[Path]:
    """A folder under TMPDIR. If its process is killed, the next call removes it."""
    for marker in Path(tempfile.gettempdir()).glob(f"{_TEMPORARY_PREFIX}*/locked"):
        with contextlib.suppress(OSError):
            if marker.parent.lstat().st_uid == os.getuid():
                with Lock(marker.with_name("owner")) as lock:
                    if lock.take():
                        shutil.rmtree(marker.parent)
    with (
        tempfile.TemporaryDirectory(prefix=_TEMPORARY_PREFIX, ignore_cleanup_errors=True) as name,
        Lock(Path(name, "owner")) as lock,
    ):
        lock.take()
        Path(name, "locked").touch()
        yield Path(name)


def waiting_for(holder: str) -> str:
    return f"Waiting for {holder} to finish."
