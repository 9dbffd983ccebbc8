"""The store's layout, and its record of scans and pinned models."""

import contextlib
import re
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from caption_assets.errors import UsageError, describe
from caption_assets.store.files import DamagedFile, Files, stamp, time_of
from caption_assets.store.fingerprints import Spec, fingerprint
from caption_assets.system.urls import as_os_errors

FORMAT = 1
_INDEX_PREFIX = "listings/index-"


@dataclass(frozen=True)
class Shard:
    """A fixed list of images. Those removed or changed since are retired, not taken out."""

    key: str
    source: str
    size: int
    retired: frozenset[str] = frozenset()

    @property
    def live(self) -> int:
        return self.size - len(self.retired)


@dataclass(frozen=True)
class Timeline:
    """The times of the scans that added each shard and retired each image."""

    arrived: dict[str, float]  # by shard
    retired: dict[tuple[str, str], float]  # by shard and image id


@dataclass(frozen=True)
class Pin:
    version: str  # names a model's weights exactly
    model_type: str | None


def shard_key(index: int) -> str:
    return f"{index:06d}"


def shard_file(key: str) -> str:
    return f"shards/{key}.parquet"


def resized_file(resize: str, key: str) -> str:
    return f"resized/{resize}/{key}.parquet"


def listing_file(source: str, container: str) -> str:
    return f"listings/{fingerprint([source, container])}.parquet"


def index_file(source: str) -> str:
    return f"{_INDEX_PREFIX}{fingerprint(source)}.parquet"


def chunk_folder(area: str, its_fingerprint: str) -> str:
    return f"chunks/{area}/{its_fingerprint}"


def merged_file(key: str) -> str:
    return f"merged/{key}.parquet"


def shard_of(name: str) -> str:
    """The key in the name of a shard's file or chunk."""
    return re.split(r"[-.]", name.rpartition("/")[2])[0]


class StoreFiles(Files):
    """Adds what lets a scan trust shard files without reading them."""

    def shard_versions(self) -> dict[str, str]:
        """For each shard's file, a text that changes when it is written to. Takes one listing."""
        found = []
        with contextlib.suppress(FileNotFoundError), as_os_errors(self._fs):
            found = self._fs.ls(self._path("shards"), detail=True)
        fields = ("size", "mtime", "ETag", "etag")
        return {shard_of(f["name"]): " ".join(str(f.get(k, "")) for k in fields) for f in found}

    def found_damaged(self, name: str, why: str) -> DamagedFile:
        """A damaged shard voids the scans' indexes, so that the next scan reads and replaces it."""
        if name.startswith("shards/"):
            with contextlib.suppress(OSError):
                for file in self.names("listings"):
                    if file.startswith(_INDEX_PREFIX):
                        self.remove(file)
        return super().found_damaged(name, why)


class Store:
    def __init__(self, url: str) -> None:
        self.files = StoreFiles(url)
        self._saved: set[str] = set()
        self._saving = threading.Lock()  # shards are resized on several threads
        self._read_scans: dict[str, dict[str, Any]] = {}  # they never change
        try:
            header = self.files.read_json("store.json")
        except DamagedFile as error:
            whole = f'{{"format": {FORMAT}}}'
            raise UsageError(
                f"{error}. If this version made the store, write {whole} in it."
            ) from None
        except OSError as error:
            raise UsageError(
                f"Cannot read the store at {url}: {describe(error)}. "
                "Check `store` in captions.toml, and your access to it."
            ) from None
        if header is not None and header.get("format") != FORMAT:
            raise UsageError(
                f"The store at {url} has format {header.get('format')}, and this version reads "
                f"format {FORMAT}. Upgrade caption-assets."
            )

    def create(self) -> None:
        self.files.ensure_json("store.json", {"format": FORMAT})

    def shards(self) -> list[Shard]:
        """In order. A shard exists once a scan names it; a file alone is a crashed scan's."""
        added, dropped = [], set()
        retired: dict[str, set[str]] = defaultdict(set)
        for scan in self._scans():
            added += scan["shards"]
            dropped.update(scan["dropped"])
            for key, ids in scan["retired"].items():
                retired[key].update(ids)
        return [
            Shard(key, entry["source"], 0)
            if (key := entry["key"]) in dropped
            else Shard(key, entry["source"], entry["size"], frozenset(retired[key]))
            for entry in added
        ]

    def scanned(self) -> dict[str, dict[str, Any]]:
        """What the latest scan that changed anything noted of each source."""
        return {name: found for scan in self._scans() for name, found in scan["sources"].items()}

    def timeline(self) -> Timeline:
        timeline = Timeline({}, {})
        for scan in self._scans():
            time = time_of(scan)
            timeline.arrived.update((shard["key"], time) for shard in scan["shards"])
            for key, ids in scan["retired"].items():
                timeline.retired.update(((key, id), time) for id in ids)
        return timeline

    def _scans(self) -> Iterator[dict[str, Any]]:
        """A damaged one is left out. The next scan then finds again what it had found."""
        for name in self.files.names("scans"):
            if name not in self._read_scans:
                with contextlib.suppress(DamagedFile):
                    self._read_scans[name] = self.files.read_json(name)
            if scan := self._read_scans.get(name):
                if "writer" not in scan:
                    raise UsageError(
                        f"The store at {self.files.url} is from before the first release, whose "
                        "format differs. Move it away, or choose another --project."
                    )
                yield scan

    def next_index(self, folder: str, first: int) -> int:
        """A number is never used twice, as results may lie under it."""
        used = [int(key) for key in map(shard_of, self.files.names(folder)) if key.isdigit()]
        return max([first - 1, *used]) + 1

    def commit_scan(
        self, shards: list[Shard], retired: Mapping[str, list[str]], notes: Mapping[str, Any]
    ) -> None:
        entries = [{"key": s.key, "source": s.source, "size": s.size} for s in shards]
        name = f"scans/{self.next_index('scans', 1):06d}.json"
        self.files.create_json(name, {"shards": entries, "retired": retired, **stamp(), **notes})

    def pinned(self, pin_key: str) -> Pin | None:
        try:
            pin = self.files.read_json(f"pins/{fingerprint(pin_key)}.json")
        except DamagedFile as error:  # not mended unasked, as the newest commit may be another
            raise UsageError(f"{error}. Delete it to pin {pin_key[:200]} anew.") from None
        return pin and Pin(pin["version"], pin["model_type"])

    def pins(self) -> dict[str, Pin]:
        """All but the damaged ones, by key."""
        found = {}
        for name in self.files.names("pins"):
            with contextlib.suppress(DamagedFile):
                if pin := self.files.read_json(name):
                    found[pin["key"]] = Pin(pin["version"], pin["model_type"])
        return found

    def pin(self, pin_key: str, pin: Pin) -> Pin:
        """The one that holds from now on: this one, unless another was pinned first."""
        self.create()
        name = f"pins/{fingerprint(pin_key)}.json"
        stored = self.files.ensure_json(name, {"key": pin_key, **asdict(pin)})
        return Pin(stored["version"], stored["model_type"])

    def save_spec(self, area: str, spec: Spec) -> None:
        name = f"{area}/{fingerprint(spec)}/spec.json"
        with self._saving:
            if name not in self._saved and self.spec(area, fingerprint(spec)) is None:
                self.files.write_json(name, spec)
            self._saved.add(name)

    def specs(self, area: str) -> dict[str, Spec | None]:
        """By the fingerprint of each folder of results. None where its spec.json is lost."""
        names = [folder.rpartition("/")[2] for folder in self.files.names(area)]
        return {name: self.spec(area, name) for name in names}

    def spec(self, area: str, its_fingerprint: str) -> Spec | None:
        with contextlib.suppress(DamagedFile):
            return self.files.read_json(f"{area}/{its_fingerprint}/spec.json")
        return None
