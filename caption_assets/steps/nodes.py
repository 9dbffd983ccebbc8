"""Resizes on a cluster: each node takes a share of the shards, and does as one machine would."""

import functools
import os
import queue
import socket
import threading
from collections import Counter
from collections.abc import Generator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import dataclass

from caption_assets.config.schema import Compute
from caption_assets.errors import Unavailable, UsageError
from caption_assets.execution.launcher import Fleet, Steps, shares
from caption_assets.execution.worker.events import Event
from caption_assets.project import Project
from caption_assets.steps.dispatch import LaunchLog
from caption_assets.steps.inventory import resized_tally
from caption_assets.steps.progress import Outcome, Progress, failure
from caption_assets.steps.resize import describe_resized, resize_shards
from caption_assets.steps.workspace import Workspace
from caption_assets.store.store import Shard


@dataclass
class _Launch:
    left: dict[str, Shard]
    log: LaunchLog
    fruitful: bool = False
    crash: str = ""


def resize_on_nodes(
    workspace: Workspace, shards: list[Shard], compute: Compute, progress: Progress
) -> Generator[Outcome, None, None]:
    unreported = {shard.key: shard for shard in shards}
    try:
        with Fleet[_Launch](compute, workspace.project.scratch) as fleet:
            for outcome in _work_off(workspace, shards, fleet, compute, progress):
                del unreported[outcome.shard]
                yield outcome
    except (UsageError, Unavailable) as error:
        yield from (failure("resize", key, error) for key in unreported)


def _work_off(
    workspace: Workspace,
    todo: list[Shard],
    fleet: Fleet[_Launch],
    compute: Compute,
    progress: Progress,
) -> Generator[Outcome, None, None]:
    fruitless: Counter[str] = Counter()  # launches in a row that finished no shard
    while todo or fleet.busy:
        if todo and fleet.ready:
            whole = [shard for shard in todo if resized_tally(workspace, shard)]
            work, todo = [shard for shard in todo if not resized_tally(workspace, shard)], []
            for share in shares(work, fleet.free(), lambda shard: shard.live) if work else ():
                task = functools.partial(_on_node, workspace.project, share, compute)
                log = LaunchLog(workspace.project, "resize", progress)
                fleet.start(task, _Launch({shard.key: shard for shard in share}, log), gpus=False)
            yield from (describe_resized(workspace, shard) for shard in whole)
        for launch, event in fleet.poll():
            if event.kind == "resized" and event.file:
                workspace.files.written(event.file)
                launch.fruitful = True
                yield describe_resized(workspace, launch.left.pop(event.shard))
            elif event.kind == "resized":
                progress.advance(event.count)
            elif event.kind == "shard_error":  # the node has used up its attempts
                yield failure("resize", launch.left.pop(event.shard).key, event.message)
            elif event.kind == "output":
                launch.log.write(event.message)
            elif event.kind == "note":
                progress.note(f"resize: {event.message}")
            elif event.kind == "crashed":
                launch.crash = event.message
            elif event.kind == "ended" and launch.left:
                workspace.files.forget("resized/")
                reason = f"{launch.crash or event.message} (see {launch.log.path})"
                progress.note(f"resize: {reason}")
                for key, shard in launch.left.items():
                    fruitless[key] = 0 if launch.fruitful else fruitless[key] + 1
                    if fruitless[key] >= compute.max_attempts:
                        yield failure("resize", key, reason)
                    else:
                        todo.append(shard)
                        fleet.rest(compute.backoff(fruitless[key]))


class _Relay(Progress):
    def __init__(self) -> None:
        self.events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self.closed = threading.Event()

    def advance(self, images: int) -> None:
        if self.closed.is_set():
            raise CancelledError
        self.events.put(Event("resized", count=images))


def _on_node(project: Project, shards: list[Shard], compute: Compute) -> Steps:
    workspace, relay = Workspace(project), _Relay()
    files = {shard.key: workspace.resized_file(shard) for shard in shards}

    def work() -> None:
        for outcome in resize_shards(workspace, shards, compute, relay):
            if outcome.error:
                relay.events.put(Event("shard_error", outcome.shard, message=outcome.error))
            else:
                relay.events.put(Event("resized", outcome.shard, file=files[outcome.shard]))

    where = f"{socket.gethostname()}, process {os.getpid()}"
    yield [Event("output", message=f"resizing {len(shards)} shards on {where}\n")]
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(work)
        try:
            while not future.done() or not relay.events.empty():
                yield [relay.events.get() for _ in range(relay.events.qsize())]
        finally:
            relay.closed.set()
        future.result()
