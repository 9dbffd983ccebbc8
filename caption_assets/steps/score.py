"""The step `scores`: compares each image with each of its texts, once."""

import contextlib
import functools
from collections.abc import Mapping

from caption_assets.steps.base import Outcomes, Query, Run, ShardQueue, States, Step, StepState
from caption_assets.steps.dispatch import ModelDispatcher
from caption_assets.steps.embed import Embed, ScorePlanner, ScorerStep
from caption_assets.steps.generate import Generate, captioning_steps, with_images
from caption_assets.steps.progress import Outcome
from caption_assets.steps.resize import Resize
from caption_assets.store.filtered import FILTER
from caption_assets.store.fingerprints import fingerprint
from caption_assets.store.store import Shard


class Score(ScorerStep):
    """The cosine of each image with each of its captions, and with its source text."""

    name = "scores"
    inputs = (Embed.name, "captions")
    label = "score"
    title = "Scoring"
    query = Query("captions", "key, captioner, score")
    takes_partial_inputs = True
    columns = ["image_id", "text_ids", "scores"]  # noqa: RUF012

    @functools.cached_property
    def captioners(self) -> list[Generate]:
        """Those that write prose. A cosine says nothing about JSON."""
        return [step for step in captioning_steps(self) if step.captioner.schema is None]

    def captions(self, shard: Shard) -> dict[str, bool]:
        return {
            folder: step.captioner.first_sentence
            for step in self.captioners
            if (folder := self.workspace.fingerprint(step.captioner, shard))
        }

    def scored_version(self, shard: Shard, states: States) -> str:
        return self._texts_version(shard, states, with_images(self.captioners, states))

    def _texts_version(self, shard: Shard, states: States, captioners: list[Generate]) -> str:
        """A hash of all that is to be scored. The store's format fixes how it is made."""
        captions = [
            (folder, states[step.name].version)
            for step in captioners
            if (folder := self.workspace.fingerprint(step.captioner, shard))
        ]
        resized = states[Resize.name]
        return fingerprint([resized.version if resized.current else None, sorted(captions)])

    def state(self, shard: Shard, earlier: States) -> StepState:
        with contextlib.suppress(OSError):
            if scores := self.workspace.scores(shard):
                footer = scores.footer() or {}
                version = fingerprint([footer.get("write_id"), scores.chunks()])
                # A file may also count the redos that had no image in its shard.
                redos = [step for step in self.captioners if step.captioner.only]
                counted = with_images(self.captioners, earlier)
                same_texts = any(
                    footer.get("inputs") == self._texts_version(shard, earlier, captioners)
                    for captioners in (
                        [s for s in self.captioners if s in counted or s in redos[:count]]
                        for count in range(len(redos) + 1)
                    )
                )
                return self._state(
                    shard, footer if same_texts else None, version, "skipped", "unscored"
                )
        return StepState(pending=shard.live)

    def next_run(self, states: Mapping[Shard, StepState]) -> list[str]:
        left = sum(shard.live for shard, state in states.items() if not state.current)
        return [f"score the new texts of {left:,} images"] if left else []

    def blocked(self, shard: Shard, failed: set[str]) -> str | None:
        """Where the captioners could not even start, the run should end and say so."""
        states = self.states(shard)
        captions = [states[step.name] for step in self.captioners]
        untouched = any(s.pending for s in captions) and not any(s.ok for s in captions)
        just_failed = any(step.name in failed for step in self.captioners)
        if not states[Resize.name].current or (untouched and just_failed):
            return "it has no captions"
        if FILTER in states and not states[FILTER].current:
            return "it is not filtered"
        return None

    def run(self, queue: ShardQueue, run: Run) -> Outcomes:
        """Reports each shard's embeddings too, unless those were made before the filter."""
        embed, shards = self.upstream[0], dict(queue.coming)
        planner = ScorePlanner(self, queue, run)
        with contextlib.closing(ModelDispatcher([planner], run).run()) as outcomes:
            for outcome in outcomes:
                if outcome:
                    shard = shards[outcome.shard]
                    if embed.made_by:
                        yield self._embedded(embed, shard, outcome)
                    if not outcome.error and (missing := self.missing_inputs(self.states(shard))):
                        outcome = self.failure(shard, missing, knock_on=True)
                yield outcome

    def _embedded(self, embed: Step, shard: Shard, scored: Outcome) -> Outcome:
        if not scored.error or self.states(shard)[embed.name].done:
            return embed.describe(shard)
        return embed.failure(shard, "its images are not embedded", knock_on=True)
