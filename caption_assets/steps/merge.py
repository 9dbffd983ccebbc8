"""The step `merged_captions`: a shard's images, captions, claims and scores as public Parquet."""

import functools
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping

import pyarrow as pa
import pyarrow.compute as pc

from caption_assets.config.schema import SOURCE_TEXT, Config
from caption_assets.sql import run_sql
from caption_assets.steps.base import Check, Finding, Query, States, Step, StepState
from caption_assets.steps.flags import counts_as_flagged
from caption_assets.steps.generate import Generate, captioning_steps, with_images
from caption_assets.steps.image_rows import image_rows, images_version, stored_scores
from caption_assets.steps.progress import Outcome
from caption_assets.steps.resize import Resize, usable_ids
from caption_assets.steps.score import Score
from caption_assets.steps.verdicts import StoredClaims, with_source_verdicts, with_verdicts
from caption_assets.steps.workspace import Workspace
from caption_assets.store import schemas
from caption_assets.store.captions import cleaned
from caption_assets.store.fingerprints import fingerprint
from caption_assets.store.parquet import tuples
from caption_assets.store.store import Shard

_RESULTS = pa.schema([*schemas.CAPTIONS, *map(schemas.MERGED.field, ("reply", "captioner"))])
_CAPTIONERS = pa.schema(
    [
        ("captioner", pa.string()),
        ("rank", pa.int32()),
        ("fingerprint", pa.string()),
        ("ids", pa.list_(pa.string())),
    ]
)


class Merge(Step):
    """One row for each image and captioner, also as Parquet in `store/merged`."""

    name = "merged_captions"
    label = "merge"
    title = None
    query = Query("captions", "key, captioner, caption, error")
    takes_partial_inputs = True  # the file is written with whatever is there

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self.inputs = [f"captions/{captioner.name}" for captioner in workspace.config.captioners]
        self.inputs += [f"claims/{name}" for name in workspace.verifiers]
        if workspace.scorer:
            self.inputs.append(Score.name)
        self.inputs = self.inputs or [Resize.name]

    @functools.cached_property
    def version(self) -> str:  # type: ignore[override]
        models = [step.version for step in self.upstream if step.uses_model]
        return fingerprint([self.workspace.merge_version, models, self._verify_modes])

    @functools.cached_property
    def _verify_modes(self) -> dict[str, str]:
        return {name: each.verify for name, each in self.workspace.config.verified.items()}

    @functools.cached_property
    def _captioners(self) -> list[Generate]:
        return captioning_steps(self)

    def folders(self, shards: Iterable[Shard]) -> set[str]:
        return {"merged"}

    def state(self, shard: Shard, earlier: States) -> StepState:
        """Its version is a hash of all that the shard's rows in the tables are made from."""
        workspace, resized = self.workspace, earlier[Resize.name]
        writers = with_images(self._captioners, earlier)
        captions = [
            [
                step.captioner.name,
                workspace.fingerprint(step.captioner, shard),
                earlier[step.name].version,
                resized.current
                and step.has_renamed_images(shard)
                and usable_ids(workspace, shard, step.captioner),
            ]
            for step in writers
        ]
        present = {SOURCE_TEXT, *(step.captioner.name for step in writers)}
        claims = {
            name: [mode, earlier[f"claims/{name}"].version]
            for name, mode in self._verify_modes.items()
            if name in present
        }
        version = fingerprint(
            [
                workspace.merge_version,
                workspace.label_digests[shard.source],
                [earlier[name].version for name in ("raw_shards", Resize.name)],
                captions,
                claims,
                Score.name in earlier and earlier[Score.name].version,
                sorted(workspace.decisions.excluded(shard)),
                images_version(workspace, shard),
            ]
        )
        try:
            current = (self.files.footer(self.file(shard)) or {}).get("inputs") == version
        except OSError:
            current = False
        if not current:
            return StepState(pending=shard.live, version=version)
        states = [earlier[step.name] for step in self._captioners]
        all_tried = all(state.pending == state.waiting for state in states)
        failed = sum(state.failed for state in states) if all_tried else 0
        return StepState(ok=resized.ok, failed=failed, version=version, current=True)

    def failed_images(self, shard: Shard) -> list[dict[str, str]]:
        return [image for step in self._captioners for image in step.failed_images(shard)]

    def next_run(self, states: Mapping[Shard, StepState]) -> list[str]:
        return []  # it goes without saying after any other work

    def update(self, shard: Shard) -> None:
        for step in self._captioners:  # a filter may have been applied with no run of theirs
            step.recount(shard)
        started, states = time.monotonic(), self.states(shard)
        table = self.merged_rows(shard, states)
        footer = {
            "inputs": states[self.name].version,
            "fingerprints": {
                captioner.name: self.workspace.fingerprint(captioner, shard)
                for captioner in self.workspace.config.captioners
            },
            "images_per_second": round(shard.live / (time.monotonic() - started), 1),
        }
        self.files.write_table(self.file(shard), table, footer)

    def describe(self, shard: Shard) -> Outcome:
        if missing := self.missing_inputs(states := self.states(shard)):
            return self.failure(shard, missing, knock_on=True)
        table = self.files.read_table(self.file(shard), ["key", "captioner", "caption"])
        footer = self.files.footer(self.file(shard)) or {}
        return self.success(
            shard,
            len(table),
            table[:6].to_pylist(),
            images=states[Resize.name].ok,
            captioners=len(self._captioners),
            images_per_second=footer.get("images_per_second", 0.0),
        )

    def merged_rows(self, shard: Shard, states: States) -> pa.Table:
        """The shard's rows of the `captions` table, made anew."""
        workspace, results, captioners = self.workspace, [_RESULTS.empty_table()], []
        for rank, step in enumerate(self._captioners):
            captioner = step.captioner
            ids, table = self._results(step, shard, states)
            folder = workspace.fingerprint(captioner, shard)
            captioners.append(
                {"captioner": captioner.name, "rank": rank, "fingerprint": folder, "ids": ids}
            )
            table = cleaned(table, captioner)
            results.append(table.append_column("captioner", pa.repeat(captioner.name, len(table))))
        tables = {
            "scores": (scores := stored_scores(workspace, shard, states)),
            "images": image_rows(workspace, shard, states, scores),
            "captioners": pa.Table.from_pylist(captioners, _CAPTIONERS),
            "results": pa.concat_tables(results, promote_options="default"),
        }
        claims = self._claims(shard, self._verify_modes.keys() - {SOURCE_TEXT})
        rows = with_verdicts(run_sql("steps/merge", tables), claims, workspace.config)
        return rows.select(schemas.MERGED.names).cast(schemas.MERGED)

    def _claims(self, shard: Shard, names: Iterable[str]) -> StoredClaims:
        """Whatever state their steps are in, as a verdict holds for its text and picture."""
        return {name: self.workspace.claims(name, shard) for name in names}

    def _results(
        self, step: Generate, shard: Shard, states: States
    ) -> tuple[list[str] | None, pa.Table]:
        """The ids that a captioner is asked about, or None for all, and its stored rows."""
        state, captions = states[step.name], self.workspace.captions(step.captioner, shard)
        ids, table = None, schemas.CAPTIONS.empty_table()
        if step.is_selective and step.is_planned(states) and not state.error:
            plan = step.plan(shard, states)
            rows = plan.valid(captions.read().rows if captions else {}).values()
            return [*plan.ids, *plan.waiting], pa.Table.from_pylist(list(rows), schemas.CAPTIONS)
        if step.captioner.only and states[Resize.name].current:
            ids = usable_ids(self.workspace, shard, step.captioner)
        if captions and state.ok + state.failed:
            planned = step.is_planned(states)
            table = captions.table(state.current) if planned else step.rows_before_filter(shard)
        return ids, table

    def image_rows(self, shard: Shard, states: States) -> pa.Table:
        """The shard's rows of the `images` table, with the claims of their source texts."""
        workspace = self.workspace
        rows = image_rows(workspace, shard, states, stored_scores(workspace, shard, states))
        claims = self._claims(shard, self._verify_modes.keys() & {SOURCE_TEXT})
        return with_source_verdicts(rows, claims, workspace.config)

    def checks(self) -> list[Check]:
        limits = self.workspace.config.checks
        whole = "Each captioner has one row for each of its images."
        flagged = f"At most {limits.max_flagged_rate:.1%} of each captioner's captions are flagged."
        checks = [
            Check("rows_reconcile", whole, self._rows_reconcile),
            Check("flagged_rate", flagged, self._flagged_rate),
        ]
        if self.workspace.scorer:
            scored = f"Each captioner's mean score is at least {limits.min_mean_score:g}."
            checks.append(Check("mean_score", scored, self._mean_score))
        return checks

    def _rows_reconcile(self, shard: Shard) -> Finding:
        states = self.states(shard)
        if not states[Resize.name].current or self.files.footer(self.file(shard)) is None:
            raise FileNotFoundError
        table = self.files.read_table(self.file(shard), ["image_id", "captioner", "status"])
        groups = table.group_by(["captioner", "status"]).aggregate([("image_id", "count_distinct")])
        found = Counter({(name, status): count for name, status, count in tuples(groups)})
        expected = Counter(
            {
                (step.captioner.name, status): getattr(states[step.name], status)
                for step in self._captioners
                for status in ("ok", "failed", "pending")
            }
        )
        images, captioners = states[Resize.name].ok, len(self._captioners)
        passed = found == expected and len(table) == expected.total()
        return passed, f"{len(table):,} rows for {images:,} images and {captioners} captioners"

    def _flagged_rate(self, shard: Shard) -> Finding:
        config = self.workspace.config
        counted = {each.name: set(config.counted_flags(each)) for each in config.captioners}

        def is_flagged(rows: pa.Table) -> pa.Array:
            return pa.array(
                counts_as_flagged(row, counted.get(row["captioner"], ()))
                for row in rows.to_pylist()
            )

        return check_flagged_rates(config, self._means(shard, ["flags", "pruned"], is_flagged))

    def _mean_score(self, shard: Shard) -> Finding:
        means = self._means(shard, ["score"], lambda rows: rows["score"])
        name = min(means, key=means.__getitem__, default=None)
        if name is None:
            return True, "it has no scores"
        passed = means[name] >= self.workspace.config.checks.min_mean_score
        return passed, f"the captions of {name} score {means[name]:.3f} on average"

    def _means(
        self, shard: Shard, columns: list[str], value: Callable[[pa.Table], pa.Array]
    ) -> dict[str, float]:
        """By captioner, over its ok captions."""
        table = self.files.read_table(self.file(shard), ["captioner", "status", *columns])
        table = table.append_column("value", value(table).cast(pa.float64()))
        ok = table.filter(pc.field("status") == "ok")
        means = ok.group_by("captioner").aggregate([("value", "mean")])
        return {name: mean for name, mean in tuples(means) if mean is not None}


def check_flagged_rates(config: Config, rates: dict[str, float]) -> Finding:
    """`rates` are by captioner."""
    name = max(rates, key=rates.__getitem__, default=None)
    if name is None:
        return True, "it has no captions"
    passed = rates[name] <= config.checks.max_flagged_rate
    return passed, f"{rates[name]:.0%} of the captions of {name} are flagged"
