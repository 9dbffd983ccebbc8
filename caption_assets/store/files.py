"""Files under one fsspec URL. A file that exists is whole."""

import contextlib
import json
import os
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
from fsspec.implementations.local import LocalFileSystem

from caption_assets.errors import UsageError, describe

_FOOTER_KEY = b"caption_assets"


class DamagedFile(OSError):
    """A stored file that can be opened but not understood."""


def open_url(url: str) -> tuple[fsspec.AbstractFileSystem, str]:
    """The file system of a URL or absolute path, and the path within it."""
    if "://" not in url:
        return LocalFileSystem(), url  # fsspec would read "::" in a folder's name as a chain
    try:
        # Other processes write while we read, so listings must not be remembered.
        return fsspec.core.url_to_fs(url, use_listings_cache=False)
    except (ImportError, ValueError) as error:
        raise UsageError(
            f"Cannot open {url}: {describe(error)}. Check the URL, and install the fsspec package "
            "for its protocol (s3fs for s3://, gcsfs for gs://)."
        ) from None


@contextlib.contextmanager
def replacing(path: Path, *, create_only: bool = False) -> Iterator[Path]:
    """Yields a hidden sibling to fill, which becomes `path` if the block ends well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        yield draft
        _sync(draft)
        if create_only:
            _create(draft, path)
        else:
            draft.replace(path)
        with contextlib.suppress(OSError):  # some network file systems cannot sync a folder
            _sync(path.parent)
    finally:
        draft.unlink(missing_ok=True)


def _create(draft: Path, path: Path) -> None:
    try:
        os.link(draft, path)
    except OSError:
        if path.exists():
            raise FileExistsError(path) from None
        draft.rename(path)  # a file system without hard links


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Files:
    def __init__(self, url: str) -> None:
        self.url = url
        self._fs, self._root = open_url(url)

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}"

    def exists(self, name: str) -> bool:
        return self._fs.exists(self._path(name))

    def names(self, folder: str) -> list[str]:
        """What is committed in a folder, sorted, as names relative to the root."""
        try:
            paths = self._fs.ls(self._path(folder), detail=False)
        except FileNotFoundError:
            return []
        leaves = (path.rstrip("/").rpartition("/")[2] for path in paths)
        return sorted(f"{folder}/{leaf}" for leaf in leaves if not leaf.startswith("."))

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._fs.rm_file(self._path(name))

    @contextlib.contextmanager
    def _commit(self, name: str, create_only: bool = False) -> Iterator[BinaryIO]:
        if isinstance(self._fs, LocalFileSystem):
            path = Path(self._path(name))
            with replacing(path, create_only=create_only) as draft, draft.open("wb") as stream:
                yield stream
            return
        # A buffered upload that is interrupted still commits what it has, so finish it here.
        with tempfile.TemporaryDirectory() as folder:
            draft = Path(folder, "draft")
            with draft.open("wb") as stream:
                yield stream
            mode = "create" if create_only else "overwrite"
            self._fs.put_file(str(draft), self._path(name), mode=mode)

    def read_json(self, name: str) -> Any:
        """None if there is no such file."""
        try:
            with self._fs.open(self._path(name), "rb") as stream:
                return json.load(stream)
        except FileNotFoundError:
            return None
        except ValueError as error:
            raise self._damaged(name, error) from None

    def create_json(self, name: str, value: Any) -> None:
        """Raises `FileExistsError` rather than replace a file."""
        with self._commit(name, create_only=True) as stream:
            stream.write(json.dumps(value, indent=1, sort_keys=True).encode())

    def ensure_json(self, name: str, value: Any) -> Any:
        """Writes the file unless it exists, and returns what it holds."""
        if not self.exists(name):
            with contextlib.suppress(FileExistsError):
                self.create_json(name, value)
        return self.read_json(name)

    @contextlib.contextmanager
    def parquet(self, name: str) -> Iterator[pq.ParquetFile]:
        with self._fs.open(self._path(name), "rb") as stream:
            try:
                yield pq.ParquetFile(stream, page_checksum_verification=True, pre_buffer=False)
            except (pa.ArrowInvalid, OSError) as error:
                # Arrow reports bad bytes as an OSError too, but never with an errno.
                if isinstance(error, OSError) and (error.errno or type(error) is not OSError):
                    raise
                raise self._damaged(name, error) from None

    def read_table(self, name: str, columns: list[str] | None = None) -> pa.Table:
        with self.parquet(name) as file:
            return file.read(columns, use_threads=False).replace_schema_metadata()

    def footer(self, name: str) -> dict[str, Any] | None:
        """What the writer noted. None if the file is absent or damaged, and so must be made."""
        try:
            with self.parquet(name) as file:
                noted = (file.metadata.metadata or {}).get(_FOOTER_KEY)
        except (FileNotFoundError, DamagedFile):
            return None
        return json.loads(noted) if noted else None

    @contextlib.contextmanager
    def table_writer(
        self, name: str, schema: pa.Schema, footer: Mapping[str, Any]
    ) -> Iterator[pq.ParquetWriter]:
        """`footer` is read when the block ends. `commit` is added, which no other file has."""
        compression = {field.name: "zstd" for field in schema if field.name != "image"}
        with (
            self._commit(name) as stream,
            pq.ParquetWriter(
                stream,
                schema,
                compression=compression,
                use_dictionary=list(compression),
                write_statistics=list(compression),
                write_page_checksum=True,
            ) as writer,
        ):
            yield writer
            noted = json.dumps({**footer, "commit": uuid.uuid4().hex})
            writer.add_key_value_metadata({_FOOTER_KEY: noted})

    def write_table(self, name: str, table: pa.Table, footer: Mapping[str, Any]) -> None:
        with self.table_writer(name, table.schema, footer) as writer:
            writer.write_table(table)

    def _damaged(self, name: str, error: Exception) -> DamagedFile:
        advice = "Delete it and run again."
        if not name.startswith(("resized/", "captions/", "chunks/", "merged/")):
            advice = "Restore it from a backup."
        return DamagedFile(f"{self.url}/{name} is damaged ({describe(error)}). {advice}")
