"""The steps `captions/<name>`: what one captioner has stored for a shard, and what it lacks."""

import contextlib
import functools
import inspect
from collections.abc import Mapping
from typing import Any, Self

import pyarrow as pa
import pyarrow.compute as pc

from caption_assets import replies
from caption_assets.config.schema import CaptionerSettings
from caption_assets.errors import ConditionFailed, UsageError, describe
from caption_assets.steps.base import (
    Check,
    Finding,
    Query,
    Run,
    ShardQueue,
    States,
    Step,
    StepState,
    live_rows,
    states_of,
)
from caption_assets.steps.captioning import CaptionPlanner
from caption_assets.steps.chain import Chain, Plan, Replies, Tally
from caption_assets.steps.filter import Filter
from caption_assets.steps.progress import Outcome
from caption_assets.steps.request_planner import Requests
from caption_assets.steps.requests import RequestStep
from caption_assets.steps.resize import Resize, usable_ids, usable_rows
from caption_assets.steps.workspace import Workspace
from caption_assets.store import schemas
from caption_assets.store.captions import ShardCaptions, Stored, caption_of, cleaned
from caption_assets.store.fingerprints import Spec, caption_spec, fingerprint
from caption_assets.store.parquet import Footer
from caption_assets.store.store import Shard, merged_file, shard_file

_CHOOSERS = (Resize.name, Filter.name)
_KEPT_PLANS = 4  # a shard's is needed several times in a row
CLEANING = fingerprint(inspect.getsource(replies))  # a chain reads captions as that leaves them


class Generate(RequestStep):
    """A caption for each image from one model. A shard is resized first if need be."""

    stored_as = ShardCaptions

    def __init__(self, workspace: Workspace, captioner: CaptionerSettings) -> None:
        super().__init__(workspace)
        self.captioner = self.asks = captioner
        self.name = f"captions/{captioner.name}"
        self.query = Query("captions", "key, caption, error", f"captioner = '{captioner.name}'")
        self.chain = Chain(workspace, captioner)
        filtered = bool(workspace.config.filter.where or captioner.where)
        self.is_selective = filtered or self.chain.narrows
        self.inputs = [Filter.name, Resize.name] if filtered else [Resize.name]
        self.inputs += [f"captions/{name}" for name in self.chain.reads]
        self.takes_partial_inputs = bool(self.chain.reads)
        self._plans: dict[tuple[str, str], Plan] = {}  # the latest, by shard and `_inputs`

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
        shown = {"model", "prompt", "where", "variant"}
        return self.captioner.model_dump(include=shown, exclude_none=True)

    @property
    def earlier(self) -> list["Generate"]:
        """The captioners whose answers it reads."""
        return [step for step in self.upstream if isinstance(step, Generate)]

    @property
    def _filter(self) -> Filter | None:
        """If it chooses this captioner's images, or those of an earlier one."""
        return next((step for step in self.ancestors if isinstance(step, Filter)), None)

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
        quoted = [step.version for step in self.earlier if step.label in self.captioner.quoted]
        return fingerprint(caption_spec(settings, name, workspace.config.resize, labels, quoted))

    def spec(self, source: str) -> Spec | None:
        return self.workspace.spec(self.captioner, source)

    def results(self, shard: Shard) -> ShardCaptions | None:
        return self.workspace.captions(self.captioner, shard)

    def planner(self, queue: ShardQueue, run: Run, requests: dict[str, Requests]) -> CaptionPlanner:
        return CaptionPlanner(self, queue, run, requests)

    def rows(self, shard: Shard) -> pa.Table:
        rows = self.tally(shard, self._stored(shard)).rows.values()
        table = pa.Table.from_pylist([r for r in rows if r["status"] == "ok"], schemas.CAPTIONS)
        return cleaned(table, self.captioner)

    def is_planned(self, states: States) -> bool:
        return all(states[step.name].current for step in self.ancestors if step.name in _CHOOSERS)

    def plan(self, shard: Shard, states: States | None = None) -> Plan:
        """Raises `OSError` unless the shard is resized and filtered."""
        if not self.is_selective:
            return Plan(usable_rows(self.workspace, shard, self.captioner))
        if not self.is_planned(states := states or states_of(self.ancestors, shard)):
            raise FileNotFoundError(f"shard {shard.key} is not resized and filtered yet")
        key = (shard.key, self._inputs(shard, states))
        if (plan := self._plans.get(key)) is None:
            images, columns = usable_rows(self.workspace, shard, self.captioner), None
            for step in self.upstream:
                if isinstance(step, Filter):
                    dropped, columns = step.dropped(shard), step.rows(shard)
                    images = {row: each for row, each in images.items() if each[0] not in dropped}
            answers = {step.label: step.replies(shard, states) for step in self.earlier}
            plan = self.chain.plan(shard, images, columns, answers)
            self._plans = dict([*self._plans.items(), (key, plan)][-_KEPT_PLANS:])
        return plan

    def _inputs(self, shard: Shard, states: States) -> str:
        """A hash of all that the shard's plan is made from, beyond the fingerprint."""
        inputs = [states[step.name] for step in self.upstream]
        renamed = self.has_renamed_images(shard) and usable_ids(
            self.workspace, shard, self.captioner
        )
        read = [(self.workspace.fingerprint(s.captioner, shard), CLEANING) for s in self.earlier]
        counts = [(state.version, state.ok, state.failed, state.pending) for state in inputs]
        return fingerprint([counts, renamed, read])

    def replies(self, shard: Shard, states: States) -> Replies:
        """As `captions.caption` has them."""
        plan = self.plan(shard, states)
        texts = {
            id: caption_of(row["caption"] or "", self.captioner)
            for id, row in plan.valid(self._stored(shard).rows).items()
            if row["status"] == "ok"
        }
        return Replies(texts, frozenset([*plan.ids, *plan.waiting]).difference(texts))

    def state(self, shard: Shard, earlier: States) -> StepState:
        """It is current and has no version where the shard has no image for this captioner."""
        if not earlier[Resize.name].current:
            return StepState(pending=self._count_unplanned(shard))
        if not self.is_planned(earlier):
            return self._state_before_filter(shard, earlier)
        workspace, wanted = self.workspace, earlier[Resize.name].ok
        captions = workspace.captions(self.captioner, shard)
        try:
            if self.captioner.only and not (
                wanted := len(usable_rows(workspace, shard, self.captioner))
            ):
                return StepState(current=True)
            excluded = workspace.decisions.excluded(shard)
            footer, chunks = (captions.footer(), captions.chunks()) if captions else (None, [])
            if footer and self._counts_hold(shard, footer, wanted, earlier):
                lacking = footer["failed"] + footer.get("waiting", 0)
                if not lacking or not (chunks or excluded):
                    return StepState(
                        ok=footer["ok"],
                        failed=footer["failed"],
                        pending=footer.get("waiting", 0),
                        waiting=footer.get("waiting", 0),
                        attempts=footer["attempts"],
                        version=footer["version" if self.is_selective else "write_id"],
                        current=not lacking,
                    )
            elif footer is None and not (chunks or excluded or self.is_selective):
                return StepState(pending=wanted)
            tally = self.tally(shard, stored := self._stored(shard), earlier)
        except OSError:
            return StepState(pending=wanted)
        except ConditionFailed as error:
            return StepState(pending=wanted, error=describe(error))
        parts = [footer and footer["write_id"], stored.chunks]
        written = fingerprint(parts) if footer or chunks else ""
        return self._state_of(tally, stored, tally.version if self.is_selective else written)

    def _state_before_filter(self, shard: Shard, earlier: States) -> StepState:
        """The captions that it has count, and the other images wait for the filter's verdict."""
        wanted = self._count_unplanned(shard) if self.captioner.only else earlier[Resize.name].ok
        ok, version = 0, ""
        with contextlib.suppress(OSError):
            captions = self.workspace.captions(self.captioner, shard)
            if footer := captions and captions.footer():
                ok = len(self._last_folded(shard)) if shard.retired else footer["ok"]
                version = fingerprint([footer["write_id"], self._has_verdicts(shard)])
        left = max(0, wanted - ok)
        return StepState(ok=ok, pending=left, waiting=left, version=version)

    def rows_before_filter(self, shard: Shard) -> pa.Table:
        """There are none while a changed filter, which may drop any, is yet to see the shard."""
        if self._has_verdicts(shard):
            return self._last_folded(shard)
        return schemas.CAPTIONS.empty_table()

    def _has_verdicts(self, shard: Shard) -> bool:
        return self._filter is None or self._filter.has_verdicts(shard)

    def _last_folded(self, shard: Shard) -> pa.Table:
        """The ok rows of the live images that it was asked about when its file was written."""
        captions = self.workspace.captions(self.captioner, shard)
        if not captions or not (footer := captions.footer()):
            return schemas.CAPTIONS.empty_table()
        asked = captions.table(folded=True)[: footer["ok"] + footer["failed"]]  # they come first
        return live_rows(asked.filter(pc.field("status") == "ok"), shard)

    def _counts_hold(self, shard: Shard, footer: Footer, wanted: int, states: States) -> bool:
        """Whether the counts in a caption file's footer are of the images that are wanted today."""
        if self.is_selective:
            skipped = self.workspace.decisions.excluded(shard).issuperset(footer.get("skipped", ()))
            return skipped and footer.get("inputs") == self._inputs(shard, states)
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

    def _count_unplanned(self, shard: Shard) -> int:
        if only := self.captioner.only:
            with contextlib.suppress(OSError):
                ids = self.files.read_table(shard_file(shard.key), ["image_id"])[0].to_pylist()
                subset = self.workspace.decisions.subset(only).ids
                return len(subset.intersection(ids) - shard.retired)
        return shard.live

    def images_left(self, states: Mapping[Shard, StepState], incoming: int = 0) -> int:
        new = 0 if self.captioner.only else incoming
        return new + sum(state.pending + state.failed for state in states.values())

    def next_run(self, states: Mapping[Shard, StepState]) -> list[str]:
        name, lines = self.captioner.name, []
        if error := next((state.error for state in states.values() if state.error), None):
            return [f"stop captioning with {name}: {error}"]
        ready = {shard: state.pending - state.waiting for shard, state in states.items()}
        if pending := sum(ready.values()):
            why = self._why_pending(next(filter(ready.__getitem__, ready)))
            lines.append(f"caption {pending:,} images with {name}: {why}")
        if waiting := sum(state.waiting for state in states.values()):
            unfiltered = (step := self._filter) and not all(
                step.states(shard)[step.name].done for shard in states if states[shard].waiting
            )
            count = f"up to {waiting:,}" if self.captioner.where or unfiltered else f"{waiting:,}"
            earlier = " and ".join([*(["the filter"] if unfiltered else []), *self.chain.reads])
            lines.append(f"caption {count} images with {name}, after {earlier}")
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
            keys = ["an answer that it reads" if key == "quoted" else key for key in keys]
            return f"{' and '.join(keys)} changed"
        return "they have no caption yet"

    def fold(self, shard: Shard) -> Outcome:
        """Turns the chunks of a shard that has all its rows into its file, and describes it."""
        captions, states = self.workspace.captions(self.captioner, shard), self.states(shard)
        tally = self.tally(shard, stored := self._stored(shard), states)
        if captions:
            footer, notes = captions.footer(), dict[str, object](skipped=tally.skipped)
            outdated = not (footer or states[self.name].current)
            if self.is_selective and (tally.version or footer or not self.captioner.only):
                inputs, waiting = self._inputs(shard, states), len(tally.waiting)
                notes |= {"inputs": inputs, "waiting": waiting, "version": tally.version}
                outdated = any((footer or {}).get(key) != value for key, value in notes.items())
            elif footer and "inputs" in footer:  # a filter has been taken away
                outdated = True
            if stored.chunks or outdated:
                tally.require_rows()
                captions.fold(tally.ids, stored, **notes)
        return self._outcome(shard, stored, tally)

    def recount(self, shard: Shard) -> None:
        """For a finished shard whose plan has changed. Else each `state` would plan it anew."""
        captions, states = self.workspace.captions(self.captioner, shard), self.states(shard)
        if captions and (footer := captions.footer()) and states[self.name].current:
            inputs = self._inputs(shard, states) if self.is_selective else None
            if footer.get("inputs") != inputs:
                self.fold(shard)

    def _outcome(self, shard: Shard, stored: Stored, tally: Tally) -> Outcome:
        if failure := self._failure(shard, tally):
            return failure
        rows, keys = list(tally.rows.values()), self._keys(shard) if tally.ids else {}
        if not rows or (captions := self.workspace.captions(self.captioner, shard)) is None:
            return self.success(shard, 0)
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
        return state.pending == state.waiting and state.failed <= limit * total, found


def still_excluded(workspace: Workspace, shard: Shard, footer: Footer) -> bool:
    """Whether the images that a file was written without are still not wanted."""
    return set(footer.get("skipped", ())) <= workspace.decisions.excluded(shard) | shard.retired


def captioning_steps(step: Step) -> list[Generate]:
    """Those upstream of a step, in the config's order."""
    return [each for each in step.ancestors if isinstance(each, Generate)]


def with_images(steps: list[Generate], states: States) -> list[Generate]:
    """Leaves out those for which the shard has no image, so that a redo changes no other shard."""
    return [step for step in steps if states[step.name].version or not states[step.name].current]
