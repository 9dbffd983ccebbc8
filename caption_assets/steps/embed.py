"""The step `image_embeddings`, and the run of the scoring model that it shares with `scores`."""

import contextlib
import dataclasses
from collections.abc import Iterable, Mapping
from typing import Self

import pyarrow as pa

from caption_assets.config.schema import CaptionerSettings
from caption_assets.execution.worker.job import ShardWork
from caption_assets.steps.base import Outcomes, Run, ShardQueue, States, Step, StepState, live_rows
from caption_assets.steps.dispatch import ModelDispatcher
from caption_assets.steps.phrases import missing_phrases, phrases_folder, store_phrases
from caption_assets.steps.planner import ModelPlanner
from caption_assets.steps.progress import Outcome
from caption_assets.steps.resize import Resize, usable_ids, usable_rows
from caption_assets.steps.reuse import Key, ReuseIndex
from caption_assets.steps.workspace import Workspace
from caption_assets.store.captions import Row
from caption_assets.store.filtered import FILTER, dropped_ids
from caption_assets.store.fingerprints import fingerprint
from caption_assets.store.parquet import Footer
from caption_assets.store.scores import EMBED, ShardScores, texts_to_score
from caption_assets.store.store import Shard


def skipped_ids(workspace: Workspace, shard: Shard) -> frozenset[str]:
    """The images that an edit excludes or the filter drops."""
    excluded = workspace.decisions.excluded(shard)
    if workspace.conditions.exist:
        return excluded | dropped_ids(workspace.files, shard.key)
    return excluded


class ScorerStep(Step):
    """Both steps keep their results in one file for each shard, which the same workers write."""

    kind = "pytorch"
    uses_model = True
    keeps_removed_images = True
    columns: list[str]

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        assert workspace.scorer
        self.scorer: CaptionerSettings = workspace.scorer
        self.version = fingerprint([self.scorer.model, self.scorer.revision, workspace.resize])

    @classmethod
    def instances(cls, workspace: Workspace) -> list[Self]:
        return [cls(workspace)] if workspace.scorer else []

    def folders(self, shards: Iterable[Shard]) -> set[str]:
        spec, phrases = self.workspace.score_spec(), phrases_folder(self.workspace)
        return {f"scores/{fingerprint(spec)}", phrases} if spec and phrases else set()

    def file(self, shard: Shard) -> str:
        scores = self.workspace.scores(shard)
        assert scores is not None  # the model is pinned
        return scores.file

    def rows(self, shard: Shard) -> pa.Table:
        return live_rows(self.files.read_table(self.file(shard), self.columns), shard)

    def describe(self, shard: Shard) -> Outcome:
        footer = self.files.footer(self.file(shard)) or {}
        return self.success(shard, footer.get("ok", 0), file=f"{self.files.url}/{self.file(shard)}")

    def failed_images(self, shard: Shard) -> list[dict[str, str]]:
        rows: Iterable[Row] = ()
        with contextlib.suppress(OSError):
            rows = scores.read().rows.values() if (scores := self.workspace.scores(shard)) else ()
        return [
            {"image_id": row["image_id"], "error": row["error"]} for row in rows if row["error"]
        ]

    def skipped(self, shard: Shard) -> frozenset[str]:
        """The images for which this step calls no model."""
        return skipped_ids(self.workspace, shard)

    def captions(self, shard: Shard) -> dict[str, bool]:
        """Those that it scores beside the source's text, as `texts_to_score` takes them."""
        return {}

    def scored_version(self, shard: Shard, states: States) -> str | None:
        """A hash of the captions that it scores, for the footer of the shard's file."""
        return None

    def _state(self, shard: Shard, footer: Footer | None, version: str, *lacks: str) -> StepState:
        """`lacks` are the footer's lists of ids that were left out, and must still be unwanted."""
        left_out = {id for key in lacks for id in (footer or {}).get(key, ())}
        if not footer or not left_out <= self.skipped(shard) | shard.retired:
            return StepState(pending=shard.live, version=version)
        return StepState(
            ok=footer["ok"],
            failed=footer["failed"],
            attempts=footer["attempts"],
            version=version,
            current=not footer["failed"],
        )


class Embed(ScorerStep):
    """A SigLIP embedding of each image, for scores, `[similarity]` and `caption-assets search`."""

    name = EMBED
    label = "embed"
    title = "Embedding"
    columns = ["image_id", "embedding"]  # noqa: RUF012

    def __init__(self, workspace: Workspace) -> None:
        """It precedes the filter if a condition needs it. Else `scores` makes it in passing."""
        super().__init__(workspace)
        self.inputs = [Resize.name]
        self.precedes_filter = self.on_demand = workspace.conditions.need_embeddings
        if not self.precedes_filter:
            self.made_by = "scores"
            if workspace.conditions.exist:
                self.inputs.append(FILTER)

    def skipped(self, shard: Shard) -> frozenset[str]:
        if self.precedes_filter:
            return self.workspace.decisions.excluded(shard)
        return super().skipped(shard)

    def state(self, shard: Shard, earlier: States) -> StepState:
        state = self._state_of_images(shard, earlier)
        return (
            dataclasses.replace(state, current=False) if missing_phrases(self.workspace) else state
        )

    def _state_of_images(self, shard: Shard, earlier: States) -> StepState:
        """Before the filter, an image that fails gets nulls, or it would hold up all captions."""
        with contextlib.suppress(OSError):
            if scores := self.workspace.scores(shard):
                version = f"{scores.fingerprint}-{earlier[Resize.name].version}"
                state = self._state(shard, scores.footer(), version, "skipped")
                if self.precedes_filter and state.failed:
                    return StepState(state.ok, rejected=state.failed, version=version, current=True)
                return state
        return StepState(pending=shard.live)

    def images_left(self, states: Mapping[Shard, StepState], incoming: int = 0) -> int:
        return incoming + sum(state.pending + state.failed for state in states.values())

    def next_run(self, states: Mapping[Shard, StepState]) -> list[str]:
        lines = [f"embed the phrase {phrase!r}" for phrase in missing_phrases(self.workspace)]
        if self.precedes_filter and (left := self.images_left(states)):
            lines.append(f"embed {left:,} images")
        return lines

    def run(self, queue: ShardQueue, run: Run) -> Outcomes:
        return ModelDispatcher([ScorePlanner(self, queue, run)], run).run()


class ScorePlanner(ModelPlanner):
    """One run of the scorer. A renamed or copied image takes its twin's embedding and scores."""

    kind = "score"
    step: ScorerStep

    def __init__(self, step: ScorerStep, queue: ShardQueue, run: Run) -> None:
        super().__init__(step, queue, run, step.scorer)
        self._isolated: set[tuple[str, int]] = set()

    def _scores(self, shard: Shard) -> ShardScores:
        scores = self.workspace.scores(shard)
        assert scores is not None  # the model is pinned
        return scores

    def _is_current(self, shard: Shard) -> bool:
        return self.step.states(shard)[self.step.name].current

    def before_planning(self, shards: list[Shard]) -> None:
        workspace = self.workspace
        if self._index is None:
            workspace.pin(self.captioner, self.progress.note)
            workspace.store.save_spec("scores", workspace.score_spec() or {})
            folder = self._scores(shards[0]).fingerprint
            path = workspace.project.reuse_indexes / f"{folder}.sqlite"
            self._index = ReuseIndex(path, workspace.files, ShardScores, [folder], ["content_hash"])
        store_phrases(workspace, self.progress.note)
        wanted = {s: self._unembedded(s) for s in shards if not self._is_current(s)}
        found = self._index.find({key for images in wanted.values() for key in images.values()})
        for shard, images in wanted.items():
            if twins := [found[k] | {"image_id": id} for id, k in images.items() if k in found]:
                self._scores(shard).append(twins, {})

    def _unembedded(self, shard: Shard) -> dict[str, Key]:
        """By id, the reuse key of each image of the shard that has no embedding yet."""
        with contextlib.suppress(OSError):  # `_missing` reports it
            settled = self._scores(shard).read().rows.keys() | self.step.skipped(shard)
            images = usable_rows(self.workspace, shard).values()
            return {id: (content,) for id, content in images if id not in settled}
        return {}

    def _missing(self, shard: Shard) -> ShardWork:
        workspace, scores = self.workspace, self._scores(shard)
        if self._is_current(shard):
            return self._work(shard, scores.fingerprint, [])
        captions = self.step.captions(shard)
        texts, stored = texts_to_score(workspace.files, shard.key, captions), scores.read().rows
        rows, skipped = [], self.step.skipped(shard)
        for row, (id, _) in usable_rows(workspace, shard).items():
            old = stored.get(id)
            if old and old["crashed"]:
                self._policy.distrust(shard.key, row)
            known = old and old["status"] == "ok" and texts[id].keys() <= set(old["text_ids"])
            if not known and id not in skipped and (shard.key, row) not in self._isolated:
                rows.append(row)
        return self._work(
            shard, scores.fingerprint, rows, captions=captions, chunks=scores.chunks()
        )

    def _isolate(self, shard: Shard, row: int, error: str) -> bool:
        id, content = usable_rows(self.workspace, shard)[row]
        old = self._scores(shard).read().rows.get(id, {})
        failed = {
            **old,
            "image_id": id,
            "content_hash": content,
            "status": "failed",
            "error": error,
            "attempts": self.compute.max_attempts,
            "crashed": True,
        }
        self._scores(shard).append([failed], {})
        self._isolated.add((shard.key, row))
        return not old.get("crashed")

    def _finish(self, shard: Shard) -> Outcome:
        step = self.step
        if not (states := step.states(shard))[step.name].current:
            self._fold(shard, step.scored_version(shard, states))
        state = step.states(shard)[step.name]
        if lacking := state.failed + state.rejected:
            what = "embedding" if isinstance(step, Embed) else "score"
            problem = f"{lacking} images have no {what}, as {step.failed_images(shard)[0]['error']}"
            if state.failed:
                return step.failure(shard, problem)
            self.progress.note(f"Shard {shard.key}: {problem}. Conditions read nulls for them.")
        return step.describe(shard)

    def _fold(self, shard: Shard, inputs: str | None) -> None:
        """The footer lists the images with no embedding, and all whose captions are not scored."""
        stored, skipped = (scores := self._scores(shard)).read(), self.step.skipped(shard)
        left_out = {id for id in skipped if stored.rows.get(id, {}).get("status") != "ok"}
        scores.fold(
            [id for id in usable_ids(self.workspace, shard) if id not in left_out],
            stored,
            inputs=inputs,
            skipped=sorted(skipped - stored.rows.keys()),
            unscored=sorted(skipped),
        )
        if self._index:
            self._index.add(scores)
