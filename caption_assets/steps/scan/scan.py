"""Records what has changed in the sources: new and changed images go into new shards."""

import contextlib
import hashlib
import time
import zipfile
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from caption_assets.errors import UsageError
from caption_assets.sources.base import Member, printable
from caption_assets.steps.progress import Progress
from caption_assets.steps.scan.changes import COMPARED, Changes, check, compare
from caption_assets.steps.workspace import Workspace
from caption_assets.store import schemas
from caption_assets.store.store import Shard, shard_file, shard_key
from caption_assets.system.atomic import replacing
from caption_assets.system.hub_retries import announcing_waits
from caption_assets.system.locks import hold


def hold_back(workspace: Workspace, found: list[Changes], now: float) -> None:
    """Takes what must wait out of the changes, and remembers when it was first seen."""
    settings, file = workspace.config.schedule, workspace.project.scratch / "arrivals.npz"
    earlier: dict[int, float] = {}
    with (
        contextlib.suppress(OSError, ValueError, EOFError, zipfile.BadZipFile),
        np.load(file) as saved,
    ):
        earlier = dict(zip(saved["digests"].tolist(), saved["times"].tolist(), strict=True))
    seen: dict[int, float] = {}
    for changes in found:
        ages = {}
        for id, member in changes.incoming:
            digest = _digest(id, member)
            seen[digest] = earlier.get(digest, now)
            ages[id] = now - seen[digest]
        settled = [(id, m) for id, m in changes.incoming if ages[id] >= settings.settle_seconds]
        # A container is a whole of its own. Loose files gather, to fill a shard.
        loose = [id for id, member in settled if not member.container]
        rest = loose[len(loose) - len(loose) % workspace.config.shard_size :]
        waiting = ages.keys() - {id for id, _ in settled}
        if rest and max(ages[id] for id in rest) < settings.gather_seconds:
            waiting.update(rest)
        changes.postpone(waiting)
    with replacing(file) as draft, draft.open("wb") as stream:
        np.savez(
            stream, digests=np.fromiter(seen, np.uint64), times=np.fromiter(seen.values(), float)
        )


def _digest(id: str, member: Member) -> int:
    text = ascii([id, *(getattr(member, name) for name in COMPARED)])
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


Incoming = list[tuple[str, Member]]


def scan(
    workspace: Workspace, progress: Progress, allow_removals: bool = False, *, patient: bool = False
) -> list[Changes]:
    """All sources or none: the scan's record is written last.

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
        if patient:
            hold_back(workspace, found, time.time())
        damaged = {
            name: why
            for name, why in workspace.files.damaged.items()
            if name.startswith(("scans/", "shards/"))
        }
        for why in damaged.values():
            progress.note(f"{why}. Its images are scanned again, and keep their captions.")
        if any(changes.matter for changes in found):
            _commit(workspace, found)
        for name in damaged:
            if name.startswith("scans/"):
                workspace.files.remove(name)
    return found


def cut(incoming: Incoming, size: int) -> Iterator[Incoming]:
    """Into shards of `size`, ending early with a container and late rather than within a block."""
    shard: Incoming = []
    for item in incoming:
        if shard:
            last, member = shard[-1][1], item[1]
            together = member.block is not None and member.block == last.block
            if member.container != last.container or (len(shard) >= size and not together):
                yield shard
                shard = []
        shard.append(item)
    if shard:
        yield shard


def _commit(workspace: Workspace, found: list[Changes]) -> None:
    first = workspace.store.next_index(
        "shards", max((int(s.key) + 1 for s in workspace.store.shards()), default=0)
    )
    added: list[Shard] = []
    for changes in found:
        for members in cut(changes.incoming, workspace.config.shard_size):
            shard = Shard(shard_key(first + len(added)), changes.source, len(members))
            columns = {
                "image_id": [id for id, _ in members],
                **{n: [getattr(m, n) for _, m in members] for n in schemas.SHARD.names[1:]},
            }
            columns["key"] = [printable(key) for key in columns["key"]]
            table = pa.table(columns, schemas.SHARD)
            footer = {"source": shard.source, "container": members[0][1].container}
            workspace.files.write_table(shard_file(shard.key), table, footer)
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
