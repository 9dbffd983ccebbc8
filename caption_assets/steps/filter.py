"""The step `filtered_images`: decides which images are captioned, before any captioner runs."""

import contextlib
import functools
from collections.abc import Iterable, Mapping
from typing import Any, Self

import pyarrow as pa
import pyarrow.compute as pc

from caption_assets.errors import DiskFull, UsageError, describe
from caption_assets.steps.base import Outcomes, Query, Run, ShardQueue, States, Step, StepState
from caption_assets.steps.duplicates import PICTURES, Duplicates
from caption_assets.steps.faults import retried
from caption_assets.steps.image_rows import stored_scores, unfiltered_rows, with_column
from caption_assets.steps.measures import measure_if_lacking
from caption_assets.steps.progress import Outcome, Progress
from caption_assets.steps.resize import Resize
from caption_assets.steps.workspace import Workspace
from caption_assets.store import filtered
from caption_assets.store.fingerprints import Spec, fingerprint
from caption_assets.store.parquet import tuples
from caption_assets.store.scores import EMBED
from caption_assets.store.store import Shard


class Filter(Step):
    """The images that `[filter] where` lets through. No captioner is called for the others."""

    name = filtered.FILTER
    label = "filter"
    title = None
    kind = "duckdb"
    query = Query("images", "key, sharpness, duplicate_of", "skipped = 'filter'")
    on_demand = True

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self._conditions = conditions = workspace.conditions
        conditions.check()
        self.inputs = [Resize.name, EMBED] if conditions.need_embeddings else [Resize.name]
        self.needs_all_shards = conditions.need_duplicates
        settings = workspace.config.filter
        self._duplicates = Duplicates(self.files, settings.duplicate_distance)
        self.version = fingerprint(
            [
                settings.where,
                conditions.carried,
                conditions.phrases,
                conditions.need_duplicates and settings.duplicate_distance,
            ]
        )

    @classmethod
    def instances(cls, workspace: Workspace) -> list[Self]:
        return [cls(workspace)] if workspace.conditions.exist else []

    @property
    def metadata(self) -> dict[str, Any]:
        return {"where": where} if (where := self.workspace.config.filter.where) else {}

    @property
    def parts(self) -> list[str]:
        """The conditions that `and` joins, in the order of the stored column `holds`."""
        return [part.text for part in where.parts] if (where := self._conditions.where) else []

    # What is stored

    @property
    def _spec(self) -> Spec:
        return filtered.SPEC

    def rows(self, shard: Shard) -> pa.Table:
        """For each live ok image: `skipped`, and the columns that captioners' conditions name."""
        columns = list(dict.fromkeys(["image_id", "skipped", *self._conditions.carried]))
        return self.files.read_table(self.file(shard), columns).select(columns)

    def dropped(self, shard: Shard) -> frozenset[str]:
        return filtered.dropped_ids(self.files, shard.key)

    def has_verdicts(self, shard: Shard) -> bool:
        """Whether today's filter has run on the shard, even if its images have changed since."""
        return (self.files.footer(self.file(shard)) or {}).get("version") == self.version

    def state(self, shard: Shard, earlier: States) -> StepState:
        """A dropped image counts as `rejected`. The version differs only when `rows` do."""
        with contextlib.suppress(OSError):
            footer = self.files.footer(self.file(shard))
            if footer and footer["inputs"] == self._stored_inputs(shard, earlier):
                ok, dropped = footer["ok"], len(footer["dropped"])
                return StepState(ok=ok, rejected=dropped, version=footer["rows"], current=True)
        return StepState(pending=shard.live)

    def _own_inputs(self, shard: Shard, states: States) -> str:
        """A hash of all that the shard's verdicts depend on, but for other shards."""
        workspace, conditions = self.workspace, self._conditions
        # An excluded image gets no embedding, and is not the copy that is kept.
        exclusions_matter = conditions.need_embeddings or conditions.need_duplicates
        return fingerprint(
            [
                self.version,
                workspace.label_digests[shard.source],
                [states[name].version for name in self.inputs],
                exclusions_matter and sorted(workspace.decisions.excluded(shard)),
            ]
        )

    def _stored_inputs(self, shard: Shard, states: States) -> list[object]:
        own = self._own_inputs(shard, states)
        if not self.needs_all_shards:
            return [own]
        compared = self._duplicates.inputs.get(shard.key) == own
        return [own, compared, self._duplicates.version(shard.key)]

    def is_cleared(self, shard: Shard) -> bool:
        """Until they are compared again, images of other shards may be copies of its images."""
        compared = self.needs_all_shards and shard.key in self._duplicates.inputs
        return super().is_cleared(shard) and not compared

    def next_run(self, states: Mapping[Shard, StepState]) -> list[str]:
        left = sum(state.pending for state in states.values())
        return [f"filter {left:,} images"] if left else []

    # Making it

    def run(self, queue: ShardQueue, run: Run) -> Outcomes:
        if self.needs_all_shards:
            while queue.all_shards is None:
                yield None
            try:
                retried(run.compute, self._compare, queue.all_shards)
            except DiskFull:
                raise
            except (OSError, UsageError) as error:
                while shard := queue.take():
                    yield self.failure(shard, error)
        yield from super().run(queue, run)

    def catch_up(self, shards: list[Shard], progress: Progress) -> None:
        """Filters the shards that need no other step first. `shards` are all of the project's."""
        states = {shard: self.states(shard) for shard in shards}
        left, why = 0, "run `caption-assets prepare`"
        try:
            if self.needs_all_shards and not any(map(self.missing_inputs, states.values())):
                self._compare(shards)
                states = {shard: self.states(shard) for shard in shards}
        except (OSError, UsageError) as error:
            why = describe(error)
        for shard, state in states.items():
            if state[self.name].current or not state[Resize.name].current:
                continue
            try:
                if self.missing_inputs(state) is None and self._is_compared(shard, state):
                    progress.detail(f"filtering shard {shard.key}")
                    self.update(shard)
                    continue
            except (OSError, UsageError) as error:
                why = describe(error)
            left += shard.live
        if left:
            progress.note(f"Today's filter is not yet applied to {left:,} images: {why}")

    def _is_compared(self, shard: Shard, states: States) -> bool:
        own = self._own_inputs(shard, states)
        return not self.needs_all_shards or self._duplicates.inputs.get(shard.key) == own

    def _compare(self, shards: Iterable[Shard]) -> None:
        """Looks for duplicates again, if any of the project's shards has changed."""
        by_key, inputs = {shard.key: shard for shard in shards}, {}
        for key, shard in by_key.items():
            inputs[key] = self._own_inputs(shard, states := self.states(shard))
            if not self._is_compared(shard, states) and (missing := self.missing_inputs(states)):
                raise OSError(f"duplicate_of takes all shards, and of shard {key} {missing}")
        self.workspace.store.save_spec(f"steps/{self.name}", self._spec)
        self._duplicates.update(inputs, lambda key: self._pictures(by_key[key]))

    def _pictures(self, shard: Shard) -> pa.Table:
        """An image is passed over if it would be skipped even as the one that is kept."""
        images = self._images(shard)
        passes = _all_true(self._conditions.verdicts(images), len(images))
        passed_over = pc.or_(pc.invert(passes), pc.is_valid(images["skipped"]))
        return images.append_column("passed_over", passed_over).select(PICTURES.names)

    def _images(self, shard: Shard) -> pa.Table:
        workspace = self.workspace
        if self._conditions.need_measures:
            measure_if_lacking(workspace, shard)
        states = self.states(shard)
        rows = unfiltered_rows(workspace, shard, states, stored_scores(workspace, shard, states))
        return rows.filter(pc.field("status") == "ok")

    def update(self, shard: Shard) -> None:
        inputs, images = self._stored_inputs(shard, self.states(shard)), self._images(shard)
        ids = images["image_id"].to_pylist()
        copies = self._duplicates.of_shard(shard.key) if self.needs_all_shards else {}
        images = with_column(images, "duplicate_of", pa.array(map(copies.get, ids), pa.string()))
        verdicts = self._conditions.verdicts(images)
        passes = _all_true(verdicts, len(images))
        images = with_column(images, "skipped", pc.if_else(passes, None, "filter"))
        public = list(dict.fromkeys(["image_id", "skipped", *self._conditions.carried]))
        table = images.select(list(dict.fromkeys([*public, "key", "duplicate_of"])))
        for number, holds in enumerate(verdicts):
            table = table.append_column(f"holds_{number}", holds)
        dropped = images["image_id"].filter(pc.invert(passes)).to_pylist()
        footer = {
            "version": self.version,
            "inputs": inputs,
            "ok": len(ids) - len(dropped),
            "dropped": dropped,
            "rows": fingerprint(table.select(public).to_pydict()),
            "images": fingerprint([dropped, copies]),  # what it adds to the `images` table
        }
        self.workspace.store.save_spec(f"steps/{self.name}", self._spec)
        self.files.write_table(self.file(shard), table, footer)

    # How it is shown

    def verdicts(self, shard: Shard) -> pa.Table:
        """The `image_id` and `key` of each dropped image, and then a column for each of `parts`."""
        holds = [f"holds_{number}" for number in range(len(self.parts))]
        rows = self.files.read_table(self.file(shard), ["image_id", "key", "skipped", *holds])
        return rows.filter(pc.field("skipped").is_valid()).select(["image_id", "key", *holds])

    def describe(self, shard: Shard) -> Outcome:
        state, dropped = self.states(shard)[self.name], self.verdicts(shard)
        preview = [
            {
                "key": key,
                "fails": "; ".join(
                    p for p, true in zip(self.parts, holds, strict=True) if not true
                ),
            }
            for _, key, *holds in tuples(dropped[:5])
        ]
        failing = {
            f"fails {part}": len(holds) - pc.sum(holds, min_count=0).as_py()
            for part, holds in zip(self.parts, dropped.columns[2:], strict=True)
        }
        return self.success(
            shard, state.ok, preview, kept=state.ok, dropped=state.rejected, **failing
        )


def _all_true(verdicts: list[pa.BooleanArray], count: int) -> pa.BooleanArray:
    """Null counts as false, as in SQL's `where`."""
    return functools.reduce(pc.and_, (v.fill_null(False) for v in verdicts), pa.repeat(True, count))
