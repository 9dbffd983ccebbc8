"""Takes many shards through one model load on each node, and launches again for what is left."""

import abc
import contextlib
import datetime
import functools
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, TypeVar

from caption_assets.config.schema import CaptionerSettings, Compute
from caption_assets.errors import Unavailable, UsageError
from caption_assets.execution.launcher import Fleet, shares
from caption_assets.execution.preflight import require_runnable
from caption_assets.execution.torchrun import caption_on_node
from caption_assets.execution.worker.events import Event
from caption_assets.execution.worker.job import Job, ShardWork, to_ranges
from caption_assets.project import Project
from caption_assets.steps.faults import Blame, Record, retried
from caption_assets.steps.progress import Outcome, Progress
from caption_assets.steps.workspace import Workspace
from caption_assets.store.store import Shard


class LaunchLog:
    def __init__(self, project: Project, name: str, progress: Progress) -> None:
        self.path = project.logs / f"{datetime.datetime.now():%Y%m%d-%H%M%S-%f}-{name}.log"
        self._progress = progress

    def write(self, text: str) -> None:
        with contextlib.suppress(OSError):  # a log is not worth the run
            self.path.parent.mkdir(exist_ok=True)
            with self.path.open("a", encoding="utf-8") as stream:
                stream.write(text)
        self._progress.output(text)


_SHOWN = ("engine", "device", "dtype", "endpoint", "workers")

T = TypeVar("T")
Outcomes = Generator[Outcome, None, None]


def loading(captioner: str) -> str:
    """The title of that task, by which `estimate` finds its time."""
    return f"Loading {captioner}"


@dataclass(frozen=True)
class _Launch:
    record: Record
    log: LaunchLog


class Dispatch(abc.ABC):
    """One model's work on a list of resized shards. A subclass says what that work is."""

    kind: ClassVar[Literal["caption", "score"]]

    def __init__(
        self,
        workspace: Workspace,
        captioner: CaptionerSettings,
        compute: Compute,
        progress: Progress,
        title: str,
    ) -> None:
        self._workspace = workspace
        self._captioner = captioner
        self._settings = captioner  # as the workers get them
        self._compute = compute
        if captioner.endpoint:  # the server does the work
            self._compute = compute.model_copy(update={"launcher": "local"})
        self._progress = progress
        self._title = title
        self._blame = Blame(compute.max_attempts)
        self._shards: dict[str, Shard] = {}
        self._model = ""
        self._noted: set[str] = set()
        self._uncounted = 0  # images that are launched and have no progress bar yet

    @abc.abstractmethod
    def _begin(self, shards: list[Shard]) -> None:
        """Readies a round. Shards that a round leaves unreported get another."""

    @abc.abstractmethod
    def _missing(self, shard: Shard) -> ShardWork: ...

    @abc.abstractmethod
    def _isolate(self, shard: Shard, row: int, error: str) -> bool:
        """Stores the image as failed. Returns whether that is news."""

    @abc.abstractmethod
    def _settle(self, key: str) -> Iterator[Outcome]:
        """For a shard whose model work is done."""

    @abc.abstractmethod
    def _failure(self, key: str, error: Exception | str) -> Outcome: ...

    def _committed(self, chunk: str) -> None:
        self._workspace.files.written(chunk)

    def run(self, shards: list[Shard]) -> Outcomes:
        """One outcome for each shard, as it lands."""
        self._shards = {shard.key: shard for shard in shards}
        unreported = dict(self._shards)
        try:
            while unreported:
                self._retried(self._begin, list(unreported.values()))
                with Fleet[_Launch](self._compute, self._workspace.project.scratch) as fleet:
                    for outcome in self._work_off(list(unreported), fleet):
                        del unreported[outcome.shard]
                        yield outcome
        except (UsageError, Unavailable, OSError) as error:
            self._workspace.files.forget("chunks/")  # the workers' last words
            yield from (self._failure(key, error) for key in unreported)

    def _work_off(self, todo: list[str], fleet: Fleet[_Launch]) -> Outcomes:
        while todo or fleet.busy:
            if todo and fleet.ready:
                keys, todo = sorted(todo), []
                yield from self._launch(keys, fleet)
                continue
            for launch, event in fleet.poll():
                launch.record.hear(event)
                if event.kind == "ended":
                    todo += yield from self._review(launch, fleet)
                else:
                    yield from self._hear(launch, event)

    def _launch(self, keys: list[str], fleet: Fleet[_Launch]) -> Outcomes:
        """Shares what these shards lack among the free nodes."""
        workspace, captioner = self._workspace, self._captioner
        work, whole = [], []
        for key in keys:
            try:
                if (missing := self._retried(self._missing, self._shards[key])).count:
                    work.append(missing)
                else:
                    whole.append(key)
            except OSError as error:
                yield self._failure(key, error)
        if work:
            model, version = workspace.model(captioner), workspace.pin(captioner).version
            require_runnable(captioner, model, self._compute)
            local = self._compute.launcher == "local"
            # Slurm's nodes often share this machine's cache and have no network. Ray's are apart.
            if not self._model and self._compute.launcher != "ray":
                self._progress.begin(f"Fetching {captioner.model}")
                self._model = model.fetch(version, self._progress.detail)
            if not fleet.busy:
                self._progress.begin(loading(captioner.name))
                self._uncounted = sum(shard.count for shard in work)
            for share in shares(work, fleet.free(), lambda shard: shard.count):
                job = Job(
                    store=workspace.files.url,
                    resize=workspace.resize,
                    model=self._model if local else "",
                    settings=self._settings,
                    kind=self.kind,
                    labels=workspace.labels,
                    shards=share,
                    nodes=min(fleet.nodes, len(self._shards)),
                )
                task = functools.partial(caption_on_node, job, self._compute, model, version)
                record = Record({shard.key: shard.count for shard in share})
                log = LaunchLog(workspace.project, captioner.name, self._progress)
                fleet.start(task, _Launch(record, log), gpus=True)
        for key in whole:
            yield from self._settle(key)

    def _work(self, shard: Shard, fingerprint: str, rows: list[int], **more: Any) -> ShardWork:
        suspects = self._blame.suspects(shard.key)
        return ShardWork(
            key=shard.key,
            source=shard.source,
            fingerprint=fingerprint,
            rows=to_ranges([row for row in rows if row not in suspects]),
            suspects=to_ranges([row for row in rows if row in suspects]),
            **more,
        )

    def _hear(self, launch: _Launch, event: Event) -> Iterator[Outcome]:
        name, progress = self._captioner.name, self._progress
        if event.kind == "loaded" and self._uncounted:
            how = ", ".join(f"{k} {v}" for k, v in event.details.items() if k in _SHOWN)
            progress.note(f"{name}: loaded ({how})")
            progress.begin(self._title, self._uncounted)
            self._uncounted = 0
        elif event.kind == "committed":
            self._committed(event.file)
            progress.advance(event.count)
            if event.shard not in launch.record.left:
                yield from self._settle(event.shard)
        elif event.kind == "shard_error" and event.file:
            if event.file not in self._workspace.files.damaged:
                self._workspace.files.found_damaged(event.file, "a worker could not read it")
        elif event.kind == "output":
            launch.log.write(event.message)
        elif event.kind == "note" and event.message not in self._noted:
            self._noted.add(event.message)
            progress.note(f"{name}: {event.message}")

    def _review(
        self, launch: _Launch, fleet: Fleet[_Launch]
    ) -> Generator[Outcome, None, list[str]]:
        """For a launch that has ended. Returns the shards that deserve another."""
        record = launch.record
        if not record.left:
            return []
        self._workspace.files.forget(
            "chunks/"
        )  # a rank may have died between a commit and its event
        cause = f"it crashes the worker: {record.crash}"
        record.crash = record.crash and f"{record.crash} (see {launch.log.path})"
        verdict = self._blame.judge(record)
        for key, row in verdict.guilty:
            try:
                if self._isolate(self._shards[key], row, cause) and (
                    reason := self._blame.isolated(key, record.crash or "")
                ):
                    verdict.given_up[key] = reason
            except OSError as error:
                verdict.given_up[key] = str(error)
        for key in record.errors.keys() & record.left.keys():
            if self._workspace.resized_file(self._shards[key]) in self._workspace.files.damaged:
                verdict.given_up[key] = record.errors[key]  # until it has been resized again
        yield from (self._failure(key, reason) for key, reason in verdict.given_up.items())
        if again := [key for key in record.left if key not in verdict.given_up]:
            fleet.rest(delay := self._compute.backoff(verdict.setbacks))
            reason = record.crash or next(iter(record.errors.values()), "some images got no result")
            when = f" in {delay:g} s" if delay else ""
            self._progress.note(f"{self._captioner.name}: {reason}. Trying again{when}.")
        return again

    def _retried(self, work: Callable[..., T], *arguments: object) -> T:
        return retried(self._compute, functools.partial(work, *arguments))
