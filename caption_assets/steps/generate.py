"""The steps `captions/<name>`: what one captioner has stored for a shard, and what it lacks."""

import contextlib
import functools
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, Self

import pyarrow as pa
import pyarrow.compute as pc

from caption_assets.config.schema import CaptionerSettings
from caption_assets.errors import UsageError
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
)
from caption_assets.steps.captioning import CaptionPlanner, Requests
from caption_assets.steps.dispatch import ModelDispatcher
from caption_assets.steps.progress import Outcome
from caption_assets.steps.resize import Resize, usable_ids, usable_rows
from caption_assets.steps.sharing import sharing_a_model
from caption_assets.steps.workspace import Workspace
from caption_assets.store import schemas
from caption_assets.store.captions import Stored, caption_of, cleaned, least_attempts
from caption_assets.store.fingerprints import caption_spec, fingerprint
from caption_assets.store.parquet import Footer, tuples
from caption_assets.store.store import Shard, merged_file, shard_file


class Generate(Step):
    """A caption for each image from one model. A shard is resized first if need be."""

    inputs = (Resize.name,)
    kind = "pytorch"
    uses_model = True
    keeps_removed_images = True

    def __init__(self, workspace: Workspace, captioner: CaptionerSettings) -> None:
        super().__init__(workspace)
        self.captioner = captioner
        self.name = f"captions/{captioner.name}"
        self.query = Query("captions", "key, caption, error", f"captioner = '{captioner.name}'")

    @classmethod
    def instances(cls, workspace: Workspace) -> list[Self]:
        return [cls(workspace, captioner) for captioner in workspace.config.captioners]

    @property
    def label(self) -> str:
        return self.captioner.name

    @property
    def title(self) -> str:
        return f"Captioning with {self.captioner.name}"

    @property
    def metadata(self) -> dict[str, Any]:
        return {"model": self.captioner.model, "prompt": self.captioner.prompt}

    @functools.cached_property
    def version(self) -> str:  # type: ignore[override]
        """Like the fingerprint, but known before the model is pinned and across all sources."""
        workspace, model = self.workspace, self.workspace.model(self.captioner)
        labels = {
            name: workspace.label_digests[name] for name, known in workspace.labels.items() if known
        }
        model_type = model.known_type()
        if model_type is None and model.kind == "folder":  # its weights may have been deleted
            with contextlib.suppress(UsageError):  # a run reports that
                model_type = pin.model_type if (pin := workspace.pinned(self.captioner)) else None
        settings = workspace.effective(self.captioner, model_type)
        name = f"{model.name}@{model.revision}"
        return fingerprint(caption_spec(settings, name, workspace.config.resize, labels))

    def folders(self, shards: Iterable[Shard]) -> set[str]:
        fingerprints = (self.workspace.fingerprint(self.captioner, shard) for shard in shards)
        return {f"captions/{each}" for each in fingerprints if each}

    def rows(self, shard: Shard) -> pa.Table:
        captions = self.workspace.captions(self.captioner, shard)
        table = captions.table(folded=False) if captions else schemas.CAPTIONS.empty_table()
        ids = pa.array(usable_ids(self.workspace, shard, self.captioner), pa.string())
        table = table.filter(pc.field("image_id").isin(ids) & (pc.field("status") == "ok"))
        return cleaned(table, self.captioner)

    def state(self, shard: Shard, earlier: States) -> StepState:
        """It is current and has no version where the shard has no image for this captioner."""
        if not earlier[Resize.name].current:
            return StepState(pending=self._count_unresized(shard))
        workspace, wanted = self.workspace, earlier[Resize.name].ok
        captions = workspace.captions(self.captioner, shard)
        try:
            if self.captioner.only and not (
                wanted := len(usable_rows(workspace, shard, self.captioner))
            ):
                return StepState(current=True)
            excluded = workspace.decisions.excluded(shard)
            footer, chunks = (captions.footer(), captions.chunks()) if captions else (None, [])
            if footer and self._counts_hold(shard, footer, wanted):
                if not footer["failed"] or not (chunks or excluded):
                    return StepState(
                        ok=footer["ok"],
                        failed=footer["failed"],
                        attempts=footer["attempts"],
                        version=footer["write_id"],
                        current=not footer["failed"],
                    )
            elif footer is None and not chunks and not excluded:
                return StepState(pending=wanted)
            stored = captions.read() if captions else Stored()
            ids, _ = self._split_skipped(shard, stored)
        except OSError:
            return StepState(pending=wanted)
        rows = [stored.rows.get(id, {"status": "pending"}) for id in ids]
        counts = Counter(row["status"] for row in rows)
        parts = [footer and footer["write_id"], stored.chunks]
        return StepState(
            ok=counts["ok"],
            failed=counts["failed"],
            pending=counts["pending"],
            attempts=least_attempts([row for row in rows if row["status"] == "failed"]),
            version=fingerprint(parts) if footer or chunks else "",
            current=counts["ok"] == len(ids) and not stored.chunks,
        )

    def _counts_hold(self, shard: Shard, footer: Footer, wanted: int) -> bool:
        """Whether the counts in a caption file's footer are of the images that are wanted today."""
        return (
            footer["ok"] + footer["failed"] + len(footer.get("skipped", ())) == wanted
            and not shard.retired
            and not self.has_renamed_images(shard)
            and still_excluded(self.workspace, shard, footer)
        )

    def has_renamed_images(self, shard: Shard) -> bool:
        """Whether this is a redo, and some of the shard's images came into it by a rename."""
        only = self.captioner.only
        return only is not None and shard.key in self.workspace.decisions.subset(only).moved_to

    def _split_skipped(self, shard: Shard, stored: Stored) -> tuple[list[str], list[str]]:
        """The ids that count, and those that are skipped: excluded, and with no caption to keep."""
        ids = usable_ids(self.workspace, shard, self.captioner)
        excluded = self.workspace.decisions.excluded(shard)
        skipped = {id for id in excluded if stored.rows.get(id, {}).get("status") != "ok"}
        return [id for id in ids if id not in skipped], [id for id in ids if id in skipped]

    def _count_unresized(self, shard: Shard) -> int:
        if only := self.captioner.only:
            with contextlib.suppress(OSError):
                ids = self.files.read_table(shard_file(shard.key), ["image_id"])[0].to_pylist()
                subset = self.workspace.decisions.subset(only).ids
                return len(subset.intersection(ids) - shard.retired)
        return shard.live

    def failed_images(self, shard: Shard) -> list[dict[str, str]]:
        captions = self.workspace.captions(self.captioner, shard)
        try:
            stored = captions.read() if captions else Stored()
            ids, keys = self._split_skipped(shard, stored)[0], self._keys(shard)
        except OSError:  # the step that makes the file reports that
            return []
        return [
            {"key": keys[id], "captioner": self.captioner.name, "error": row["error"]}
            for id in ids
            if (row := stored.rows.get(id)) and row["status"] != "ok"
        ]

    def _keys(self, shard: Shard) -> dict[str, str]:
        return dict(tuples(self.files.read_table(shard_file(shard.key), ["image_id", "key"])))

    def images_left(self, states: Mapping[Shard, StepState], incoming: int = 0) -> int:
        new = 0 if self.captioner.only else incoming
        return new + sum(state.pending + state.failed for state in states.values())

    def next_run(self, states: Mapping[Shard, StepState]) -> list[str]:
        name, lines = self.captioner.name, []
        if pending := sum(state.pending for state in states.values()):
            why = self._why_pending(next(shard for shard in states if states[shard].pending))
            lines.append(f"caption {pending:,} images with {name}: {why}")
        if failed := sum(state.failed for state in states.values()):
            lines.append(f"retry {failed:,} images that failed with {name}")
        return lines

    def _why_pending(self, shard: Shard) -> str:
        """Compares today's settings with those of the captions that were merged last."""
        old = None
        with contextlib.suppress(OSError):
            footer = self.files.footer(merged_file(shard.key)) or {}
            if earlier := footer.get("fingerprints", {}).get(self.captioner.name):
                old = self.workspace.store.spec("captions", earlier)
        new = self.workspace.spec(self.captioner, shard.source)
        if old and new is None:
            return "the model changed"
        if old and new and old != new:
            keys = sorted(k for k in old | new if old.get(k) != new.get(k) and k != "pixels")
            return f"{' and '.join(keys)} changed"
        return "they have no caption yet"

    def run(self, queue: ShardQueue, run: Run) -> Outcomes:
        return self.run_with_others({self: queue}, run)

    def run_with_others(self, waiting: dict[Step, ShardQueue], run: Run) -> Outcomes:
        """In one launch with the captioners that have work for the same model."""
        steps = {step.captioner: step for step in waiting if isinstance(step, Generate)}
        together = [self.captioner]
        if len(steps) > 1 and self._has_work(waiting[self]):
            others = [c for c, s in steps.items() if s is not self and s._has_work(waiting[s])]
            together = sharing_a_model(self.workspace, self.captioner, others, run.progress.note)
        requests: dict[str, Requests] = {}
        planners = [
            CaptionPlanner(step, waiting.pop(step), run, requests)
            for step in map(steps.__getitem__, together)
        ]
        return ModelDispatcher(planners, run).run()

    def _has_work(self, queue: ShardQueue) -> bool:
        shards = queue.coming.values()
        return any(self.images_left({shard: self.states(shard)[self.name]}) for shard in shards)

    def fold(self, shard: Shard) -> Outcome:
        """Turns the chunks of a shard that has all its rows into its file, and describes it."""
        captions = self.workspace.captions(self.captioner, shard)
        stored = captions.read() if captions else Stored()
        if captions and (
            stored.chunks or not (captions.footer() or self.states(shard)[self.name].current)
        ):
            ids, skipped = self._split_skipped(shard, stored)
            captions.fold(ids, stored, skipped=skipped)
        return self._outcome(shard, stored)

    def describe(self, shard: Shard) -> Outcome:
        captions = self.workspace.captions(self.captioner, shard)
        return self._outcome(shard, captions.read() if captions else Stored())

    def _outcome(self, shard: Shard, stored: Stored) -> Outcome:
        """It is a failure if one of the shard's images has failed."""
        captions = self.workspace.captions(self.captioner, shard)
        ids, _ = self._split_skipped(shard, stored)
        if captions is None or not ids:
            return self.success(shard, 0)
        if not stored.rows.keys() >= set(ids):
            raise OSError(f"{captions.file} lacks some of its images")
        rows, keys = [stored.rows[id] for id in ids], self._keys(shard)
        if failed := [row for row in rows if row["status"] != "ok"]:
            example = f"{keys[failed[0]['image_id']]}: {failed[0]['error']}"
            return self.failure(shard, f"{len(failed)} of {len(rows)} images failed, as {example}")
        timed = [row["seconds"] for row in rows if row["seconds"] is not None]
        seconds = sum(timed)
        preview = [
            {
                "key": keys[row["image_id"]],
                "caption": caption_of(row["caption"], self.captioner),
            }
            for row in rows[:5]
        ]
        figures = {
            "truncated": sum(row["finish_reason"] == "length" for row in rows),
            "reused": len(rows) - len(timed),
            "output_tokens": sum(row["output_tokens"] or 0 for row in rows),
            "images_per_second": round(len(timed) / seconds, 3) if seconds else 0.0,
            "file": f"{self.files.url}/{captions.file}",
            **(stored.provenance[-1] if stored.provenance else {}),
        }
        return self.success(shard, len(rows), preview, **figures)

    def checks(self) -> list[Check]:
        limit = self.workspace.config.checks.max_failed_rate
        description = f"Each image was tried, and at most {limit:.1%} failed."
        return [Check("failed_rate", description, self._failed_rate)]

    def _failed_rate(self, shard: Shard) -> Finding:
        state = self.states(shard)[self.name]
        total = state.ok + state.failed + state.pending
        found = f"{state.failed:,} of {total:,} images failed, and {state.pending:,} are pending"
        if state.failed:
            keys = [image["key"] for image in self.failed_images(shard)]
            found += f". Failed: {', '.join(keys[:5])}{', ...' if keys[5:] else ''}"
        limit = self.workspace.config.checks.max_failed_rate
        return not state.pending and state.failed <= limit * total, found


def still_excluded(workspace: Workspace, shard: Shard, footer: Footer) -> bool:
    """Whether the images that a file was written without are still not wanted."""
    return set(footer.get("skipped", ())) <= workspace.decisions.excluded(shard) | shard.retired


def captioning_steps(step: Step) -> list[Generate]:
    """Those upstream of a step, in the config's order."""
    return [each for each in step.ancestors if isinstance(each, Generate)]


def with_images(steps: list[Generate], states: States) -> list[Generate]:
    """Leaves out those for which the shard has no image, so that a redo changes no other shard."""
    return [step for step in steps if states[step.name].version or not states[step.name].current]
