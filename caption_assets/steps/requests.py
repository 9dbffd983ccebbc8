"""What captioning and verifying have in common: a model answers one request for each image."""

import abc
from collections.abc import Iterable
from typing import ClassVar

from caption_assets.config.schema import CaptionerSettings
from caption_assets.errors import ConditionFailed
from caption_assets.steps.base import Outcomes, Run, ShardQueue, States, Step, StepState
from caption_assets.steps.chain import Plan, Tally
from caption_assets.steps.dispatch import ModelDispatcher
from caption_assets.steps.progress import Outcome
from caption_assets.steps.request_planner import RequestPlanner, Requests
from caption_assets.steps.sharing import sharing_a_model
from caption_assets.store.captions import ShardCaptions, Stored, least_attempts
from caption_assets.store.fingerprints import Spec
from caption_assets.store.parquet import tuples
from caption_assets.store.store import Shard, shard_file


class RequestStep(Step, abc.ABC):
    """A request is a picture and a prompt. Its result is stored under the two."""

    kind = "pytorch"
    uses_model = True
    keeps_removed_images = True
    stored_as: ClassVar[type[ShardCaptions]]
    asks: CaptionerSettings  # the model

    @abc.abstractmethod
    def spec(self, source: str) -> Spec | None:
        """None until its models are pinned."""

    @abc.abstractmethod
    def results(self, shard: Shard) -> ShardCaptions | None:
        """None until its models are pinned."""

    @abc.abstractmethod
    def is_planned(self, states: States) -> bool:
        """Whether the steps that choose its images are through with the shard."""

    @abc.abstractmethod
    def plan(self, shard: Shard, states: States | None = None) -> Plan:
        """Raises `OSError` unless the shard is resized and filtered."""

    @abc.abstractmethod
    def planner(self, queue: ShardQueue, run: Run, requests: dict[str, Requests]) -> RequestPlanner:
        """The planners of a launch share `requests`."""

    @abc.abstractmethod
    def fold(self, shard: Shard) -> Outcome:
        """Turns the chunks of a shard that has all its rows into its file, and describes it."""

    @abc.abstractmethod
    def _outcome(self, shard: Shard, stored: Stored, tally: Tally) -> Outcome: ...

    def folders(self, shards: Iterable[Shard]) -> set[str]:
        return {f"{each.area}/{each.fingerprint}" for each in map(self.results, shards) if each}

    def _stored(self, shard: Shard) -> Stored:
        results = self.results(shard)
        return results.read() if results else Stored()

    def tally(self, shard: Shard, stored: Stored, states: States | None = None) -> Tally:
        excluded = self.workspace.decisions.excluded(shard)
        return Tally.of(self.plan(shard, states), stored.rows, excluded)

    @staticmethod
    def _state_of(tally: Tally, stored: Stored, version: str) -> StepState:
        """For a shard whose footer does not have today's counts."""
        ok = len(tally.rows) - len(tally.failed)
        return StepState(
            ok=ok,
            failed=len(tally.failed),
            pending=len(tally.ids) - len(tally.rows) + len(tally.waiting),
            waiting=len(tally.waiting),
            attempts=least_attempts(tally.failed),
            version=version,
            current=ok == len(tally.ids) and not (tally.waiting or stored.chunks),
        )

    def blocked(self, shard: Shard, failed: set[str]) -> str | None:
        states = self.states(shard)
        return None if self.is_planned(states) else self.missing_inputs(states)

    def failed_images(self, shard: Shard) -> list[dict[str, str]]:
        try:
            failed, keys = self.tally(shard, self._stored(shard)).failed, self._keys(shard)
        except (OSError, ConditionFailed):  # a run reports those
            return []
        return [
            {"key": keys[row["image_id"]], "captioner": self.label, "error": row["error"]}
            for row in failed
        ]

    def _keys(self, shard: Shard) -> dict[str, str]:
        return dict(tuples(self.files.read_table(shard_file(shard.key), ["image_id", "key"])))

    def describe(self, shard: Shard) -> Outcome:
        return self._outcome(shard, stored := self._stored(shard), self.tally(shard, stored))

    def _failure(self, shard: Shard, tally: Tally) -> Outcome | None:
        """If one of the shard's images has failed, here or upstream."""
        tally.require_rows()
        if failed := tally.failed:
            example = f"{self._keys(shard)[failed[0]['image_id']]}: {failed[0]['error']}"
            count = f"{len(failed)} of {len(tally.rows)}"
            return self.failure(shard, f"{count} images failed, as {example}")
        if self.takes_partial_inputs and (missing := self.missing_inputs(self.states(shard))):
            return self.failure(shard, missing, knock_on=True)
        return None

    def run(self, queue: ShardQueue, run: Run) -> Outcomes:
        return self.run_with_others({self: queue}, run)

    def run_with_others(self, waiting: dict[Step, ShardQueue], run: Run) -> Outcomes:
        """In one launch with the steps of its kind that have work for the same model.

        One that reads a model which has yet to have its turn must wait for that.
        """
        alike = [step for step in waiting if isinstance(step, type(self)) and step is not self]
        together = [self]
        if alike and self._has_work(waiting[self]):
            others = [step for step in alike if step._has_work(waiting[step])]
            together = sharing_a_model(self, others, run.progress.note)
        for step in list(together):
            turns = [each for each in step.ancestors if each.uses_model and each in waiting]
            if not all(each in together for each in turns):
                together.remove(step)
        requests: dict[str, Requests] = {}
        planners = [step.planner(waiting.pop(step), run, requests) for step in together]
        return ModelDispatcher(planners, run).run()

    def _has_work(self, queue: ShardQueue) -> bool:
        shards = queue.coming.values()
        return any(self.images_left({shard: self.states(shard)[self.name]}) for shard in shards)
