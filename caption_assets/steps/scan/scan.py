"""Records what has changed in the sources: new and changed images go into new shards."""

import contextlib
import hashlib
import itertools
import operator
import time
import zipfile
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from caption_assets.errors import UsageError
from caption_assets.sources.base import Member
from caption_assets.steps.progress import Progress
from caption_assets.steps.scan.changes import Changes, check, compare, heartbeat
from caption_assets.steps.scan.diff import COMPARED, Listing
from caption_assets.steps.workspace import Workspace
from caption_assets.store import schemas
from caption_assets.store.parquet import tuples
from caption_assets.store.store import Shard, shard_file, shard_key
from caption_assets.system.atomic import replacing
from caption_assets.system.hub_retries import announcing_waits
from caption_assets.system.locks import hold


def hold_back(workspace: Workspace, found: list[Changes], now: float) -> None:
    """Postpones incoming images that are too fresh, or too few for a shard.

    It remembers when each was first seen as it is now, by a digest of its row.
    """
    settings, file = workspace.config.schedule, workspace.project.scratch / "arrivals.npz"
    no_digests, no_times = np.empty(0, np.uint64), np.empty(0, float)
    old_digests, old_times = no_digests, no_times
    with (
        contextlib.suppress(OSError, ValueError, EOFError, zipfile.BadZipFile),
        np.load(file) as saved,
    ):
        order = saved["digests"].argsort()
        old_digests, old_times = saved["digests"][order], saved["times"][order]
    all_digests, all_times = [no_digests], [no_times]
    for changes in found:
        kinds = np.dtype([("digest", np.uint64), ("loose", bool)])
        rows = np.fromiter(((_digest(id, m), not m.container) for id, m in changes.incoming), kinds)
        first_seen = np.full(len(rows), float(now))
        if len(old_digests):
            at = old_digests.searchsorted(rows["digest"]).clip(max=len(old_digests) - 1)
            first_seen = np.where(old_digests[at] == rows["digest"], old_times[at], first_seen)
        waits = now - first_seen < settings.settle_seconds
        # A container is taken as soon as it has settled. Loose files gather, to fill a shard.
        loose = np.flatnonzero(rows["loose"] & ~waits)
        rest = loose[len(loose) - len(loose) % workspace.config.shard_size :]
        if len(rest) and now - first_seen[rest].min() < settings.gather_seconds:
            waits[rest] = True
        changes.postpone(waits)
        all_digests.append(rows["digest"])
        all_times.append(first_seen)
    with replacing(file) as draft, draft.open("wb") as stream:
        np.savez(stream, digests=np.concatenate(all_digests), times=np.concatenate(all_times))


def _digest(id: str, member: Member) -> int:
    text = ascii([id, *(getattr(member, name) for name in COMPARED)])
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


def scan(
    workspace: Workspace, progress: Progress, allow_removals: bool = False, *, patient: bool = False
) -> list[Changes]:
    """Scans all sources. It commits all or nothing, as the scan's record follows its shards.

    A `patient` scan leaves fresh files, and those too few for a shard, to a later one.
    """
    if not workspace.sources:
        raise UsageError("The project has no source. Add one with `caption-assets run FOLDER`.")
    with (
        hold(workspace.project.scan_lock, "another scan", progress.note),
        announcing_waits(progress.note),
    ):
        workspace.store.create()
        found = compare(workspace, remember=True, progress=progress)
        for changes in found:
            check(workspace, changes, allow_removals)
            changes.findings.add(workspace.label_findings[changes.source])
            for line in changes.describe():
                progress.note(line)
            names = workspace.labels[changes.source]
            if names and (unnamed := changes.labels - names.keys()):
                progress.note(
                    f"  {len(unnamed):,} labels, such as {min(unnamed)!r}, are not in "
                    f"{workspace.sources[changes.source].labels}, and stay as they are."
                )
        damaged = {
            name: why
            for name, why in workspace.files.damaged.items()
            if name.startswith(("scans/", "shards/"))
        }
        for why in damaged.values():
            progress.note(f"{why}. Its images are scanned again, and keep their captions.")
        with heartbeat(progress.detail, lambda: "writing shards"):
            if patient:
                hold_back(workspace, found, time.time())
            if any(changes.has_changes for changes in found):
                _commit(workspace, found)
            for changes in found:
                if changes.index:
                    changes.index.save(changes.postponed)
        for name in damaged:
            if name.startswith("scans/"):
                workspace.files.remove(name)
    return found


def shard_sizes(places: Iterable[tuple[str | bytes, int | None]], size: int) -> Iterator[int]:
    """Cuts images, given in order as (container, block), into shards. Yields each one's size.

    A container joins the shard before it if it fits there whole. A shard grows past `size` rather
    than end within a block. Loose files, whose container is empty, share none with containers.
    """
    held, last_container = 0, None
    for container, group in itertools.groupby(places, operator.itemgetter(0)):
        blocks = map(operator.itemgetter(1), group)
        first = list(itertools.islice(blocks, size))
        if held and not (container and last_container and held + len(first) <= size):
            yield held
            held = 0
        last_container, last_block = container, None
        for block in itertools.chain(first, blocks):
            if held >= size and (block is None or block != last_block):
                yield held
                held = 0
            held, last_block = held + 1, block
    if held:
        yield held


def _cut(incoming: Listing, size: int) -> Iterator[pa.Table]:
    """The incoming images, as one table for each new shard."""
    places = (row for t in incoming.tables() for row in tuples(t.select(["container", "block"])))
    tables = incoming.tables()
    parts: list[pa.Table] = []
    for count in shard_sizes(places, size):
        while sum(map(len, parts)) < count:
            parts.append(next(tables))
        table = pa.concat_tables(parts)
        yield table.slice(0, count)
        parts = [table.slice(count)]


def _commit(workspace: Workspace, found: list[Changes]) -> None:
    """Writes the new shards, and then the record that makes them exist."""
    first = workspace.store.next_index(
        "shards", max((int(s.key) + 1 for s in workspace.store.shards()), default=0)
    )
    added: list[Shard] = []
    for changes in found:
        for table in _cut(changes.incoming, workspace.config.shard_size):
            shard = Shard(shard_key(first + len(added)), changes.source, len(table))
            names = [n.as_py().decode(errors="surrogatepass") for n in table["container"].unique()]
            footer: dict[str, object] = {"source": shard.source, "container": names[0]}
            if len(names) > 1:
                footer["containers"] = names
            members = table.select(schemas.SHARD.names)
            workspace.files.write_table(shard_file(shard.key), members, footer)
            added.append(shard)
    workspace.store.commit_scan(
        added,
        {key: ids for changes in found for key, ids in changes.retired.items()},
        {
            "dropped": [key for changes in found for key in changes.dropped],
            "sources": {
                c.source: {
                    **c.counts(),
                    "path": workspace.sources[c.source].path,
                    "format": c.findings.format,
                    "layout": c.findings.layout,
                    "folder_labels": c.findings.folder_labels,
                    "skipped": c.findings.skipped,
                }
                for c in found
            },
        },
    )
