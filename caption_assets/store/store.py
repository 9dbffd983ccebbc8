"""The store's layout, and its record of scans and pinned models."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from caption_assets.errors import UsageError, describe
from caption_assets.store.files import Files
from caption_assets.store.fingerprints import Spec, fingerprint

FORMAT = 1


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
class Pin:
    version: str  # names a model's weights exactly
    model_type: str | None


def shard_key(index: int) -> str:
    return f"{index:06d}"


def shard_file(key: str) -> str:
    return f"shards/{key}.parquet"


def resized_file(resize: str, key: str) -> str:
    return f"resized/{resize}/{key}.parquet"


def captions_file(captions: str, key: str) -> str:
    return f"captions/{captions}/{key}.parquet"


def merged_file(key: str) -> str:
    return f"merged/{key}.parquet"


class Store:
    def __init__(self, url: str) -> None:
        self.files = Files(url)
        try:
            header = self.files.read_json("store.json")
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
        added = []
        retired: dict[str, set[str]] = defaultdict(set)
        for name in self.files.names("scans"):
            scan = self.files.read_json(name)
            added += scan["shards"]
            for key, ids in scan["retired"].items():
                retired[key].update(ids)
        return [
            Shard(entry["key"], entry["source"], entry["size"], frozenset(retired[entry["key"]]))
            for entry in added
        ]

    def scanned(self) -> dict[str, dict[str, Any]]:
        """What the latest scan that changed anything noted of each source."""
        scans = (self.files.read_json(name)["sources"] for name in self.files.names("scans"))
        return {name: found for scan in scans for name, found in scan.items()}

    def commit_scan(
        self, shards: list[Shard], retired: Mapping[str, list[str]], notes: Mapping[str, Any]
    ) -> None:
        entries = [{"key": s.key, "source": s.source, "size": s.size} for s in shards]
        name = f"scans/{len(self.files.names('scans')) + 1:06d}.json"
        self.files.create_json(name, {"shards": entries, "retired": retired, **notes})

    def pinned(self, pin_key: str) -> Pin | None:
        pin = self.files.read_json(f"models/{fingerprint(pin_key)}.json")
        return pin and Pin(pin["version"], pin["model_type"])

    def pin(self, pin_key: str, pin: Pin) -> Pin:
        """The one that holds from now on: this one, unless another was pinned first."""
        self.create()
        name = f"models/{fingerprint(pin_key)}.json"
        stored = self.files.ensure_json(name, {"model": pin_key, **asdict(pin)})
        return Pin(stored["version"], stored["model_type"])

    def save_spec(self, stage: str, spec: Spec) -> None:
        self.files.ensure_json(f"{stage}/{fingerprint(spec)}/spec.json", spec)

    def spec(self, stage: str, its_fingerprint: str) -> Spec | None:
        return self.files.read_json(f"{stage}/{its_fingerprint}/spec.json")
