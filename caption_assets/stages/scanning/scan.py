"""Records what has changed in the sources: new and changed images go into new shards."""

import time
from collections.abc import Iterator

import pyarrow as pa

from caption_assets.errors import UsageError
from caption_assets.sources.base import Member, printable
from caption_assets.stages.progress import Outcome, Progress, failure
from caption_assets.stages.recipe import Recipe
from caption_assets.stages.scanning.arrivals import hold_back
from caption_assets.stages.scanning.changes import Changes, check, compare
from caption_assets.store import schemas
from caption_assets.store.store import Shard, shard_file, shard_key
from caption_assets.system.hub_retries import announcing_waits
from caption_assets.system.locks import hold

Incoming = list[tuple[str, Member]]


def scan(
    recipe: Recipe, progress: Progress, allow_removals: bool = False, *, patient: bool = False
) -> list[Changes]:
    """All sources or none: the scan's record is written last.

    A `patient` scan leaves fresh files, and those too few for a shard, to a later one.
    """
    if not recipe.sources:
        raise UsageError("The project has no source. Add one with `caption-assets run FOLDER`.")
    with (
        hold(recipe.project.scan_lock, "another scan", progress.note),
        announcing_waits(progress.note),
    ):
        recipe.store.create()
        found = compare(recipe, remember=True, progress=progress)
        for changes in found:
            check(recipe, changes, allow_removals)
            changes.findings.add(recipe.label_findings[changes.source])
            for line in changes.describe():
                progress.note(line)
            names = recipe.labels[changes.source]
            if names and (unnamed := changes.labels - names.keys()):
                progress.note(
                    f"  {len(unnamed):,} labels, such as {min(unnamed)!r}, are not in "
                    f"{recipe.sources[changes.source].labels}, and stay as they are."
                )
        if patient:
            hold_back(recipe, found, time.time())
        damaged = {
            name: why
            for name, why in recipe.files.damaged.items()
            if name.startswith(("scans/", "shards/"))
        }
        for why in damaged.values():
            progress.note(f"{why}. Its images are scanned again, and keep their captions.")
        if any(changes.matter for changes in found):
            _commit(recipe, found)
        for name in damaged:
            if name.startswith("scans/"):
                recipe.files.remove(name)
    return found


def describe_shard(recipe: Recipe, shard: Shard) -> Outcome:
    try:
        preview = recipe.files.read_table(shard_file(shard.key), ["key", "label"])[:5].to_pylist()
    except OSError as error:
        return failure("raw", shard.key, error)
    return Outcome(
        "raw",
        shard.key,
        version=f"{shard.key}-{len(shard.retired)}",
        rows=shard.live,
        figures={"source": shard.source, "retired": len(shard.retired)},
        preview=preview,
    )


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


def _commit(recipe: Recipe, found: list[Changes]) -> None:
    first = recipe.store.next_index(
        "shards", max((int(s.key) + 1 for s in recipe.store.shards()), default=0)
    )
    added: list[Shard] = []
    for changes in found:
        for members in cut(changes.incoming, recipe.config.shard_size):
            shard = Shard(shard_key(first + len(added)), changes.source, len(members))
            columns = {
                "image_id": [id for id, _ in members],
                **{n: [getattr(m, n) for _, m in members] for n in schemas.SHARD.names[1:]},
            }
            columns["key"] = [printable(key) for key in columns["key"]]
            table = pa.table(columns, schemas.SHARD)
            footer = {"source": shard.source, "container": members[0][1].container}
            recipe.files.write_table(shard_file(shard.key), table, footer)
            added.append(shard)
    recipe.store.commit_scan(
        added,
        {key: ids for changes in found for key, ids in changes.retired.items()},
        {
            "dropped": [key for changes in found for key in changes.dropped],
            "sources": {
                c.source: {
                    **c.counts(),
                    "path": recipe.sources[c.source].path,
                    "format": c.findings.format,
                    "layout": c.findings.layout,
                    "folder_labels": c.findings.folder_labels,
                    "skipped": c.findings.skipped,
                }
                for c in found
            },
        },
    )
