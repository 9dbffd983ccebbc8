"""The files that a source's path names: a folder, one file, a glob or a brace range."""

import datetime
import functools
import io
import itertools
import os
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, BinaryIO

import pyarrow as pa
from braceexpand import braceexpand
from fsspec.implementations.local import LocalFileSystem
from fsspec.spec import AbstractBufferedFile

from caption_assets.errors import UsageError
from caption_assets.sources.base import CLUTTER, MISSING, SPECIAL, extension, is_clutter, is_image
from caption_assets.sources.files import Entry, local_signature
from caption_assets.sources.streams import THREADS, Blocks, Fetch, RangeFile
from caption_assets.store.listings import ListingFiles
from caption_assets.system.locks import temporary_folder
from caption_assets.system.urls import as_os_errors, open_url

_VERSION_FIELDS = (
    *("blob_id", "ETag", "etag", "mtime"),
    *("LastModified", "last_modified", "Last-Modified", "created"),
)
_MAGIC = re.compile(r"[*?\[{]")
_OBJECT_STORES = frozenset({"s3", "gs", "az", "hf"})
_MOST_EXPANSIONS = 1_000_000
_KEPT_BYTES = 64 << 20  # of remote containers, so that listing and then reading fetches once


class Tree:
    def __init__(self, url: str, exclude: Collection[str] = ()) -> None:
        """`exclude` has folders that are never entered: the project's own."""
        self.url = url
        self.fs, path = open_url(url)
        self.local = isinstance(self.fs, LocalFileSystem)
        self._copies: Copies | None = None
        self._copies_in: ListingFiles | None = None
        self._others: list[Tree] = []
        self._kept: dict[Entry, Blocks] = {}
        self._room = _KEPT_BYTES
        self._exclude = {os.path.realpath(open_url(folder)[1]) for folder in exclude}
        self.fs.invalidate_cache()  # the Hub's file system remembers listings whatever it is told
        with as_os_errors(self.fs):
            self._find_root(path)

    def _find_root(self, path: str) -> None:
        # The root is the deepest folder that holds all that the path names.
        self.root, self._pattern = path.rstrip("/") or "/", ""
        while _MAGIC.search(self.root) and not self.fs.exists(self.root):
            self.root, last = posixpath.split(self.root)
            self._pattern = posixpath.join(last, self._pattern).rstrip("/")
        self._is_pattern = bool(self._pattern)
        real = f"{os.path.realpath(self.root)}/"
        self._exclude = {folder for folder in self._exclude if not real.startswith(f"{folder}/")}
        if not self._pattern and self._is_file(self.root):
            self.root, self._pattern = posixpath.split(self.root)

    def _is_file(self, path: str) -> bool:
        if "http" in self._protocols:  # where `isfile` starts a download
            return self.signature(path) != MISSING
        return self.fs.isfile(path)

    @property
    def is_folder(self) -> bool:
        return not self._pattern

    @property
    def _protocols(self) -> tuple[str, ...]:
        return (self.fs.protocol,) if isinstance(self.fs.protocol, str) else self.fs.protocol

    def path(self, name: str) -> str:
        """An absolute name or a URL stays as it is."""
        return (
            name if "://" in name and re.match(r"\w+://", name) else posixpath.join(self.root, name)
        )

    def open(self, name: str) -> BinaryIO:
        if self.local:
            return open(self.path(name), "rb")
        return self.fs.open(self.path(name), "rb")

    def keep_copies(self, files: ListingFiles, name: str = "") -> None:
        """For one scan: `read` fetches no remote file that an earlier scan has read."""
        self._copies_in, self._others = files, []
        self._copies = None if self.local else Copies(self._download, files, name)

    def keep_copy(self, entry: Entry) -> None:
        """Of a container that every scan opens."""
        if self._copies:
            self._copies.keep(entry)

    def save_copies(self) -> None:
        for tree in (self, *self._others):
            if tree._copies:
                tree._copies.save()

    def other(self, url: str) -> "Tree":
        """A tree whose copies are kept with this one's."""
        self._others.append(tree := self._open_other(url))
        if self._copies_in:
            tree.keep_copies(self._copies_in, url)
        return tree

    def _open_other(self, url: str) -> "Tree":
        return Tree(url)

    @contextmanager
    def open_container(self, entry: Entry) -> Iterator[BinaryIO | RangeFile]:
        if self.local:
            with self.open(entry.name) as file:
                yield file
        elif self._copies and (data := self._copies.get(entry)) is not None:
            yield io.BytesIO(data)
        else:
            if entry not in self._kept and entry.size <= self._room:
                self._kept[entry] = []
                self._room -= entry.size
            # Parquet is read in exact ranges, and reading ahead would fetch the pixels between.
            exact = entry.name.lower().endswith((".parquet", ".pq"))
            with as_os_errors(self.fs):
                file = self.fs.open(self.path(entry.name), "rb", cache_type="none")
            with file:
                fetch = self._fetcher(entry.name, file)
                yield RangeFile(fetch, entry.size, not exact, self._kept.get(entry))

    def _fetcher(self, name: str, file: BinaryIO) -> Fetch:
        # An open file is tied to one version on S3. Over HTTP it would insist on ranges.
        if isinstance(file, AbstractBufferedFile) and "http" not in self._protocols:
            return file._fetch_range
        return functools.partial(self.fs.cat_file, self.path(name))

    def read(self, name: str, limit: int) -> bytes | None:
        """None if it has more than `limit` bytes."""
        if not self._copies:
            return self._stream(name, limit)
        entry = self._copies.entry(name) or Entry(name, self.signature(name))
        return self._copies.read(entry, limit)

    @contextmanager
    def rereading(self, entry: Entry) -> Iterator[Callable[[], BinaryIO]]:
        """Yields a function that opens a large file anew. A remote one is fetched only once."""
        if self.local:
            yield lambda: self.open(entry.name)
        elif (data := self.read(entry.name, _MOST_BYTES)) is not None:
            yield lambda: io.BytesIO(data)
        else:
            with temporary_folder() as folder:
                with as_os_errors(self.fs):
                    self.fs.get_file(self.path(entry.name), str(folder / "copy"))
                yield lambda: (folder / "copy").open("rb")

    def _download(self, entry: Entry, limit: int) -> bytes | None:
        """As `read`, of a remote file, in one request."""
        if entry.size > limit:
            return None
        with as_os_errors(self.fs):
            if entry.size and len(data := self.fetch(entry)) == entry.size:
                return data
            return b"" if entry.signature[:2] == "0:" else self._stream(entry.name, limit)

    def fetch(self, entry: Entry) -> bytes:
        """A remote file, which has changed if this is not of the entry's size."""
        # With no range, clients first ask for the size. One more byte shows that it has grown.
        span = {"start": 0, "end": entry.size + 1} if entry.size else {}
        with as_os_errors(self.fs):
            return self.fs.cat_file(self.path(entry.name), **span)

    def _stream(self, name: str, limit: int) -> bytes | None:
        with self.open(name) as stream:
            data = stream.read(min(limit, 1 << 20) + 1)  # a buffer of `limit` is made up front
            while len(data) <= limit and (
                more := stream.read(min(limit + 1 - len(data), 64 << 20))
            ):
                data += more
        return data if len(data) <= limit else None

    def signature(self, name: str) -> str:
        """Of the file as it is now."""
        if self.local:
            return local_signature(self.path(name))
        try:
            with as_os_errors(self.fs):
                return _remote_signature(self.fs.info(self.path(name)))
        except FileNotFoundError:
            return MISSING

    def entries(self, skipped: Counter[str]) -> Iterator[Entry]:
        """In a stable order."""
        with as_os_errors(self.fs):
            yield from map(self._noted, self._entries(skipped))

    def _noted(self, entry: Entry) -> Entry:
        if self._copies:
            self._copies.listed(entry)
        return entry

    def _entries(self, skipped: Counter[str]) -> Iterator[Entry]:
        if self.is_folder:
            if not self.fs.isdir(self.root):
                raise self.missing(self.url)
            yield from self._walk("", {os.path.realpath(self.root)}, skipped, self._lister())
            return
        seen: set[str] = set()
        for name in self._matches(skipped) if self._is_pattern else [self._pattern]:
            found = [Entry(name, self.signature(name))]
            if found[0].signature == MISSING and not os.path.islink(self.path(name)):
                raise self.missing(self.path(name))
            if found[0].signature == SPECIAL and self.fs.isdir(self.path(name)):
                found = list(
                    self._walk(
                        f"{name}/", {os.path.realpath(self.path(name))}, skipped, self.children
                    )
                )
            yield from (entry for entry in found if entry.name not in seen)
            seen.update(entry.name for entry in found)

    def children(self, prefix: str) -> list[Entry]:
        """Of one folder, sorted. A folder's signature is `SPECIAL`."""
        folder = self.path(prefix).rstrip("/") or "/"
        if self.local:
            return list(self._local_children(prefix))
        # An object store may list a marker for the folder itself.
        infos = {info["name"].rstrip("/"): info for info in self.fs.ls(folder, detail=True)}
        return [
            self._noted(Entry(prefix + posixpath.basename(path), _remote_signature(infos[path])))
            for path in sorted(infos.keys() - {folder})
        ]

    def _local_children(self, prefix: str) -> Iterator[Entry]:
        folder = self.path(prefix).rstrip("/") or "/"
        for name in sorted(os.listdir(folder)):
            yield Entry(prefix + name, local_signature(f"{folder}/{name}"))

    @staticmethod
    def missing(path: str) -> UsageError:
        return UsageError(
            f"{path} does not exist. Check its spelling and that its disk is mounted. "
            "If a source has moved, edit its path in captions.toml."
        )

    def _matches(self, skipped: Counter[str]) -> Iterator[str]:
        try:
            parts = list(itertools.islice(braceexpand(self._pattern), _MOST_EXPANSIONS + 1))
        except ValueError:  # unbalanced braces
            raise self.missing(self.url) from None
        if len(parts) > _MOST_EXPANSIONS:
            raise UsageError(f"{self.url} names over {_MOST_EXPANSIONS:,} files. Use a * instead.")
        # A web server need not list the folder of the files that a range names.
        if (self.local or re.search(r"[*?\[]", self._pattern)) and not self.fs.isdir(self.root):
            raise self.missing(self.root)
        root, start = _MAGIC.sub(r"[\g<0>]", self.root), len(self.root.rstrip("/")) + 1
        for part in parts:
            if not re.search(r"[*?\[]", part) or self.fs.exists(self.path(part)):
                yield part
                continue
            for path in sorted(self.fs.glob(posixpath.join(root, part))):
                inside = any(
                    f"{os.path.realpath(path)}/".startswith(f"{e}/") for e in self._exclude
                )
                if any(map(is_clutter, path[start:].split("/"))):
                    skipped[CLUTTER] += 1
                elif not inside:
                    yield path[start:].rstrip("/")

    def _lister(self) -> Callable[[str], Iterable[Entry]]:
        """An object store lists all its folders in one pass, a thousand objects to a call."""
        if _OBJECT_STORES.isdisjoint(self._protocols):
            return self._local_children if self.local else self.children
        folders: dict[str, dict[str, str]] = defaultdict(dict)
        found = self.fs.find(self.root, detail=True)
        while found:  # frees each as it goes
            path, info = found.popitem()
            name, signature = path[len(self.root) + 1 :], _remote_signature(info)
            while name and not name.endswith("/"):
                parent = name.rpartition("/")[0]
                if folders[parent].get(name) != SPECIAL:  # a marker may have its folder's name
                    folders[parent][name] = signature
                name, signature = parent, SPECIAL
        return lambda prefix: list(map(Entry._make, sorted(folders[prefix[:-1]].items())))

    def _walk(
        self,
        prefix: str,
        above: set[str],
        skipped: Counter[str],
        children: Callable[[str], Iterable[Entry]],
    ) -> Iterator[Entry]:
        for entry in children(prefix):
            if is_clutter(entry.name.rpartition("/")[2]):
                skipped[CLUTTER] += 1
            elif entry.signature != SPECIAL:
                yield entry
            elif self.local and not os.path.isdir(self.path(entry.name)):
                skipped["pipes and devices"] += 1
            elif (real := os.path.realpath(self.path(entry.name))) in above:
                skipped["links back to a parent folder"] += 1
            elif self.local and not os.access(real, os.R_OK | os.X_OK):
                skipped["folders that you may not read"] += 1
            elif real not in self._exclude:
                yield from self._walk(f"{entry.name}/", above | {real}, skipped, children)


def _remote_signature(info: Mapping[str, Any]) -> str:
    if info["type"] != "file":
        return SPECIAL
    version = next((info[key] for key in _VERSION_FIELDS if info.get(key)), "")
    if isinstance(version, datetime.datetime):  # a listing may give the same time as a number
        version = version.timestamp()
    return f"{info['size']}:{version}"


_SCHEMA = pa.schema({"name": pa.binary(), "signature": pa.string(), "data": pa.large_binary()})
_BATCH = 512  # files that are fetched together
_SIDECAR_BYTES = 1 << 20  # a larger file is fetched only when it is asked for
_MOST_BYTES = 256 << 20  # of all copies larger than that, together


class Copies:
    """For one scan."""

    def __init__(
        self, download: Callable[[Entry, int], bytes | None], files: ListingFiles, name: str
    ) -> None:
        """`download` takes a limit, as `read` does. `name` takes the place of a container's."""
        self._download, self._files, self._name = download, files, name
        self._listed: dict[str, Entry] = {}
        self._unfetched: dict[str, dict[Entry, None]] = defaultdict(dict)  # by extension, in order
        self._copies: dict[Entry, bytes] = {}
        if table := files.table(name):
            for file, signature, data in zip(*table.to_pydict().values(), strict=True):
                self._copies[Entry(file.decode(errors="surrogatepass"), signature)] = data
        self._saved = set(self._copies)

    def listed(self, entry: Entry) -> None:
        """Hears of each file that the tree comes across."""
        if not is_image(entry.name):
            self._listed[entry.name] = entry
            if entry not in self._copies and entry.is_file and entry.size <= _SIDECAR_BYTES:
                self._unfetched[extension(entry.name)][entry] = None

    def get(self, entry: Entry) -> bytes | None:
        """With no request."""
        return self._copies.get(entry)

    def entry(self, name: str) -> Entry | None:
        return self._listed.get(name)

    def read(self, entry: Entry, limit: int) -> bytes | None:
        """None if it has more than `limit` bytes. One .txt brings the next ones with it."""
        self._listed[entry.name] = entry
        if entry not in self._copies:
            if entry.size > limit or not self._has_room(entry):
                return self._download(entry, limit)
            batch = [entry, *self._take_next(entry)]
            with ThreadPoolExecutor(THREADS) as pool:
                fetched = pool.map(self._download, batch, itertools.repeat(limit))
                self._copies |= {e: d for e, d in zip(batch, fetched, strict=True) if d is not None}
        data = self._copies.get(entry)
        return None if data is None or len(data) > limit else data

    def keep(self, entry: Entry) -> None:
        if entry.is_versioned and self._has_room(entry):
            self.read(entry, _MOST_BYTES)

    def save(self) -> None:
        """Those that are still in the source, and whose signature would show a change."""
        kept = {
            entry: data
            for entry, data in self._copies.items()
            if self._listed.get(entry.name) == entry
            and entry.is_versioned
            and len(data) == entry.size
        }
        if kept.keys() != self._saved:
            names = [entry.name.encode(errors="surrogatepass") for entry in kept]
            columns = [names, [entry.signature for entry in kept], list(kept.values())]
            self._files.put(self._name, pa.table(columns, schema=_SCHEMA), {})
            self._saved = set(kept)

    def _has_room(self, entry: Entry) -> bool:
        """A large file's outdated copy does not count, as `save` drops it."""
        if entry.size <= _SIDECAR_BYTES:
            return True
        held = [e.size for e in self._copies if self._listed.get(e.name) == e and e != entry]
        return entry.size + sum(size for size in held if size > _SIDECAR_BYTES) <= _MOST_BYTES

    def _take_next(self, entry: Entry) -> Iterator[Entry]:
        waiting = self._unfetched[extension(entry.name)]
        waiting.pop(entry, None)
        for other in list(itertools.islice(waiting, _BATCH)):
            del waiting[other]
            yield other
