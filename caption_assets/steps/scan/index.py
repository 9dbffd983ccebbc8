"""The index that lets a rescan skip unchanged containers, and the shards that hold their images.

It has a row for each container whose images are all in live shards, exactly as they were listed.
It holds only for the shards and settings that it was written for. If it is outdated, damaged or
missing, as after a kill, the scan compares every image and writes it again.
"""

import contextlib
import json
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import pyarrow as pa

from caption_assets.sources.containers import container_name
from caption_assets.sources.packed import PackedFiles, Summary
from caption_assets.steps.workspace import Workspace
from caption_assets.store.files import DamagedFile
from caption_assets.store.fingerprints import fingerprint
from caption_assets.store.parquet import tuples
from caption_assets.store.store import Shard, index_file, listing_file, shard_file


class _Row(NamedTuple):
    summary: Summary
    shards: dict[str, int]  # how many of the container's images each holds


class ContainerIndex:
    """One source's index, for one scan. Making it tells `files` which containers to skip."""

    def __init__(self, workspace: Workspace, source: str, files: PackedFiles) -> None:
        self._workspace, self._source, self._files = workspace, source, files
        self._rows: dict[str, _Row] = {}
        self._footer: dict[str, Any] = {}
        with (
            contextlib.suppress(FileNotFoundError, DamagedFile),
            workspace.files.parquet(index_file(source)) as file,
        ):
            self._rows = dict(map(_parse_row, file.read()["row"].to_pylist()))
            self._footer = file.footer()
        shards = source_shards(workspace, source)
        if self._footer.get("basis") == self._basis(shards):
            suspect = self._suspect_shards(shards)
            rows = self._rows.items()
            files.skip({name: row.summary for name, row in rows if suspect.isdisjoint(row.shards)})

    def skipped_images(self) -> Counter[str]:
        """For each shard, how many of its live images lie in the containers that were skipped."""
        counts: Counter[str] = Counter()
        for name in self._files.skipped:
            counts.update(self._rows[name].shards)
        return counts

    def save(self, postponed: Collection[str]) -> None:
        """Call it after the scan is committed. `postponed` containers have images that wait."""
        rows = {name: self._rows[name] for name in self._files.skipped}
        summaries = self._files.summaries
        if not (rows or summaries):
            return
        shards, skipped = source_shards(self._workspace, self._source), self.skipped_images()
        versions = self._workspace.files.shard_versions()
        held: dict[str, dict[str, int]] = defaultdict(dict)
        for shard in shards:
            if shard.live != skipped[shard.key]:
                for name, count in _live_containers(self._workspace, shard).items():
                    held[name][shard.key] = count
        for name, summary in summaries.items():
            if name not in postponed and sum(held[name].values()) == summary.images:
                rows[name] = _Row(summary, held[name])
        footer = {
            "basis": self._basis(shards),
            "shards": {shard.key: versions.get(shard.key) for shard in shards},
        }
        if rows != self._rows or not footer.items() <= self._footer.items():
            texts = [
                json.dumps([name, vars(row.summary), row.shards]) for name, row in rows.items()
            ]
            table = pa.table({"row": pa.array(texts, pa.large_string())})
            self._workspace.files.write_table(index_file(self._source), table, footer)

    def _basis(self, shards: list[Shard]) -> str:
        states = [fingerprint([shard.key, shard.size, sorted(shard.retired)]) for shard in shards]
        return fingerprint([self._files.basis, states])

    def _suspect_shards(self, shards: list[Shard]) -> set[str]:
        """Those whose file was touched or lost, or that have images which could not be read yet."""
        versions = self._workspace.files.shard_versions()
        return {
            shard.key
            for shard in shards
            if versions.get(shard.key, "") != self._footer["shards"].get(shard.key)
            or pending_ids(self._workspace, shard)
        }


def _parse_row(text: str) -> tuple[str, _Row]:
    name, summary, shards = json.loads(text)
    return name, _Row(Summary(**summary), shards)


def source_shards(workspace: Workspace, source: str) -> list[Shard]:
    return [shard for shard in workspace.shards() if shard.source == source]


def pending_ids(workspace: Workspace, shard: Shard) -> set[str]:
    """The live images whose file changed while it was read. A scan takes them again."""
    footer = workspace.files.footer(workspace.resized_file(shard)) or {}
    return set(footer.get("pending_ids", ())) - shard.retired


def _live_containers(workspace: Workspace, shard: Shard) -> Counter[str]:
    """Counts a shard's live images by container. A damaged shard has none."""
    try:
        table = workspace.files.read_table(shard_file(shard.key), ["image_id", "locator"])
    except (FileNotFoundError, DamagedFile):
        return Counter()
    return Counter(container_name(at) for id, at in tuples(table) if id not in shard.retired)


def listings_in_use(workspace: Workspace) -> set[str]:
    """The files under `listings/` that the configured sources' live images still need."""
    used = set(map(index_file, workspace.sources))
    for shard in workspace.shards():
        if footer := workspace.files.footer(shard_file(shard.key)):
            names: Iterable[str] = footer.get("containers", [footer["container"]])
            if shard.retired and "containers" in footer:
                names = _live_containers(workspace, shard)
            used.update(listing_file(shard.source, name) for name in names)
    return used
