"""The steps `image_embeddings` and `scores`: embeds each image once, and scores each text once."""

import contextlib
import functools
from collections.abc import Iterable, Mapping
from typing import Self

import pyarrow as pa

from caption_assets.config.schema import CaptionerSettings
from caption_assets.execution.worker.job import ShardWork
from caption_assets.steps.base import (
    Outcomes,
    Query,
    Run,
    ShardQueue,
    States,
    Step,
    StepState,
    live_rows,
)
from caption_assets.steps.dispatch import ModelDispatcher
from caption_assets.steps.generate import Generate, captioning_steps, still_excluded, with_images
from caption_assets.steps.planner import ModelPlanner
from caption_assets.steps.progress import Outcome
from caption_assets.steps.resize import Resize, usable_ids, usable_rows
from caption_assets.steps.reuse import Key, ReuseIndex
from caption_assets.steps.workspace import Workspace
from caption_assets.store.captions import Row
from caption_assets.store.fingerprints import fingerprint
from caption_assets.store.parquet import Footer
from caption_assets.store.scores import ShardScores, texts_to_score
from caption_assets.store.store import Shard


class _ScorerStep(Step):
    """Both steps keep their results in one file for each shard, which the same workers write."""

    kind = "pytorch"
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
        spec = self.workspace.score_spec()
        return {f"scores/{fingerprint(spec)}"} if spec else set()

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

    def _state(self, shard: Shard, footer: Footer | None, version: str) -> StepState:
        if not footer or not still_excluded(self.workspace, shard, footer):
            return StepState(pending=shard.live, version=version)
        return StepState(
            ok=footer["ok"],
            failed=footer["failed"],
            attempts=footer["attempts"],
            version=version,
            current=not footer["failed"],
        )


class Embed(_ScorerStep):
    """A SigLIP embedding of each image, for scores and `caption-assets search`."""

    name = "image_embeddings"
    inputs = (Resize.name,)
    label = "embed"
    title = None
    made_by = "scores"
    columns = ["image_id", "embedding"]  # noqa: RUF012

    def state(self, shard: Shard, earlier: States) -> StepState:
        with contextlib.suppress(OSError):
            if scores := self.workspace.scores(shard):
                version = f"{scores.fingerprint}-{earlier[Resize.name].version}"
                return self._state(shard, scores.footer(), version)
        return StepState(pending=shard.live)

    def next_run(self, states: Mapping[Shard, StepState]) -> list[str]:
        return []


class Score(_ScorerStep):
    """The cosine of each image with each of its captions, and with its source text."""

    name = "scores"
    inputs = (Embed.name, "captions")
    label = "score"
    title = "Scoring"
    query = Query("captions", "key, captioner, score")
    uses_model = True
    takes_partial_inputs = True
    columns = ["image_id", "text_ids", "scores"]  # noqa: RUF012

    @functools.cached_property
    def captioners(self) -> list[Generate]:
        return captioning_steps(self)

    def texts_version(self, shard: Shard, states: States, captioners: list[Generate]) -> str:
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
                    footer.get("inputs") == self.texts_version(shard, earlier, captioners)
                    for captioners in (
                        [s for s in self.captioners if s in counted or s in redos[:count]]
                        for count in range(len(redos) + 1)
                    )
                )
                return self._state(shard, footer if same_texts else None, version)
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
        return None

    def run(self, queue: ShardQueue, run: Run) -> Outcomes:
        """Two outcomes for each shard: of its embeddings, and of its scores."""
        embed, shards = self.upstream[0], dict(queue.coming)
        planner = _ScorePlanner(self, queue, run)
        with contextlib.closing(ModelDispatcher([planner], run).run()) as outcomes:
            for outcome in outcomes:
                if outcome:
                    shard = shards[outcome.shard]
                    if not outcome.error or self.states(shard)[embed.name].done:
                        yield embed.describe(shard)
                    else:
                        yield embed.failure(shard, "its images are not embedded", knock_on=True)
                    if not outcome.error and (missing := self.missing_inputs(self.states(shard))):
                        outcome = self.failure(shard, missing, knock_on=True)
                yield outcome


class _ScorePlanner(ModelPlanner):
    """One run of the scorer. A renamed or copied image takes its twin's embedding and scores."""

    kind = "score"
    step: Score

    def __init__(self, step: Score, queue: ShardQueue, run: Run) -> None:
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
        wanted = {s: self._unembedded(s) for s in shards if not self._is_current(s)}
        found = self._index.find({key for images in wanted.values() for key in images.values()})
        for shard, images in wanted.items():
            if twins := [found[k] | {"image_id": id} for id, k in images.items() if k in found]:
                self._scores(shard).append(twins, {})

    def _unembedded(self, shard: Shard) -> dict[str, Key]:
        """By id, the reuse key of each image of the shard that has no embedding yet."""
        with contextlib.suppress(OSError):  # `_missing` reports it
            settled = self._scores(shard).read().rows.keys() | self.workspace.decisions.excluded(
                shard
            )
            images = usable_rows(self.workspace, shard).values()
            return {id: (content,) for id, content in images if id not in settled}
        return {}

    def _missing(self, shard: Shard) -> ShardWork:
        workspace, scores = self.workspace, self._scores(shard)
        if self._is_current(shard):
            return self._work(shard, scores.fingerprint, [])
        captions = {
            folder: captioner.first_sentence
            for captioner in workspace.config.captioners
            if (folder := workspace.fingerprint(captioner, shard))
        }
        texts, stored = texts_to_score(workspace.files, shard.key, captions), scores.read().rows
        rows, excluded = [], workspace.decisions.excluded(shard)
        for row, (id, _) in usable_rows(workspace, shard).items():
            old = stored.get(id)
            if old and old["crashed"]:
                self._policy.distrust(shard.key, row)
            known = old and old["status"] == "ok" and texts[id].keys() <= set(old["text_ids"])
            if not known and id not in excluded and (shard.key, row) not in self._isolated:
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
        step, scores = self.step, self._scores(shard)
        if not (states := step.states(shard))[step.name].current:
            excluded = self.workspace.decisions.excluded(shard)
            ids = [id for id in usable_ids(self.workspace, shard) if id not in excluded]
            inputs = step.texts_version(shard, states, with_images(step.captioners, states))
            scores.fold(ids, scores.read(), inputs=inputs, skipped=sorted(excluded))
            if self._index:
                self._index.add(scores)
        if failed := (scores.footer() or {}).get("failed"):
            error = step.failed_images(shard)[0]["error"]
            return step.failure(shard, f"{failed} images have no score, as {error}")
        return step.describe(shard)
