"""Copies of a remote source's sidecars and manifests, so that a rescan fetches only the changed."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa

from caption_assets.sources.base import extension, is_image
from caption_assets.sources.files import Entry
from caption_assets.sources.ranges import THREADS
from caption_assets.store.listings import ListingFiles

_SCHEMA = pa.schema({"name": pa.binary(), "signature": pa.string(), "data": pa.large_binary()})
_BATCH = 512  # files that are fetched together
_SIDECAR_BYTES = 1 << 20  # a larger file is fetched only when it is asked for
_MOST_BYTES = 256 << 20  # a larger file is not copied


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
            if entry.size > min(limit, _MOST_BYTES):
                return self._download(entry, limit)
            batch = [entry, *self._take_next(entry)]
            with ThreadPoolExecutor(THREADS) as pool:
                fetched = pool.map(self._download, batch, itertools.repeat(limit))
                self._copies |= {e: d for e, d in zip(batch, fetched, strict=True) if d is not None}
        data = self._copies.get(entry)
        return None if data is None or len(data) > limit else data

    def keep(self, entry: Entry) -> None:
        if entry.size <= _MOST_BYTES and entry.is_versioned:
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

    def _take_next(self, entry: Entry) -> Iterator[Entry]:
        waiting = self._unfetched[extension(entry.name)]
        waiting.pop(entry, None)
        for other in list(itertools.islice(waiting, _BATCH)):
            del waiting[other]
            yield other
