"""Hands shards to launches as they become ready, and launches again for what is left."""

import abc
import contextlib
import datetime
import functools
import time
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Generic, TypeVar

from caption_assets.errors import Unavailable, UsageError
from caption_assets.execution.devices import lay_out
from caption_assets.execution.launcher import DROP, NO_MORE_WORK, Fleet, Task
from caption_assets.execution.preflight import require_runnable
from caption_assets.execution.torchrun import run_on_node
from caption_assets.execution.worker.events import FATAL, Event, Kind
from caption_assets.execution.worker.job import Job, ShardWork, encode_work
from caption_assets.project import Project
from caption_assets.steps.base import Outcomes, Run
from caption_assets.steps.faults import LaunchRecord, Verdict, retried
from caption_assets.steps.planner import ModelPlanner, Planner
from caption_assets.steps.progress import Outcome, Progress
from caption_assets.store.store import Shard

_PLANNED_IMAGES = 50_000  # at a time, as looking for results to reuse is cheaper in bulk
_PLANNING_REST = 4  # times as long as that looking took, while more shards are coming
_MOST_BACKLOG = 100_000  # images that one launch has been sent and has not committed
_MOST_IDLE_SECONDS = 60  # of a cluster's node, which the step that it waits for may need
_STOPPING = (UsageError, Unavailable, OSError)  # errors that stop a step, and not the run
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
    records: dict[str, LaunchRecord]  # by planner. A model is loaded with the first one's settings
    loaded: bool = False
    takes_work: bool = True
    last_busy: float = field(default_factory=time.monotonic)

    @property
    def backlog(self) -> int:
        return sum(record.backlog for record in self.records.values())


P = TypeVar("P", bound=Planner)


class Dispatcher(abc.ABC, Generic[P]):
    """Runs one step, or several that share launches, on this machine or on a cluster's nodes.

    What the steps lack in one shard is sent together. A step that stops is dropped from the
    launches, and the others go on. Whatever goes wrong before a launch has loaded is put down to
    its first step, as it may be due to that one's settings; the others then get a new launch.
    """

    uses_gpus: ClassVar[bool]
    progress_event: ClassVar[Kind]  # the kind whose counts move the progress bars
    written_by_launches: ClassVar[str]  # a folder of the store

    def __init__(self, planners: Sequence[P], run: Run) -> None:
        self._planners = {planner.name: planner for planner in planners}
        self._workspace = planners[0].workspace
        self._run = run
        self._compute = planners[0].compute
        self._fleet = Fleet[_Launch](run.launchers, self._compute)
        self._unsent: deque[list[ShardWork]] = deque()  # each list is of one shard
        self._next_plan = 0.0
        self._noted: set[str] = set()

    @abc.abstractmethod
    def _task(self, planners: list[P]) -> Task:
        """For one more launch."""

    def _loaded(self, planners: list[P], event: Event) -> None:
        for planner in planners:
            planner.begin_bar()

    def _share_cores(self, busy: bool) -> None:
        """Called at each poll, with whether any launch has work."""

    def run(self) -> Outcomes:
        """One outcome for each step and shard, as it lands."""
        for outcome in self._outcomes():
            if outcome:
                planner = next(p for p in self._planners.values() if p.step.name == outcome.step)
                planner.unreported.remove(outcome.shard)
            yield outcome
        for planner in self._planners.values():
            planner.end()

    def _outcomes(self) -> Outcomes:
        planners = self._planners.values()
        try:
            with self._fleet:
                self._launch_early()
                while self._active or (self._live and self._fleet.busy):
                    yield from self._advance()
                    yield None
        except _STOPPING as error:
            for planner in self._live:
                planner.error = error
        if any(planner.error for planner in planners):
            self._workspace.files.forget(self.written_by_launches)  # their last commits
            self._share_cores(busy=False)
        while any(planner.has_shards for planner in planners):  # also those yet to become ready
            for planner in planners:
                planner.take_ready()
                if planner.error:
                    yield from planner.give_up(planner.unreported)
            yield None

    @property
    def _live(self) -> list[P]:
        """Those that have not stopped."""
        return [planner for planner in self._planners.values() if not planner.error]

    @property
    def _active(self) -> list[P]:
        """Those that may have more work for a launch."""
        return [planner for planner in self._live if planner.has_shards]

    @contextlib.contextmanager
    def _stopping_only(self, planner: P) -> Iterator[None]:
        """An error in the block stops this step, and no other."""
        try:
            yield
        except _STOPPING as error:
            self._stop(planner, error)

    def _stop(self, planner: P, error: Exception) -> None:
        if not planner.error:
            planner.error = error
            planner.progress.end()
            for launch in self._fleet.running if self._live else ():
                self._fleet.send(launch, DROP + planner.name)

    def _launch_early(self) -> None:
        for planner in self._active:
            with self._stopping_only(planner):
                if planner.images_left and not planner.queue.ready and planner.work_is_certain():
                    self._choose_launch()

    def _advance(self) -> Iterator[Outcome]:
        for planner in self._planners.values():
            planner.take_ready()
        coming = any(planner.queue.coming for planner in self._live)
        rested = not coming or time.monotonic() >= self._next_plan
        if any(planner.unplanned for planner in self._live) and not self._unsent and rested:
            yield from self._plan()
        self._send()
        for launch, event in self._fleet.poll():
            yield from self._handle(launch, event)
            if not self._live:
                return
        if self._live:
            yield from self._give_up_stopped()
        self._share_cores(busy=any(launch.backlog for launch in self._fleet.running))

    def _next_shards(self) -> dict[P, list[Shard]]:
        """Takes the first few that are unplanned: the same for all steps, so they go together."""
        unplanned = {key: p.shards[key] for p in self._live for key in p.unplanned}
        keys, images = [], 0
        for key in sorted(unplanned):
            if images < _PLANNED_IMAGES:
                keys.append(key)
                images += unplanned[key].live
        taken = {p: [unplanned[key] for key in keys if key in p.unplanned] for p in self._live}
        for planner in taken:
            planner.unplanned.difference_update(keys)
        return {planner: shards for planner, shards in taken.items() if shards}

    def _plan(self) -> Iterator[Outcome]:
        taken = self._next_shards()
        started, first = time.monotonic(), not self._next_plan  # the first also pins and indexes
        for planner, shards in taken.items():
            with self._stopping_only(planner):
                retried(self._compute, planner.before_planning, shards)
        # Where results to reuse lie all over the store, shards gather for one search.
        now = time.monotonic()
        self._next_plan = now + (0 if first else _PLANNING_REST * (now - started))
        parts, whole = defaultdict(list), []
        for planner in filter(taken.__contains__, self._live):
            with self._stopping_only(planner):
                for shard in taken[planner]:
                    try:
                        work = planner.plan(shard)
                    except OSError as error:
                        planner.released(shard.key)
                        yield planner.step.failure(shard, error)
                        continue
                    if work.count:
                        parts[shard.key].append(work)
                    else:
                        whole.append((planner, shard.key))
                planner.correct_bar()
        self._unsent += (parts[key] for key in sorted(parts))
        self._send()  # first, so that a model loads while the whole ones are reported
        for planner, key in whole:
            if not planner.error:
                with self._stopping_only(planner):
                    yield from planner.work_done(key)

    def _send(self) -> None:
        while self._unsent:
            if parts := [part for part in self._unsent[0] if not self._planners[part.owner].error]:
                if (launch := self._choose_launch()) is None:
                    break
                for part in parts:
                    launch.records[part.owner].left[part.key] = part.count
                self._fleet.send(launch, encode_work(parts))
            self._unsent.popleft()
        more = self._unsent or any(p.queue.coming or p.unplanned for p in self._live)
        for launch in self._fleet.running:
            if launch.backlog or self._compute.launcher == "local":
                launch.last_busy = time.monotonic()
            idle = time.monotonic() - launch.last_busy > _MOST_IDLE_SECONDS
            if launch.takes_work and (idle or not more):
                launch.takes_work = False
                self._fleet.send(launch, NO_MORE_WORK)

    def _choose_launch(self) -> _Launch | None:
        """An idle one, else a new one, else the least busy one that has room."""
        fleet = self._fleet
        launches = [launch for launch in fleet.running if launch.takes_work]
        launches.sort(key=lambda launch: launch.backlog)
        if launches and not launches[0].backlog:
            return launches[0]
        if fleet.ready:
            return self._start_launch()
        most = _MOST_BACKLOG
        if fleet.nodes > 1:  # none is left with a long tail, nor holds work while it is queued
            launches = [launch for launch in launches if launch.loaded]
            left = sum(planner.images_left for planner in self._live)
            most = min(most, left // (2 * fleet.nodes))
        return launches[0] if launches and launches[0].backlog < most else None

    def _start_launch(self) -> _Launch | None:
        planners = self._active
        with self._stopping_only(first := planners[0]):
            log = LaunchLog(self._workspace.project, first.name, first.progress)
            launch = _Launch(log, {planner.name: LaunchRecord() for planner in planners})
            self._fleet.start(self._task(planners), launch, gpus=self.uses_gpus)
            return launch
        return None

    def _handle(self, launch: _Launch, event: Event) -> Iterator[Outcome]:
        names = [event.owner] if event.owner else list(launch.records)
        planners = [self._planners[name] for name in names]
        for name in names:
            launch.records[name].update(event)
        if event.kind == self.progress_event:
            planners[0].advance(event.shard, event.count)
        if event.kind in FATAL:
            if not isinstance(error := FATAL[event.kind](event.message), _STOPPING):
                raise error
            for planner in planners if launch.loaded else planners[:1]:
                self._stop(planner, error)
        elif event.kind == "loaded":
            launch.loaded = True
            self._loaded([planner for planner in planners if not planner.error], event)
        elif event.kind == "committed":
            self._workspace.files.written(event.file)
            if not (planner := planners[0]).error:
                with self._stopping_only(planner):
                    planner.committed(event.file)
                    if event.shard not in launch.records[planner.name].left:
                        yield from planner.work_done(event.shard)
        elif event.kind == "shard_error" and event.file:
            if event.file not in self._workspace.files.damaged:
                self._workspace.files.found_damaged(event.file, "a worker could not read it")
        elif event.kind == "output":
            launch.log.write(event.message)
        elif event.kind == "note":
            if (text := f"{', '.join(names)}: {event.message}") not in self._noted:
                self._noted.add(text)
                planners[0].progress.note(text)
        elif event.kind == "ended":
            yield from self._review(launch)

    def _review(self, launch: _Launch) -> Iterator[Outcome]:
        """Has each step deal with the work that an ended launch has left of it."""
        unfinished = {self._planners[n]: r for n, r in launch.records.items() if r.left}
        if not unfinished:
            return
        # A rank may have died between a commit and its event.
        self._workspace.files.forget(self.written_by_launches)
        began = any(record.began for record in launch.records.values())
        judged = [planner for planner in unfinished if not planner.error]
        if not launch.loaded:
            first = self._planners[next(iter(launch.records))]
            judged = [] if first.error else judged[:1]
        retries: dict[str, list[str]] = defaultdict(list)  # the steps' names, by reason
        setbacks = 0
        for planner, record in unfinished.items():
            if planner.error:
                continue
            crash = record.crash or ""
            record.crash = crash and f"{crash} (see {launch.log.path})"
            verdict = planner.judge(record, began) if planner in judged else Verdict([], {}, 0)
            with self._stopping_only(planner):
                if verdict.never_starts and not any(other.loaded for other in self._fleet.running):
                    raise Unavailable(record.crash)
                yield from planner.recover(record, verdict, crash)
                if planner in judged and record.left.keys() - verdict.given_up.keys():
                    silent = "some images got no result"
                    reason = record.crash or next(iter(record.errors.values()), silent)
                    retries[reason].append(planner.name)
                    setbacks = max(setbacks, verdict.setbacks)
        self._fleet.rest(delay := self._compute.backoff(setbacks))
        for reason, names in retries.items():
            when = f" in {delay:g} s" if delay else ""
            self._run.progress.note(f"{', '.join(names)}: {reason}. Trying again{when}.")

    def _give_up_stopped(self) -> Iterator[Outcome]:
        """Fails a stopped step's shards, each once no launch can commit to it any more."""
        for name, planner in self._planners.items():
            if planner.error:
                records = [
                    each.records[name] for each in self._fleet.running if name in each.records
                ]
                keys = planner.unreported.difference(*(record.left for record in records))
                for key in keys:
                    planner.released(key)
                yield from planner.give_up(keys)


def loading_title(name: str) -> str:
    """Of the task in which a model loads. `estimate` finds its time by it."""
    return f"Loading {name}"


class ModelDispatcher(Dispatcher[ModelPlanner]):
    """Each launch is a torchrun that loads the model once, for as many shards as it is sent."""

    uses_gpus = True
    progress_event = "committed"
    written_by_launches = "chunks/"
    _model_folder = ""
    _cores = 0  # of this machine, that the workers keep busy

    def run(self) -> Outcomes:
        try:
            yield from super().run()
        finally:
            for planner in self._planners.values():
                planner.close()

    def _task(self, planners: list[ModelPlanner]) -> Task:
        workspace, compute, (first, *others) = self._workspace, self._compute, planners
        captioner, images = first.captioner, max(planner.images_left for planner in planners)
        model, version = workspace.model(captioner), workspace.pin(captioner).version
        require_runnable(captioner, model, compute)
        # Slurm's nodes often share this machine's cache and have no network. Ray's are apart.
        if not self._model_folder and compute.launcher != "ray":
            first.begin_task(f"Fetching {captioner.model}")
            self._model_folder = model.fetch(version, first.progress.detail)
        if not self._fleet.busy:
            first.begin_task(loading_title(captioner.name))
        local = compute.launcher == "local"
        if local and not captioner.endpoint:
            self._cores = lay_out(compute, images).busy_cores(captioner.loader_workers)
        job = Job(
            store=workspace.files.url,
            resize=workspace.resize,
            model=self._model_folder if local else "",
            settings=first.settings,
            others=[planner.settings for planner in others],
            kind=first.kind,
            images=images,
            nodes=min(self._fleet.nodes, len(first.shards)),
        )
        return functools.partial(run_on_node, job, compute, model, version)

    def _loaded(self, planners: list[ModelPlanner], event: Event) -> None:
        if not all(planner.has_bar for planner in planners):
            names = ", ".join(planner.name for planner in planners)
            how = ", ".join(f"{k} {v}" for k, v in event.details.items() if k in _SHOWN)
            self._run.progress.note(f"{names}: loaded ({how})")
        super()._loaded(planners, event)

    def _share_cores(self, busy: bool) -> None:
        self._run.reserved_cores = self._cores if busy else 0
