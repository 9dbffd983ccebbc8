"""Hands a step's shards to launches as they become ready, and launches again for what is left."""

import abc
import contextlib
import datetime
import functools
import time
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from caption_assets.config.schema import CaptionerSettings
from caption_assets.errors import Unavailable, UsageError
from caption_assets.execution.devices import lay_out
from caption_assets.execution.launcher import NO_MORE_WORK, Fleet, Task
from caption_assets.execution.preflight import require_runnable
from caption_assets.execution.torchrun import run_on_node
from caption_assets.execution.worker.events import Event, Kind
from caption_assets.execution.worker.job import Job, ShardWork, to_ranges
from caption_assets.project import Project
from caption_assets.steps.base import Outcomes, Run, ShardQueue, Step
from caption_assets.steps.faults import FaultPolicy, LaunchRecord, retried
from caption_assets.steps.progress import Outcome, Progress
from caption_assets.steps.reuse import ReuseIndex
from caption_assets.store.store import Shard

_PLANNED_IMAGES = 50_000  # at a time, as looking for results to reuse is cheaper in bulk
_PLANNING_REST = 4  # times as long as that looking took, while more shards are coming
_MOST_BACKLOG = 100_000  # images that one launch has been sent and has not committed
_MOST_IDLE_SECONDS = 60  # of a cluster's node, which the step that it waits for may need
_SHOWN = ("engine", "device", "dtype", "endpoint", "workers")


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


@dataclass(eq=False)
class _Launch:
    log: LaunchLog
    record: LaunchRecord = field(default_factory=LaunchRecord)
    loaded: bool = False
    takes_work: bool = True
    last_busy: float = field(default_factory=time.monotonic)


class Dispatcher(abc.ABC):
    """One run of a step whose work is done by launches, on this machine or on a cluster's nodes.

    A shard is planned (what does it lack?), sent to a launch, and reported once that has committed
    all of it. If the launch ends first, the fault policy decides whether it is planned again.
    """

    uses_gpus: ClassVar[bool]
    progress_event: ClassVar[Kind]  # the kind whose counts move the progress bar
    written_by_launches: ClassVar[str]  # a folder of the store

    def __init__(self, step: Step, queue: ShardQueue, run: Run, name: str) -> None:
        """`name` starts its notes, and ends the names of its logs."""
        self._step = step
        self._workspace = step.workspace
        self._queue = queue
        self._run = run
        self._name = name
        self._compute = run.compute
        self._progress = run.progress.lane()
        self._policy = FaultPolicy(run.compute.max_attempts)
        self._shards = dict(queue.coming)
        self._unreported: set[str] = set()  # of those taken from the queue
        self._unplanned: set[str] = set()
        self._unsent: deque[ShardWork] = deque()
        self._next_plan = 0.0
        self._noted: set[str] = set()
        # Images by shard: all that launches are likely to do in this run, and those they have done.
        self._expected = Counter(
            {
                shard.key: step.images_left({shard: step.states(shard)[step.name]})
                for shard in self._shards.values()
            }
        )
        self._made: Counter[str] = Counter()
        self._made_before_bar: int | None = None  # None while there is no progress bar

    @abc.abstractmethod
    def _missing(self, shard: Shard) -> ShardWork:
        """What the shard lacks."""

    @abc.abstractmethod
    def _task(self, fleet: Fleet[Any]) -> Task:
        """For one more launch."""

    @abc.abstractmethod
    def _finish(self, shard: Shard) -> Outcome:
        """For a shard that lacks nothing more. May raise `OSError`."""

    def _work_is_certain(self) -> bool:
        """Whether a launch may start before any shard is ready for it."""
        return False

    def _before_planning(self, shards: list[Shard]) -> None:  # noqa: B027
        """Called with the shards that `_missing` is about to be called for."""

    def _committed(self, file: str) -> None:
        self._workspace.files.written(file)

    def _isolate(self, shard: Shard, row: int, error: str) -> bool:
        """Stores an image that crashes the worker as failed. Returns whether that is news."""
        return False

    def _released(self, key: str) -> None:  # noqa: B027
        """Called when no launch works on a shard any more, though it may not be whole."""

    def _work_done(self, key: str) -> Iterator[Outcome]:
        yield self._outcome(key)

    def run(self) -> Outcomes:
        """One outcome for each shard, as it lands."""
        try:
            with Fleet[_Launch](self._run.launchers, self._compute) as fleet:
                if self._images_left and not self._queue.ready and self._work_is_certain():
                    self._choose_launch(fleet)
                while self._queue.coming or self._unreported or fleet.busy:
                    for outcome in self._advance(fleet):
                        self._unreported.remove(outcome.shard)
                        yield outcome
                    yield None
        except (UsageError, Unavailable, OSError) as error:
            self._workspace.files.forget(self.written_by_launches)  # their last commits
            self._share_cores(busy=False)
            yield from self._give_up(error)
        self._progress.end()

    def _advance(self, fleet: Fleet[_Launch]) -> Iterator[Outcome]:
        self._take_ready()
        rested = not self._queue.coming or time.monotonic() >= self._next_plan
        if self._unplanned and not self._unsent and rested:
            yield from self._plan(fleet)
        self._send(fleet)
        for launch, event in fleet.poll():
            launch.record.update(event)
            if event.kind == "ended":
                yield from self._review(launch, fleet)
            else:
                yield from self._handle(launch, event)
        self._share_cores(busy=any(launch.record.backlog for launch in fleet.running))

    def _take_ready(self) -> None:
        while shard := self._queue.take():
            self._unreported.add(shard.key)
            self._unplanned.add(shard.key)

    def _plan(self, fleet: Fleet[_Launch]) -> Iterator[Outcome]:
        shards, images = [], 0
        for key in sorted(self._unplanned):
            if images < _PLANNED_IMAGES:
                shards.append(self._shards[key])
                images += self._shards[key].live
        self._unplanned -= {shard.key for shard in shards}
        started, first = time.monotonic(), not self._next_plan  # the first also pins and indexes
        retried(self._compute, self._before_planning, shards)
        # Where results to reuse lie all over the store, shards gather for one search.
        now = time.monotonic()
        self._next_plan = now + (0 if first else _PLANNING_REST * (now - started))
        whole = []
        for shard in shards:
            try:
                work = retried(self._compute, self._missing, shard)
            except OSError as error:
                self._released(shard.key)
                yield self._step.failure(shard, error)
                continue
            self._expected[shard.key] = self._made[shard.key] + work.count
            if work.count:
                self._unsent.append(work)
            else:
                whole.append(shard.key)
        if self._made_before_bar is not None:
            self._progress.set_total(self._expected.total() - self._made_before_bar)
        self._send(fleet)  # first, so that a model loads while the whole ones are reported
        for key in whole:
            yield from self._work_done(key)

    def _send(self, fleet: Fleet[_Launch]) -> None:
        while self._unsent and (launch := self._choose_launch(fleet)):
            work = self._unsent.popleft()
            launch.record.left[work.key] = work.count
            fleet.send(launch, work.model_dump_json())
        more = self._queue.coming or self._unplanned or self._unsent
        for launch in fleet.running:
            if launch.record.backlog or self._compute.launcher == "local":
                launch.last_busy = time.monotonic()
            idle = time.monotonic() - launch.last_busy > _MOST_IDLE_SECONDS
            if launch.takes_work and (idle or not more):
                launch.takes_work = False
                fleet.send(launch, NO_MORE_WORK)

    def _choose_launch(self, fleet: Fleet[_Launch]) -> _Launch | None:
        """An idle one, else a new one, else the least busy one that has room."""
        launches = [launch for launch in fleet.running if launch.takes_work]
        launches.sort(key=lambda launch: launch.record.backlog)
        if launches and not launches[0].record.backlog:
            return launches[0]
        if fleet.ready:
            launch = _Launch(LaunchLog(self._workspace.project, self._name, self._progress))
            fleet.start(self._task(fleet), launch, gpus=self.uses_gpus)
            return launch
        most = _MOST_BACKLOG
        if fleet.nodes > 1:  # none is left with a long tail, nor holds work while it is queued
            launches = [launch for launch in launches if launch.loaded]
            most = min(most, self._images_left // (2 * fleet.nodes))
        return launches[0] if launches and launches[0].record.backlog < most else None

    @property
    def _images_left(self) -> int:
        return self._expected.total() - self._made.total()

    def _begin_bar(self) -> None:
        if self._made_before_bar is None:
            self._made_before_bar = self._made.total()
            self._progress.begin(self._step.title or self._name, self._images_left)

    def _loaded(self, event: Event) -> None:
        self._begin_bar()

    def _share_cores(self, busy: bool) -> None:  # noqa: B027
        """Called at each poll, with whether any launch has work."""

    def _handle(self, launch: _Launch, event: Event) -> Iterator[Outcome]:
        if event.kind == self.progress_event:
            self._made[event.shard] += event.count
            self._progress.advance(event.count)
        if event.kind == "loaded":
            launch.loaded = True
            self._loaded(event)
        elif event.kind == "committed":
            self._committed(event.file)
            if event.shard not in launch.record.left:
                yield from self._work_done(event.shard)
        elif event.kind == "shard_error" and event.file:
            if event.file not in self._workspace.files.damaged:
                self._workspace.files.found_damaged(event.file, "a worker could not read it")
        elif event.kind == "output":
            launch.log.write(event.message)
        elif event.kind == "note" and event.message not in self._noted:
            self._noted.add(event.message)
            self._progress.note(f"{self._name}: {event.message}")

    def _review(self, launch: _Launch, fleet: Fleet[_Launch]) -> Iterator[Outcome]:
        """Gives up, or plans again, each shard that an ended launch has left unfinished."""
        record = launch.record
        if not record.left:
            return
        # A rank may have died between a commit and its event.
        self._workspace.files.forget(self.written_by_launches)
        cause = f"it crashes the worker: {record.crash}"
        record.crash = record.crash and f"{record.crash} (see {launch.log.path})"
        verdict = self._policy.judge(record)
        if verdict.never_starts and not any(other.loaded for other in fleet.running):
            raise Unavailable(record.crash)
        for key, row in verdict.guilty:
            try:
                if self._isolate(self._shards[key], row, cause) and (
                    reason := self._policy.isolated(key, record.crash or "")
                ):
                    verdict.given_up[key] = reason
            except OSError as error:
                verdict.given_up[key] = str(error)
        for key in record.left:
            self._released(key)
        for key, reason in verdict.given_up.items():
            yield self._step.failure(self._shards[key], reason)
        if again := record.left.keys() - verdict.given_up.keys():
            self._unplanned |= again
            fleet.rest(delay := self._compute.backoff(verdict.setbacks))
            reason = record.crash or next(iter(record.errors.values()), "some images got no result")
            when = f" in {delay:g} s" if delay else ""
            self._progress.note(f"{self._name}: {reason}. Trying again{when}.")

    def _outcome(self, key: str) -> Outcome:
        try:
            return retried(self._compute, self._finish, self._shards[key])
        except OSError as error:
            return self._step.failure(self._shards[key], error)

    def _give_up(self, error: Exception) -> Outcomes:
        """Fails each shard that is not done, also those that are yet to become ready."""
        while self._queue.coming or self._unreported:
            self._take_ready()
            for shard in map(self._shards.__getitem__, sorted(self._unreported)):
                done = self._step.states(shard)[self._step.name].current
                yield self._outcome(shard.key) if done else self._step.failure(shard, error)
            self._unreported.clear()
            yield None


def loading_title(name: str) -> str:
    """Of the task in which a model loads. `estimate` finds its time by it."""
    return f"Loading {name}"


class ModelDispatcher(Dispatcher):
    """Each launch is a torchrun that loads the model once, for as many shards as it is sent."""

    uses_gpus = True
    progress_event = "committed"
    written_by_launches = "chunks/"
    kind: ClassVar[Literal["caption", "score"]]

    def __init__(self, step: Step, queue: ShardQueue, run: Run, model: CaptionerSettings) -> None:
        super().__init__(step, queue, run, model.name)
        self._captioner = model
        self._settings = model  # as the workers get them
        if model.endpoint:  # the server does the work
            self._compute = run.compute.model_copy(update={"launcher": "local"})
        self._model_folder = ""
        self._cores = 0  # of this machine, that the workers keep busy
        self._index: ReuseIndex | None = None  # a subclass opens it once the model is pinned

    def run(self) -> Outcomes:
        try:
            yield from super().run()
        finally:
            if self._index:
                self._index.close()

    def _work(self, shard: Shard, fingerprint: str, rows: list[int], **more: Any) -> ShardWork:
        suspects = self._policy.suspects(shard.key)
        return ShardWork(
            key=shard.key,
            fingerprint=fingerprint,
            rows=to_ranges([row for row in rows if row not in suspects]),
            suspects=to_ranges([row for row in rows if row in suspects]),
            **more,
        )

    def _task(self, fleet: Fleet[Any]) -> Task:
        workspace, captioner, compute = self._workspace, self._captioner, self._compute
        model, version = workspace.model(captioner), workspace.pin(captioner).version
        require_runnable(captioner, model, compute)
        # Slurm's nodes often share this machine's cache and have no network. Ray's are apart.
        if not self._model_folder and compute.launcher != "ray":
            self._progress.begin(f"Fetching {captioner.model}")
            self._model_folder = model.fetch(version, self._progress.detail)
        if not fleet.busy:
            self._progress.begin(loading_title(captioner.name))
            self._made_before_bar = None
        local = compute.launcher == "local"
        if local and not captioner.endpoint:
            self._cores = lay_out(compute, self._images_left).busy_cores(captioner.loader_workers)
        job = Job(
            store=workspace.files.url,
            resize=workspace.resize,
            model=self._model_folder if local else "",
            settings=self._settings,
            kind=self.kind,
            images=self._images_left,
            nodes=min(fleet.nodes, len(self._shards)),
        )
        return functools.partial(run_on_node, job, compute, model, version)

    def _loaded(self, event: Event) -> None:
        if self._made_before_bar is None:
            how = ", ".join(f"{k} {v}" for k, v in event.details.items() if k in _SHOWN)
            self._progress.note(f"{self._name}: loaded ({how})")
        self._begin_bar()

    def _share_cores(self, busy: bool) -> None:
        self._run.reserved_cores = self._cores if busy else 0
