"""A source's files as they would be if `export --in-place` had written none."""

import functools
import hashlib
import posixpath
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator

from caption_assets.sources.base import is_image
from caption_assets.sources.conventions import same, stem
from caption_assets.sources.export_marks import ExportMarks
from caption_assets.sources.files import Entry
from caption_assets.sources.tree import Tree
from caption_assets.store.sidecars import Sidecar, SidecarLog, Written, sidecar_text

_SIDECAR_BYTES = 8 << 20  # a larger file is none of ours


class UnexportedTree(Tree):
    """Lists no export's sidecars. One of ours that replaced a user's file reads as that."""

    def __init__(self, url: str, exclude: Collection[str], source: str) -> None:
        super().__init__(url, exclude)
        self._source = source
        self._log: SidecarLog | None = None
        self._pictures_in = functools.lru_cache(8)(self._list_pictures)
        self._marks_in = functools.lru_cache(4096)(self._read_marks)

    def use_log(self, log: SidecarLog) -> None:
        """For one scan or export, as an export may have run since the last."""
        self._log = log
        self._pictures_in.cache_clear()
        self._marks_in.cache_clear()

    def entries(self, skipped: Counter[str]) -> Iterator[Entry]:
        return filter(self._is_listed, super().entries(skipped))

    def children(self, prefix: str) -> list[Entry]:
        return list(filter(self._is_listed, super().children(prefix)))

    def read(self, name: str, limit: int) -> bytes | None:
        data = super().read(name, limit)
        if data is not None and self._log and name.endswith(".txt"):
            ours = self.written(Entry(name, self.signature(name)), data)
            if ours and ours.replaced is not None:
                return ours.replaced if len(ours.replaced) <= limit else None
        return data

    def written(self, entry: Entry, data: bytes) -> Written | None:
        """None if the file, which holds `data`, is the user's or another project's."""
        if not self._log:
            return None
        return self._log.find(self._sidecar(entry, data), lambda: self._hash_pictures(entry.name))

    def is_another_projects(self, entry: Entry, data: bytes) -> bool:
        """For a file that we have not `written`. Where our log knows it too, that decides."""
        if not (marks := self._marks_in(posixpath.dirname(entry.name))):
            return False
        file = self._sidecar(entry, data)
        logged = self._log.knows(file) if self._log else (False, False)
        return any(marked and not own for marked, own in zip(marks.has(file), logged, strict=True))

    def _sidecar(self, entry: Entry, data: bytes) -> Sidecar:
        return Sidecar(self._source, entry.name, sidecar_text(data), entry.version)

    def _read_marks(self, folder: str) -> ExportMarks | None:
        return ExportMarks(self.path(folder)) if self.local else None

    def _open_other(self, url: str) -> Tree:
        """`annotations` may name a folder that we wrote into."""
        tree = UnexportedTree(url, (), self._source)
        tree._log = self._log
        return tree

    def _is_listed(self, entry: Entry) -> bool:
        if not (entry.name.endswith(".txt") and entry.is_file):
            return True
        if not (self._log or self._marks_in(posixpath.dirname(entry.name))):
            return True
        try:
            data = super().read(entry.name, _SIDECAR_BYTES)
        except FileNotFoundError:  # an export has just removed it
            return False
        if data is None:
            return True
        if ours := self.written(entry, data):
            return ours.replaced is not None
        return not self.is_another_projects(entry, data)

    def _hash_pictures(self, sidecar: str) -> Iterator[str]:
        for entry in self._pictures_in(posixpath.dirname(sidecar)).get(same(stem(sidecar)), ()):
            with self.open(entry.name) as stream:
                yield hashlib.file_digest(stream, "sha256").hexdigest()  # type: ignore[call-overload]

    def _list_pictures(self, folder: str) -> dict[str, list[Entry]]:
        """By stem."""
        found = defaultdict(list)
        for entry in super().children(posixpath.join(folder, "")):
            if entry.is_file and is_image(entry.name):
                found[same(stem(entry.name))].append(entry)
        return found
