"""A hidden file in each folder that `export --in-place` writes to, which lists its sidecars.

A project knows its own by its store's log. This tells every other project, and a `try` without one,
that they are no source text. It holds sorted 64-bit hashes: of each text with its file's name, and
with its time.
"""

import posixpath
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from caption_assets.store.sidecars import Sidecar, mark
from caption_assets.system.atomic import replacing

MARKS_FILE = ".caption-assets"
_MARK = np.dtype("<u8")


class ExportMarks:
    """Those of one local folder, as they were when it was opened."""

    def __init__(self, folder: str) -> None:
        self._path = Path(folder, MARKS_FILE)
        try:
            data = self._path.read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            data = b""
        self._marks = np.frombuffer(data, _MARK, len(data) // _MARK.itemsize)

    def __len__(self) -> int:
        return len(self._marks)

    def has(self, file: Sidecar) -> tuple[bool, bool]:
        """Whether its text is listed with its time, and with its name."""
        wanted = np.array(_marks(file), _MARK)
        starts, ends = (self._marks.searchsorted(wanted, side) for side in ("left", "right"))
        by_time, by_name = ends > starts
        return by_time, by_name

    def add(self, files: Iterable[Sidecar]) -> None:
        new = np.array([each for file in files for each in _marks(file)], _MARK)
        self._marks = np.union1d(self._marks, new)
        with replacing(self._path) as draft:
            draft.write_bytes(self._marks.astype(_MARK).tobytes())


def _marks(file: Sidecar) -> list[int]:
    return [mark(file.text, file.time), mark(file.text, posixpath.basename(file.name))]
