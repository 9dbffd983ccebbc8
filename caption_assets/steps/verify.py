"""The steps `claims/<name>`: how sure a model is of each thing that a text says is there."""

import contextlib
import dataclasses
import heapq
import re
from collections.abc import Mapping
from typing import Any, Self

import pyarrow as pa

from caption_assets import claims
from caption_assets.config.schema import SOURCE_TEXT, VERIFIER_KEYS
from caption_assets.errors import ConditionFailed
from caption_assets.models.options import ignored_options
from caption_assets.steps.base import Query, Run, ShardQueue, States, StepState, states_of
from caption_assets.steps.chain import Plan, Tally
from caption_assets.steps.filter import Filter
from caption_assets.steps.generate import CLEANING, Generate
from caption_assets.steps.progress import Outcome
from caption_assets.steps.request_planner import RequestPlanner, Requests
from caption_assets.steps.requests import RequestStep
from caption_assets.steps.resize import Resize, usable_rows
from caption_assets.steps.workspace import Workspace
from caption_assets.store import schemas
from caption_assets.store.captions import Stored
from caption_assets.store.claims import ShardClaims
from caption_assets.store.fingerprints import Spec, fingerprint
from caption_assets.store.store import Shard, shard_file

_FLAG = re.compile(r"(?<![\w-])--(?:no-)?([a-z][\w-]*)")


class Verify(RequestStep):
    """Asks a model about each thing that a text names, and stores how sure it is of each."""

    stored_as = ShardClaims
    takes_partial_inputs = True

    def __init__(self, workspace: Workspace, of: str) -> None:
        """`of` is a captioner's name, or `source_text`."""
        super().__init__(workspace)
        self.of = of
        self.asks = workspace.verifiers[of]
        self.name = f"claims/{of}"
        self.query = Query("claims", "image_id, sentence, claim, support", f"captioner = '{of}'")
        self.inputs = [f"captions/{of}"]
        if of == SOURCE_TEXT:
            self.inputs = [Resize.name, *([Filter.name] if workspace.config.filter.where else [])]
        shown = {"model", "revision", "system_prompt", "quantize", "dtype"}
        self.version = fingerprint([claims.VERSION, self.asks.model_dump(include=shown)])

    @classmethod
    def instances(cls, workspace: Workspace) -> list[Self]:
        return [cls(workspace, name) for name in workspace.verifiers]

    @property
    def label(self) -> str:
        return self.asks.name

    @property
    def title(self) -> str:
        return f"Verifying {self.of}"

    @property
    def metadata(self) -> dict[str, Any]:
        return {"model": self.asks.model, "verify": self.workspace.config.verified[self.of].verify}

    @property
    def writer(self) -> Generate | None:
        """None for the source's text."""
        return first if isinstance(first := self.upstream[0], Generate) else None

    def spec(self, source: str) -> Spec | None:
        return self.workspace.claims_spec(self.of, source)

    def results(self, shard: Shard) -> ShardClaims | None:
        return self.workspace.claims(self.of, shard)

    def rows(self, shard: Shard) -> pa.Table:
        rows = self.tally(shard, self._stored(shard)).rows.values()
        return pa.Table.from_pylist([row for row in rows if row["status"] == "ok"], schemas.CLAIMS)

    def is_planned(self, states: States) -> bool:
        if self.writer:
            return self.writer.is_planned(states)
        return all(states[step.name].current for step in self.upstream)

    def plan(self, shard: Shard, states: States | None = None) -> Plan:
        """Its prompts are the texts to verify. A blank one claims nothing."""
        if not self.is_planned(states := states or states_of(self.ancestors, shard)):
            raise FileNotFoundError(f"shard {shard.key} is not resized and filtered yet")
        images, waiting = usable_rows(self.workspace, shard), []
        if self.writer:
            replies = self.writer.replies(shard, states)
            texts = {row: replies.texts.get(id) for row, (id, _) in images.items()}
            waiting = sorted(replies.lacking)
        else:
            given = self.files.read_table(shard_file(shard.key), [SOURCE_TEXT])[0].to_pylist()
            dropped = (
                self.upstream[-1].dropped(shard) if isinstance(self.upstream[-1], Filter) else ()
            )
            texts = {row: given[row] for row, (id, _) in images.items() if id not in dropped}
        prompts = {row: text for row, text in texts.items() if text and text.strip()}
        return Plan({row: images[row] for row in prompts}, waiting, prompts)

    def _inputs(self, shard: Shard, states: States) -> str:
        """A hash of all that the shard's tally is made from, beside its own rows."""
        inputs = [states[step.name] for step in self.upstream]
        counts = [(state.version, state.ok, state.failed, state.pending) for state in inputs]
        unwanted = self.workspace.decisions.excluded(shard), shard.retired
        return fingerprint([counts, *map(sorted, unwanted), CLEANING])

    def _has_no_images(self, earlier: States) -> bool:
        """Whether its captioner is asked about none of the shard's."""
        texts = earlier[self.upstream[-1].name]
        return bool(self.writer and texts.current and not texts.version)

    def state(self, shard: Shard, earlier: States) -> StepState:
        if self._has_no_images(earlier):
            return StepState(current=True)
        texts = earlier[self.upstream[-1].name]
        waiting = texts.pending + texts.failed
        unmade = StepState(pending=texts.ok + waiting, waiting=waiting if self.writer else 0)
        with contextlib.suppress(OSError, ConditionFailed):
            if not (results := self.results(shard)) or not results.parts():
                return unmade
            footer, chunks = results.footer() or {}, results.chunks()
            version = fingerprint([footer.get("write_id"), chunks])
            if not self.is_planned(earlier):
                return StepState(pending=unmade.pending, waiting=unmade.pending, version=version)
            if not chunks and footer.get("inputs") == self._inputs(shard, earlier):
                counts = {key: footer[key] for key in ("ok", "failed", "waiting", "attempts")}
                current = not footer["failed"] and not footer["waiting"]
                pending = footer["waiting"]
                return StepState(**counts, pending=pending, version=version, current=current)
            stored = results.read()
            return self._state_of(self.tally(shard, stored, earlier), stored, version)
        return unmade

    def images_left(self, states: Mapping[Shard, StepState], incoming: int = 0) -> int:
        new = 0 if self.writer and self.writer.captioner.only else incoming
        return new + sum(state.pending + state.failed for state in states.values())

    def next_run(self, states: Mapping[Shard, StepState]) -> list[str]:
        lines = []
        if pending := sum(state.pending for state in states.values()):
            texts = f"{pending:,} captions of {self.of}"
            lines.append(f"verify {texts if self.writer else f'up to {pending:,} source texts'}")
        if failed := sum(state.failed for state in states.values()):
            lines.append(f"retry {failed:,} images that failed with {self.label}")
        return lines

    def planner(self, queue: ShardQueue, run: Run, requests: dict[str, Requests]) -> RequestPlanner:
        self.files.forget(f"chunks/{ShardClaims.area}/")  # captioners may have written some
        return _VerifyPlanner(self, queue, run, requests)

    def failure(self, shard: Shard, error: Exception | str, *, knock_on: bool = False) -> Outcome:
        """A backend's advice names flags, which do not reach a model under `verify_with`."""
        outcome = super().failure(shard, error, knock_on=knock_on)
        named = {flag.replace("-", "_") for flag in _FLAG.findall(outcome.error or "")}
        keys = [f"verify_with.{key}" for key in VERIFIER_KEYS if key in named]
        if keys and self.workspace.config.verified[self.of].verify_with:
            advice = f"{outcome.error} (Flags do not reach this model: set {' or '.join(keys)}.)"
            return dataclasses.replace(outcome, error=advice)
        return outcome

    def fold(self, shard: Shard) -> Outcome:
        results, earlier = self.results(shard), states_of(self.ancestors, shard)
        tally = self.tally(shard, stored := self._stored(shard), earlier)
        inputs = self._inputs(shard, earlier)
        if (
            results
            and not self._has_no_images(earlier)
            and (stored.chunks or (results.footer() or {}).get("inputs") != inputs)
        ):
            tally.require_rows()
            results.fold(tally.ids, stored, inputs=inputs, waiting=len(tally.waiting))
        return self._outcome(shard, stored, tally)

    def _outcome(self, shard: Shard, stored: Stored, tally: Tally) -> Outcome:
        if failure := self._failure(shard, tally):
            return failure
        if not tally.rows or not (results := self.results(shard)):
            return self.success(shard, 0)
        keys = self._keys(shard)
        found = [(id, each) for id, row in tally.rows.items() for each in row["claims"]]
        supported = (pair for pair in found if pair[1]["support"] is not None)
        preview = [
            {"key": keys[id], "claim": each["claim"], "support": round(each["support"], 3)}
            for id, each in heapq.nsmallest(5, supported, key=lambda pair: pair[1]["support"])
        ]
        figures = {
            "verified": len(tally.rows),
            "without_claims": sum(not row["claims"] for row in tally.rows.values()),
            "file": f"{self.files.url}/{results.file}",
        }
        provenance = stored.provenance[-1] if stored.provenance else {}
        return self.success(shard, len(found), preview, **figures, **provenance)


class _VerifyPlanner(RequestPlanner):
    kind = "verify"
    step: Verify
    _copies = "verdicts on identical images and texts"
    _texts = _without_claims = 0  # in the shards that it has finished

    def _finish(self, shard: Shard) -> Outcome:
        outcome = super()._finish(shard)
        self._texts += int(outcome.figures.get("verified", 0))
        self._without_claims += int(outcome.figures.get("without_claims", 0))
        return outcome

    def end(self) -> None:
        super().end()
        if 2 * self._without_claims > self._texts:
            self.progress.note(
                f"{self.name}: {self._without_claims:,} of {self._texts:,} texts name nothing to "
                "ask about, and so pass unchecked. Claims are found only in English."
            )

    def _remarks(self, model_type: str | None) -> list[str]:
        """A captioner that verifies itself has had its own."""
        if self.workspace.config.verified[self.step.of].verify_with is None:
            return []
        return ignored_options(self.captioner.model_copy(update={"mode": "auto"}), model_type)
