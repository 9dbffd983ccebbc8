"""The step `resized_images`: reads each image once, and stores it upright, in sRGB and small."""

import functools
import itertools
import os
import queue
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import closing, suppress
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from caption_assets.config.schema import CaptionerSettings
from caption_assets.errors import describe
from caption_assets.execution.launcher import NO_MORE_WORK, Inbox, Polls, Task
from caption_assets.execution.worker.events import Event
from caption_assets.execution.worker.job import ShardWork, decode_work
from caption_assets.steps.base import (
    Check,
    Finding,
    Outcomes,
    Query,
    Run,
    ShardQueue,
    States,
    Step,
    StepState,
    live_rows,
)
from caption_assets.steps.dispatch import Dispatcher
from caption_assets.steps.measures import measures_folder
from caption_assets.steps.planner import Planner
from caption_assets.steps.progress import Outcome
from caption_assets.steps.resize_pool import resize_all
from caption_assets.steps.workspace import Workspace
from caption_assets.store import schemas
from caption_assets.store.files import DamagedFile
from caption_assets.store.fingerprints import resize_spec
from caption_assets.store.parquet import tuples
from caption_assets.store.store import Shard, shard_file


class Resize(Step):
    """Upright sRGB JPEGs at the configured size. An unreadable file is a rejected row."""

    name = "resized_images"
    inputs = ("raw_shards",)
    label = "resize"
    title = "Resizing"
    query = Query("images", "key, error", "status = 'rejected'")
    on_demand = True
    keeps_removed_images = True

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self.version = workspace.resize

    def folders(self, shards: Iterable[Shard]) -> set[str]:
        return {f"resized/{self.workspace.resize}", measures_folder(self.workspace)}

    def file(self, shard: Shard) -> str:
        return self.workspace.resized_file(shard)

    def rows(self, shard: Shard) -> pa.Table:
        table = live_rows(super().rows(shard), shard).filter(pc.field("status") == "ok")
        return table.drop_columns(["status", "error"])

    def state(self, shard: Shard, earlier: States) -> StepState:
        """In a resized shard, an image is `pending` only if it changed while it was read."""
        try:
            if (footer := self.files.footer(self.file(shard))) is None:
                return StepState(pending=shard.live)
            ok = len(usable_rows(self.workspace, shard)) if shard.retired else footer["ok"]
        except OSError:
            return StepState(pending=shard.live)
        pending = len(set(footer["pending_ids"]) - shard.retired)
        return StepState(
            ok=ok,
            rejected=shard.live - ok - pending,
            pending=pending,
            version=f"{footer['write_id']}-{len(shard.retired)}",
            current=True,
        )

    def next_run(self, states: Mapping[Shard, StepState]) -> list[str]:
        pending = sum(state.pending for state in states.values())
        return [f"resize {pending:,} images"] if pending else []

    def run(self, queue: ShardQueue, run: Run) -> Outcomes:
        """A shard that holds a renamed picture of an edit or a redo is reported last.

        Which image such a decision has passed to is known only when all are resized. Until then
        no later step may start on the shard, or it could caption an image that is excluded.
        """
        shards, awaited, held = dict(queue.coming), self.workspace.decisions.awaited, []
        planner = _ResizePlanner(self, queue, run, self.label)
        with closing(_ResizeDispatcher([planner], run).run()) as outcomes:
            for outcome in outcomes:
                if (
                    outcome
                    and not outcome.error
                    and self._holds_any(shards[outcome.shard], awaited)
                ):
                    held.append(outcome)
                else:
                    yield outcome
        if held:
            self.workspace.reload_decisions()
        yield from held

    def _holds_any(self, shard: Shard, contents: frozenset[str]) -> bool:
        with suppress(OSError):  # the later steps report it
            images = usable_rows(self.workspace, shard).values() if contents else ()
            return any(content in contents for _, content in images)
        return False

    def describe(self, shard: Shard) -> Outcome:
        name = self.file(shard)
        table = self.files.read_table(name, ["status", "width", "height", "error"])
        keys = self.files.read_table(shard_file(shard.key), ["key"])["key"]
        state, footer = self.state(shard, {}), self.files.footer(name)
        if not state.current or footer is None:
            raise OSError(f"{self.files.url}/{name} cannot be read")
        rejected_first = table.add_column(0, "key", keys).sort_by([("status", "descending")])
        return self.success(
            shard,
            shard.live,
            rejected_first[:5].to_pylist(),
            ok=state.ok,
            rejected=state.rejected,
            waiting=state.pending,
            images_per_second=footer["images_per_second"],
        )

    def checks(self) -> list[Check]:
        limit = self.workspace.config.checks.max_rejected_rate
        rejected = f"At most {limit:.1%} of the images are rejected."
        return [
            Check("rows_reconcile", "Each image has one row, in order.", self._rows_reconcile),
            Check("rejected_rate", rejected, self._rejected_rate),
        ]

    def _rows_reconcile(self, shard: Shard) -> Finding:
        names = (shard_file(shard.key), self.file(shard))
        if self.files.footer(names[1]) is None:
            raise FileNotFoundError
        members, resized = (self.files.read_table(name, ["image_id"]) for name in names)
        return members.equals(resized), f"{len(resized):,} rows for {len(members):,} images"

    def _rejected_rate(self, shard: Shard) -> Finding:
        if not (state := self.state(shard, {})).current:
            raise FileNotFoundError
        passed = state.rejected <= self.workspace.config.checks.max_rejected_rate * shard.live
        return passed, f"{state.rejected:,} of {shard.live:,} images are rejected"


def usable_rows(
    workspace: Workspace, shard: Shard, captioner: CaptionerSettings | None = None
) -> dict[int, tuple[str, str]]:
    """By row, the id and content hash of each ok image, or of those that this captioner is for."""
    columns = ["image_id", "content_hash", "status"]
    table = workspace.files.read_table(workspace.resized_file(shard), columns)
    only = workspace.decisions.subset(captioner.only).ids if captioner and captioner.only else None
    return {
        row: (id, content)
        for row, (id, content, status) in enumerate(tuples(table))
        if status == "ok" and id not in shard.retired and (only is None or id in only)
    }


def usable_ids(
    workspace: Workspace, shard: Shard, captioner: CaptionerSettings | None = None
) -> list[str]:
    return [id for id, _ in usable_rows(workspace, shard, captioner).values()]


class _ResizePlanner(Planner):
    def _missing(self, shard: Shard) -> ShardWork:
        """A shard is resized whole, so its `rows` only count its images."""
        resized = self.workspace.files.footer(self.step.file(shard))
        rows = [] if resized else [(0, shard.live)]
        return ShardWork(
            key=shard.key, owner=self.name, fingerprint=self.workspace.resize, rows=rows
        )

    def _finish(self, shard: Shard) -> Outcome:
        return self.step.describe(shard)


class _ResizeDispatcher(Dispatcher[_ResizePlanner]):
    uses_gpus = False
    progress_event = "progress"
    written_by_launches = "resized/"

    def _task(self, planners: list[_ResizePlanner]) -> Task:
        [planner] = planners
        planner.begin_bar()
        local = self._compute.launcher == "local"
        pause, run = self._compute.backoff(1), self._run if local else None
        return functools.partial(_resize_on_node, self._workspace, planner.shards, pause, run)


def _resize_on_node(
    workspace: Workspace, shards: Mapping[str, Shard], pause: float, local: Run | None, inbox: Inbox
) -> Polls:
    """Two shards are in flight, so that the cores stay busy while one is synced.

    The next shard waits `pause` seconds after an error, or a short outage would fail them all.
    """
    events, stopped, resume_at = queue.SimpleQueue[Event](), threading.Event(), 0.0

    def resize(shard: Shard) -> None:
        nonlocal resume_at
        if stopped.wait(resume_at - time.monotonic()):
            return

        def advance(images: int) -> None:
            if stopped.is_set():
                raise CancelledError
            events.put(Event("progress", shard.key, images))

        try:
            resize_shard(workspace, shard, advance, lambda: local.reserved_cores if local else 0)
        except (OSError, MemoryError) as error:
            resume_at = time.monotonic() + pause
            damaged = error.name if isinstance(error, DamagedFile) else ""
            events.put(Event("shard_error", shard.key, message=describe(error), file=damaged))
        else:
            name = workspace.resized_file(shard)
            events.put(Event("committed", shard.key, shard.live, file=name))

    if not local:
        where = f"{socket.gethostname()}, process {os.getpid()}"
        events.put(Event("output", message=f"resizing on {where}\n"))
    events.put(Event("loaded"))
    pool, running, more = ThreadPoolExecutor(2, "resize"), deque[Future[None]](), True
    try:
        while more or running:
            while inbox:
                if more := (line := inbox.popleft()) != NO_MORE_WORK:
                    shard = shards[decode_work(line)[0].key]
                    running.append(pool.submit(resize, shard))
            while running and running[0].done():
                running.popleft().result()
            yield [events.get() for _ in range(events.qsize())]
    finally:  # and waits, so that nothing is written after the run has let go of its lock
        stopped.set()
        pool.shutdown(cancel_futures=True)


def resize_shard(
    workspace: Workspace,
    shard: Shard,
    advance: Callable[[int], None] = lambda _: None,
    reserved_cores: Callable[[], int] = lambda: 0,
) -> None:
    """Writes the shard's file. An I/O error is raised, and never stored as an image's fault."""
    wanted = ["image_id", "locator", "signature", "error"]
    members = workspace.files.read_table(shard_file(shard.key), wanted).to_pylist()
    for member in members:
        if member["image_id"] in shard.retired:
            member["error"] = "removed or changed before it was read"

    places = [(m["locator"], m["signature"]) for m in members if not m["error"]]
    reads = workspace.open(shard.source).read(places)
    resized = resize_all(reads, len(places), workspace.config.resize, reserved_cores)
    rows = (
        {"image_id": member["image_id"]}
        | ({"status": "rejected", "error": member["error"]} if member["error"] else next(resized))
        for member in members
    )
    with closing(resized):
        write_resized(workspace, shard, rows, advance)


def write_resized(
    workspace: Workspace,
    shard: Shard,
    rows: Iterator[dict[str, Any]],
    advance: Callable[[int], None] = lambda _: None,
) -> None:
    """`rows` are in the shard's order, and are timed as they are taken."""
    started, file = time.monotonic(), workspace.resized_file(shard)
    workspace.store.save_spec("resized", resize_spec(workspace.config.resize))
    footer: dict[str, Any] = {"ok": 0, "rejected": 0, "pending": 0, "pending_ids": []}
    with workspace.files.table_writer(file, schemas.RESIZED, footer) as writer:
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
