"""Files under one fsspec URL. A file that exists is whole."""

import contextlib
import datetime
import json
import posixpath
import tempfile
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq
from fsspec.implementations.local import LocalFileSystem

from caption_assets import __version__
from caption_assets.errors import DiskFull, describe, is_disk_full
from caption_assets.store.parquet import FOOTER_KEY, Footer, Parquet, RemoteFile
from caption_assets.system.atomic import replacing
from caption_assets.system.urls import as_os_errors, open_url

# What a run makes. Only the holder of the project's run lock and its workers write these.
RESULTS = ("resized/", "captions/", "claims/", "scores/", "chunks/", "merged/", "steps/")
_COSTLY = ("captions/", "chunks/captions/")


class DamagedFile(OSError):
    """A stored file that can be opened but not understood."""

    name = ""  # within the store


def stamp() -> dict[str, str]:
    """Who writes and when, so that the files of a faulty release can be found."""
    time = datetime.datetime.now(datetime.UTC).isoformat(timespec="microseconds")
    return {"writer": __version__, "time": time}


def time_of(stamped: Mapping[str, Any]) -> float:
    return datetime.datetime.fromisoformat(stamped["time"]).timestamp()


class Files:
    """Lists a folder of results once, and then follows its own writes and what it is told."""

    def __init__(self, url: str) -> None:
        self.url = url
        self.damaged: dict[str, str] = {}  # what is wrong with each file that was found so
        self._fs, self._root = open_url(url)
        self.local = isinstance(self._fs, LocalFileSystem)
        self._sizes: dict[str, dict[str, int | None]] = {}  # by folder and name
        self._footers: dict[str, Footer | None] = {}
        self._listing = threading.RLock()
        self._repair_note: Callable[[str], None] | None = None

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}"

    def names(self, folder: str) -> list[str]:
        """What is committed in a folder, sorted, as names relative to the root."""
        with self._listing:
            return sorted(self._listed(folder))

    def exists(self, name: str) -> bool:
        return name in self._listed(posixpath.dirname(name))

    def _listed(self, folder: str) -> dict[str, int | None]:
        with self._listing:
            if folder in self._sizes:
                return self._sizes[folder]
            found = []
            with contextlib.suppress(FileNotFoundError), as_os_errors(self._fs):
                found = self._fs.ls(self._path(folder), detail=not self.local)
            sizes = dict.fromkeys(found) if self.local else {f["name"]: f["size"] for f in found}
            listed = {
                f"{folder}/{leaf}": size
                for path, size in sizes.items()
                if (leaf := path.rpartition("/")[2]) and not leaf.startswith(".")
            }
            if f"{folder}/".startswith(RESULTS) and folder not in ("captions", "claims"):
                self._sizes[folder] = listed
            return listed

    def walk(self) -> dict[str, int]:
        """The size of every file, drafts included."""
        with as_os_errors(self._fs):
            found = self._fs.find(self._root, detail=True)
        return {path[len(self._root) + 1 :]: info["size"] for path, info in found.items()}

    def forget(self, prefix: str = "") -> None:
        """Looks again at what other processes may have written."""
        with self._listing:
            self._sizes = {k: v for k, v in self._sizes.items() if not k.startswith(prefix)}
            self._footers = {k: v for k, v in self._footers.items() if not k.startswith(prefix)}

    def written(self, name: str) -> None:
        """Hears that a file was committed, here or by another process."""
        with self._listing:
            self._sizes.get(posixpath.dirname(name), {})[name] = None
            self._footers.pop(name, None)

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError), as_os_errors(self._fs):
            self._fs.rm_file(self._path(name))
        with self._listing:
            self._sizes.get(posixpath.dirname(name), {}).pop(name, None)
            self._footers.pop(name, None)

    @contextlib.contextmanager
    def _commit(self, name: str, create_only: bool = False) -> Iterator[BinaryIO]:
        try:
            if self.local:
                path = Path(self._path(name))
                with replacing(path, create_only=create_only) as draft, draft.open("wb") as stream:
                    yield stream
            else:
                # A buffered upload that is interrupted still commits, so finish the file here.
                with tempfile.TemporaryDirectory() as folder:
                    with (draft := Path(folder, "draft")).open("wb") as stream:
                        yield stream
                    mode = "create" if create_only else "overwrite"
                    with as_os_errors(self._fs):
                        self._fs.put_file(str(draft), self._path(name), mode=mode)
        except OSError as error:
            if is_disk_full(error):
                place = self.url if self.local else f"{self.url} or {tempfile.gettempdir()}"
                raise DiskFull.at(place) from None
            raise
        self.written(name)

    def read_json(self, name: str) -> Any:
        """None if there is no such file."""
        try:
            with as_os_errors(self._fs):
                data = self._fs.cat_file(self._path(name))
            return json.loads(data)
        except FileNotFoundError:
            return None
        except ValueError as error:
            raise self.found_damaged(name, describe(error)) from None

    def write_json(self, name: str, value: Any, *, create_only: bool = False) -> None:
        with self._commit(name, create_only) as stream:
            stream.write(json.dumps(value, indent=1, sort_keys=True).encode())

    def create_json(self, name: str, value: Any) -> None:
        """Raises `FileExistsError` rather than replace a file."""
        self.write_json(name, value, create_only=True)

    def ensure_json(self, name: str, value: Any) -> Any:
        """Writes the file unless it exists, and returns what it holds."""
        if (stored := self.read_json(name)) is not None:
            return stored
        with contextlib.suppress(FileExistsError):
            self.create_json(name, value)
        return self.read_json(name)

    @contextlib.contextmanager
    def parquet(self, name: str) -> Iterator[Parquet]:
        stream: Any
        if self.local:
            stream = open(self._path(name), "rb")  # noqa: SIM115
        else:
            with as_os_errors(self._fs):
                size = self._sizes.get(posixpath.dirname(name), {}).get(name)
                size = self._fs.size(self._path(name)) if size is None else size
            stream = RemoteFile(self._fs, self._path(name), size)
        with stream:
            yield Parquet(stream, lambda why: self.found_damaged(name, why))

    def read_table(self, name: str, columns: list[str] | None = None) -> pa.Table:
        with self.parquet(name) as file:
            return file.read(columns)

    def footer(self, name: str) -> Footer | None:
        """What the writer noted. None if the file is absent or damaged, and so must be made."""
        result = name.startswith(RESULTS)
        with contextlib.suppress(KeyError):
            return self._footers[name]
        if result and not self.exists(name):
            return None
        try:
            with self.parquet(name) as file:
                footer = file.footer()
        except (FileNotFoundError, DamagedFile):
            return None
        if result:
            self._footers[name] = footer
        return footer

    @contextlib.contextmanager
    def table_writer(
        self, name: str, schema: pa.Schema, footer: Mapping[str, Any]
    ) -> Iterator[pq.ParquetWriter]:
        """`footer` is read when the block ends. It gets a `write_id` that no other file has."""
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
            noted = json.dumps({"write_id": uuid.uuid4().hex, **stamp(), **footer})
            writer.add_key_value_metadata({FOOTER_KEY: noted})

    def write_table(self, name: str, table: pa.Table, footer: Mapping[str, Any]) -> None:
        with self.table_writer(name, table.schema, footer) as writer:
            writer.write_table(table)

    @contextlib.contextmanager
    def repairing(self, note: Callable[[str], None]) -> Iterator[None]:
        """For the holder of the run lock: a result that is found damaged is named and removed."""
        self.forget()
        self._repair_note = note
        try:
            yield
        finally:
            self._repair_note = None

    def found_damaged(self, name: str, why: str) -> DamagedFile:
        """From here on, the file counts as absent."""
        message = self.damaged[name] = f"{self.url}/{name} is damaged ({why})"
        if name.startswith(RESULTS):
            self._footers[name] = None
            if self._repair_note:
                self._repair_note(f"{message}. It is made again.")
                self._discard(name)
        error = DamagedFile(message)
        error.name = name
        return error

    def _discard(self, name: str) -> None:
        if name.startswith(_COSTLY):  # some of it may be worth saving by hand
            with contextlib.suppress(OSError), self._commit(f"damaged/{name}") as copy:
                copy.write(self._fs.cat_file(self._path(name)))
        self.remove(name)
