"""A source's files. The processes that resize read local ones, so this imports little."""

import errno
import os
import stat
from dataclasses import dataclass
from typing import NamedTuple

from caption_assets.errors import UnreadableImage
from caption_assets.sources.base import LOCKED, MISSING, SPECIAL, Changed, too_large

_NO_SUCH_FILE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)


class Entry(NamedTuple):
    name: str  # relative to the tree's root
    signature: str

    @property
    def size(self) -> int:
        size = self.signature.partition(":")[0]
        return int(size) if size.isdigit() else 0

    @property
    def is_file(self) -> bool:
        return ":" in self.signature

    @property
    def version(self) -> str:
        """What its signature shows besides its size. Of a local file, the time in nanoseconds."""
        return self.signature.partition(":")[2]

    @property
    def is_versioned(self) -> bool:
        """Whether its signature shows more than its size."""
        return bool(self.version)


@dataclass(frozen=True, slots=True)
class LocalFile:
    root: str
    path: str
    signature: str  # at the scan
    max_bytes: int

    def __call__(self) -> bytes:
        size, data = int(self.signature.partition(":")[0]), None
        try:
            if size <= self.max_bytes:
                with open(self.path, "rb") as stream:
                    data = stream.read(size)
        except (FileNotFoundError, NotADirectoryError, PermissionError, IsADirectoryError):
            if not os.path.exists(self.root) or local_signature(self.path) == self.signature:
                raise  # the disk or our access is gone, not the file
        if local_signature(self.path) != self.signature:
            raise Changed
        if data is None:
            raise UnreadableImage(too_large(size, self.max_bytes))
        return data


@dataclass(frozen=True, slots=True)
class Loaded:
    """An image that has been read already."""

    data: bytes

    def __call__(self) -> bytes:
        return self.data


def local_signature(path: str) -> str:
    try:
        found = os.stat(path)
    except PermissionError:
        return LOCKED
    except ValueError:  # a NUL in the name
        return MISSING
    except OSError as error:
        if error.errno in _NO_SUCH_FILE:
            return MISSING
        raise
    if not stat.S_ISREG(found.st_mode):
        return SPECIAL
    return f"{found.st_size}:{found.st_mtime_ns}" if os.access(path, os.R_OK) else LOCKED
