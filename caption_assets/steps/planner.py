"""One step's side of a run whose work is done by launches: what it lacks, and how that went."""

import abc
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any, ClassVar, Literal

from caption_assets.config.schema import CaptionerSettings
from caption_assets.execution.worker.job import ShardWork, to_ranges
from caption_assets.steps.base import Run, ShardQueue, Step
from caption_assets.steps.faults import FaultPolicy, LaunchRecord, Verdict, retried
from caption_assets.steps.progress import Outcome
from caption_assets.steps.reuse import ReuseIndex
from caption_assets.store.store import Shard


class Planner(abc.ABC):
    """Has all that stays apart when steps share launches: shards, progress, faults and outcomes.

    A shard is planned (what does it lack?), sent to a launch, and reported once that has committed
    all of it. If the launch ends first, the fault policy decides whether it is planned again.
    """

    def __init__(self, step: Step, queue: ShardQueue, run: Run, name: str) -> None:
        """`name` starts its notes, and ends the names of its logs."""
        self.step = step
        self.workspace = step.workspace
        self.queue = queue
        self.name = name
        self.progress = run.progress.lane()
        self.shards = dict(queue.coming)
        self.unreported: set[str] = set()  # of those taken from the queue
        self.unplanned: set[str] = set()
        self.error: Exception | None = None  # that has stopped it
        self._run = run
        self.compute = run.compute
        self._policy = FaultPolicy(run.compute.max_attempts)
        # Images by shard: all that launches are likely to do in this run, and those they have done.
        self._expected = Counter(
            {
                shard.key: step.images_left({shard: step.states(shard)[step.name]})
                for shard in self.shards.values()
            }
        )
        self._made: Counter[str] = Counter()
        self._made_before_bar: int | None = None  # None while there is no progress bar

    # What a subclass says

    @abc.abstractmethod
    def _missing(self, shard: Shard) -> ShardWork:
        """What the shard lacks."""

    @abc.abstractmethod
    def _finish(self, shard: Shard) -> Outcome:
        """For a shard that lacks nothing more. May raise `OSError`."""

    def work_is_certain(self) -> bool:
        """Whether a launch may start before any shard is ready for it."""
        return False

    def before_planning(self, shards: list[Shard]) -> None:  # noqa: B027
        """Called with the shards that `plan` is about to be called for."""

    def committed(self, file: str) -> None:  # noqa: B027
        """Called with each file that a launch has written for this step."""

    def _isolate(self, shard: Shard, row: int, error: str) -> bool:
        """Stores an image that crashes the worker as failed. Returns whether that is news."""
        return False

    def released(self, key: str) -> None:  # noqa: B027
        """Called when no launch works on a shard any more, though it may not be whole."""

    def work_done(self, key: str) -> Iterator[Outcome]:
        yield self._outcome(key)

    # Its shards

    @property
    def has_shards(self) -> bool:
        """Whether any is yet to be reported."""
        return bool(self.queue.coming or self.unreported)

    def take_ready(self) -> None:
        while shard := self.queue.take():
            self.unreported.add(shard.key)
            self.unplanned.add(shard.key)

    def plan(self, shard: Shard) -> ShardWork:
        """May raise `OSError`."""
        work = retried(self.compute, self._missing, shard)
        self._expected[shard.key] = self._made[shard.key] + work.count
        return work

    def _outcome(self, key: str) -> Outcome:
        try:
            return retried(self.compute, self._finish, self.shards[key])
        except OSError as error:
            return self.step.failure(self.shards[key], error)

    # Its progress

    @property
    def images_left(self) -> int:
        return self._expected.total() - self._made.total()

    def begin_task(self, title: str) -> None:
        """Shows a task that counts no images, in place of the bar."""
        self.progress.begin(title)
        self._made_before_bar = None

    @property
    def has_bar(self) -> bool:
        return self._made_before_bar is not None

    def begin_bar(self) -> None:
        if self._made_before_bar is None:
            self._made_before_bar = self._made.total()
            self.progress.begin(self.step.title or self.name, self.images_left)

    def correct_bar(self) -> None:
        """For when planning has found out what is left."""
        if self._made_before_bar is not None:
            self.progress.set_total(self._expected.total() - self._made_before_bar)

    def advance(self, key: str, images: int) -> None:
        self._made[key] += images
        self.progress.advance(images)

    def end(self) -> None:
        """Called once all its shards are reported."""
        self.progress.end()

    # Its faults

    def judge(self, record: LaunchRecord, others_began: bool) -> Verdict:
        return self._policy.judge(record, others_began)

    def recover(self, record: LaunchRecord, verdict: Verdict, crash: str) -> Iterator[Outcome]:
        """Gives up, or plans again, each shard that an ended launch has left unfinished."""
        for key, row in verdict.guilty:
            try:
                news = self._isolate(self.shards[key], row, f"it crashes the worker: {crash}")
                if news and (reason := self._policy.isolated(key, record.crash or "")):
                    verdict.given_up[key] = reason
            except OSError as error:
                verdict.given_up[key] = str(error)
        for key in record.left:
            self.released(key)
        for key, reason in verdict.given_up.items():
            yield self.step.failure(self.shards[key], reason)
        self.unplanned |= record.left.keys() - verdict.given_up.keys()

    def give_up(self, keys: Collection[str]) -> Iterator[Outcome]:
        """Once it has stopped: fails each of these shards that is not done."""
        assert self.error
        for shard in map(self.shards.__getitem__, sorted(keys)):
            done = self.step.states(shard)[self.step.name].current
            yield self._outcome(shard.key) if done else self.step.failure(shard, self.error)


class ModelPlanner(Planner):
    """Of a step whose launches load a model."""

    kind: ClassVar[Literal["caption", "verify", "score"]]

    def __init__(self, step: Step, queue: ShardQueue, run: Run, model: CaptionerSettings) -> None:
        super().__init__(step, queue, run, model.name)
        self.captioner = model
        if model.endpoint:  # the server does the work
            self.compute = run.compute.model_copy(update={"launcher": "local"})
        self._index: ReuseIndex | None = None  # a subclass opens it once the model is pinned

    @property
    def settings(self) -> CaptionerSettings:
        """As the workers get them."""
        return self.captioner

    def close(self) -> None:
        if self._index:
            self._index.close()

    def _work(self, shard: Shard, fingerprint: str, rows: list[int], **more: Any) -> ShardWork:
        suspects = self._policy.suspects(shard.key)
        return ShardWork(
            key=shard.key,
            owner=self.name,
            fingerprint=fingerprint,
            rows=to_ranges([row for row in rows if row not in suspects]),
            suspects=to_ranges([row for row in rows if row in suspects]),
            **more,
        )
