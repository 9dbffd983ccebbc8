"""Reads a shard's images on all cores and stores them upright, in sRGB and at one size."""

import itertools
import threading
import time
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import CancelledError
from contextlib import closing
from typing import Any

import pyarrow as pa

from caption_assets.config.schema import Compute
from caption_assets.steps.faults import retried
from caption_assets.steps.inventory import resized_tally
from caption_assets.steps.progress import Outcome, Progress, failure
from caption_assets.steps.resize_pool import resize_all
from caption_assets.steps.workspace import Workspace
from caption_assets.store import schemas
from caption_assets.store.fingerprints import resize_spec
from caption_assets.store.store import Shard, shard_file
from caption_assets.system.prefetch import prefetch


def resize_shards(
    workspace: Workspace, shards: Iterable[Shard], compute: Compute, progress: Progress
) -> Generator[Outcome, None, None]:
    """In order. Two are in flight, so that the cores stay busy while one is synced and reported."""
    stopped, counting = threading.Event(), threading.Lock()

    def advance(count: int) -> None:
        if stopped.is_set():
            raise CancelledError
        with counting:
            progress.advance(count)

    # Cancelled and waited for, so that nothing is written after the run has let go of its lock.
    return prefetch(
        lambda shard: _resize(workspace, shard, compute, advance),
        shards,
        threads=2,
        depth=2,
        cancel=stopped.set,
    )


def _resize(
    workspace: Workspace, shard: Shard, compute: Compute, report: Callable[[int], None]
) -> Outcome:
    """Does nothing if the shard is on disk. An I/O error is retried, never stored."""
    counted = 0

    def advance(count: int) -> None:
        nonlocal counted
        counted += count
        report(count)

    def attempt() -> None:
        try:
            if workspace.files.footer(workspace.resized_file(shard)) is None:
                _write(workspace, shard, advance)
        except (OSError, MemoryError):
            advance(-counted)
            raise

    try:
        retried(compute, attempt)
    except (OSError, MemoryError) as error:
        return failure("resize", shard.key, error)
    return describe_resized(workspace, shard)


def _write(workspace: Workspace, shard: Shard, advance: Callable[[int], None]) -> None:
    started = time.monotonic()
    wanted = ["image_id", "locator", "signature", "error"]
    members = workspace.files.read_table(shard_file(shard.key), wanted).to_pylist()
    for member in members:
        if member["image_id"] in shard.retired:
            member["error"] = "removed or changed before it was read"

    places = [(m["locator"], m["signature"]) for m in members if not m["error"]]
    resized = resize_all(
        workspace.open(shard.source).read(places), len(places), workspace.config.resize
    )
    rows = (
        {"image_id": member["image_id"]}
        | ({"status": "rejected", "error": member["error"]} if member["error"] else next(resized))
        for member in members
    )
    workspace.store.save_spec("resized", resize_spec(workspace.config.resize))
    footer: dict[str, Any] = {"ok": 0, "rejected": 0, "pending": 0, "pending_ids": []}
    with (
        closing(resized),
        workspace.files.table_writer(
            workspace.resized_file(shard), schemas.RESIZED, footer
        ) as writer,
    ):
        while group := list(itertools.islice(rows, schemas.RESIZED_GROUP_ROWS)):
            writer.write_table(pa.Table.from_pylist(group, schemas.RESIZED))
            for row in group:
                footer[row["status"]] += 1
            footer["pending_ids"] += [
                row["image_id"] for row in group if row["status"] == "pending"
            ]
            advance(sum(row["image_id"] not in shard.retired for row in group))
        if (count := footer["ok"] + footer["rejected"] + footer["pending"]) != shard.size:
            raise OSError(f"shard {shard.key} has {shard.size} images, but {count} were read")
        footer["images_per_second"] = round(shard.size / (time.monotonic() - started), 1)


def describe_resized(workspace: Workspace, shard: Shard) -> Outcome:
    name = workspace.resized_file(shard)
    try:
        table = workspace.files.read_table(name, ["status", "width", "height", "error"])
        keys = workspace.files.read_table(shard_file(shard.key), ["key"])["key"]
        tally, footer = resized_tally(workspace, shard), workspace.files.footer(name)
    except OSError as error:
        return failure("resize", shard.key, error)
    if tally is None or footer is None:
        return failure("resize", shard.key, f"{workspace.files.url}/{name} cannot be read")
    rejected_first = table.add_column(0, "key", keys).sort_by([("status", "descending")])
    return Outcome(
        "resize",
        shard.key,
        version=tally.version,
        rows=shard.live,
        figures={
            "ok": tally.ok,
            "rejected": tally.bad,
            "waiting": tally.pending,
            "images_per_second": footer["images_per_second"],
        },
        preview=rejected_first.slice(0, 5).to_pylist(),
    )
