"""Image files in nested folders. The label is the name of a file's folder."""

import os
import posixpath
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

from fsspec.implementations.local import LocalFileSystem

from caption_assets.errors import UnreadableImage, UsageError, describe
from caption_assets.sources.base import Member
from caption_assets.store.files import open_url

EXTENSIONS = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".gif", ".bmp", ".tif"}
    | {".tiff", ".avif", ".heic", ".heif", ".hif", ".jp2", ".j2k", ".ppm", ".pgm", ".pbm", ".pnm"}
)
_CLUTTER = frozenset({"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin"})
_VERSION_FIELDS = ("mtime", "ETag", "etag", "LastModified", "last_modified", "created")


class FolderSource:
    def __init__(self, url: str, exclude: Collection[str] = ()) -> None:
        """`exclude` has folders that are never entered: the project's own."""
        self._url = url
        self._fs, self._root = open_url(url)
        self._local = isinstance(self._fs, LocalFileSystem)
        self._exclude = {self._real(open_url(folder)[1]) for folder in exclude}

    def scan(self, skipped: Counter[str]) -> Iterator[Member]:
        try:
            if self._fs.info(self._root)["type"] != "directory":
                raise UsageError(f"{self._url} is a file. Give the folder that holds the images.")
            yield from self._walk(self._root, "", {self._real(self._root)}, skipped)
        except FileNotFoundError as error:
            raise UsageError(
                f"The folder {error.filename or self._url} does not exist. Check its spelling and "
                "that its disk is mounted. If a source has moved, edit its path in captions.toml."
            ) from None
        except OSError as error:
            raise UsageError(
                f"Cannot list {self._url}: {describe(error)}. Check your access to it."
            ) from None

    def read(self, locator: bytes) -> bytes:
        path = posixpath.join(self._root, os.fsdecode(locator))
        try:
            with self._fs.open(path, "rb") as stream:
                return stream.read()
        except OSError as error:
            # Both show in the signature, so the image comes back when they are put right.
            if self._local and os.path.islink(path) and not os.path.exists(path):
                raise UnreadableImage("the link's target does not exist") from None
            if self._local and isinstance(error, PermissionError):
                raise UnreadableImage("no permission to read the file") from None
            raise

    def _real(self, path: str) -> str:
        return os.path.realpath(path) if self._local else path

    def _walk(
        self, folder: str, prefix: str, above: set[str], skipped: Counter[str]
    ) -> Iterator[Member]:
        label = posixpath.basename(prefix.rstrip("/")) or None
        for info in sorted(self._fs.ls(folder, detail=True), key=lambda info: info["name"]):
            path = info["name"].rstrip("/")
            if path == folder.rstrip("/"):  # an object store's marker for the folder itself
                continue
            name = posixpath.basename(path)
            extension = posixpath.splitext(name)[1].lower()
            info = self._follow(info)
            if name.startswith(".") or name.lower() in _CLUTTER:
                skipped["hidden or system files"] += 1
            elif info["type"] == "directory":
                real = self._real(path)
                if real in above:
                    skipped["links back to a parent folder"] += 1
                elif self._local and not os.access(path, os.R_OK | os.X_OK):
                    skipped["folders that you may not read"] += 1
                elif real not in self._exclude:
                    yield from self._walk(path, f"{prefix}{name}/", above | {real}, skipped)
            elif extension not in EXTENSIONS:
                skipped[f"{extension or 'extensionless'} files"] += 1
            elif info["type"] == "other":
                skipped["pipes and devices"] += 1
            else:
                key = prefix + name
                yield Member(key, os.fsencode(key), self._signature(info), label)

    def _follow(self, info: dict[str, Any]) -> dict[str, Any]:
        if not info.get("islink"):
            return info
        try:
            return self._fs.info(info["name"])
        except OSError:
            return {"name": info["name"], "type": "file", "size": -1}

    def _signature(self, info: dict[str, Any]) -> str:
        version = next((info[field] for field in _VERSION_FIELDS if field in info), "")
        locked = self._local and not os.access(info["name"], os.R_OK)
        return f"{info['size']}:{version}{':locked' if locked else ''}"
