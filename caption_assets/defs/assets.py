"""raw_shards -> resized_images -> captions/<name> -> merged_captions -> quality_stats

The partitioned assets are one step that reports each asset and shard as it lands and fails last.
As separate steps, one bad shard would fail every partition downstream of it. Any Output or
MaterializeResult would instead mark the run's whole range as done.
"""

from collections.abc import Collection, Iterator
from contextlib import closing, suppress

import dagster as dg

from caption_assets.defs.instance import AUTOMATIC_TAG
from caption_assets.defs.names import Names
from caption_assets.defs.quality import flagged_rate, tables_metadata
from caption_assets.defs.reports import Reporter, failed_metadata
from caption_assets.defs.resources import LoggedProgress
from caption_assets.defs.specs import asset_specs, check_specs, quality_check_specs, quality_spec
from caption_assets.defs.sync import not_in_store, sync, tables_version
from caption_assets.errors import UsageError, describe
from caption_assets.project import Project
from caption_assets.stages.pipeline import Stages, process
from caption_assets.stages.progress import Outcome, Progress, Stage
from caption_assets.stages.recipe import Recipe
from caption_assets.stages.results import results
from caption_assets.stages.tables.build import build_tables, refreshing_tables
from caption_assets.store.store import Shard, shard_of

POOL = "gpu"
_MOST_PROBLEMS = 20  # lines in a run's failure
_HOW_TO_RETRY = (
    'To retry only what failed, press "Re-execute" and "From asset failure", '
    'or "Materialize all" and "Failed and missing".'
)


def build_assets(
    project: Project, listener: Progress, names: Names
) -> tuple[dg.AssetsDefinition, dg.AssetsDefinition]:
    defined = Recipe(project)

    @dg.multi_asset(
        name=names.of("process_shards"),
        specs=asset_specs(defined, names),
        check_specs=check_specs(defined, names),
        can_subset=True,
        backfill_policy=dg.BackfillPolicy.multi_run(project.config.compute.shards_per_run),
        pool=POOL,
        required_resource_keys={names.of("compute"), names.of("owner")},
    )
    def process_shards(context: dg.AssetExecutionContext) -> Iterator[dg.MaterializeResult]:
        _ShardStep(project, context, names, LoggedProgress(context.log, listener)).run()
        yield from ()  # returning None would materialize every selected asset

    @dg.multi_asset(
        name=names.quality.to_python_identifier(),
        specs=[quality_spec(project, names)],
        check_specs=quality_check_specs(names),
        can_subset=True,
        required_resource_keys={names.of("owner")},
    )
    def quality_stats(context: dg.AssetExecutionContext) -> Iterator[dg.MaterializeResult]:
        progress = LoggedProgress(context.log, listener)
        if context.selected_asset_keys:
            build_tables(Recipe(project), progress)
            yield dg.MaterializeResult(
                asset_key=names.quality,
                metadata=tables_metadata(project),
                data_version=dg.DataVersion(tables_version(project, context.instance, names)),
            )
        sync_in_run(project, context.instance, names, progress, context)

    return process_shards, quality_stats


def sync_in_run(
    project: Project,
    instance: dg.DagsterInstance,
    names: Names,
    progress: Progress,
    context: dg.AssetExecutionContext | None = None,
    failed: Collection[dg.AssetKey] = (),
) -> None:
    """A run does not fail because someone is halfway through an edit of the config."""
    try:
        sync(project.folder, instance, names, context, failed)
    except (UsageError, OSError) as error:
        progress.note(f"Dagster's catalog was not updated: {describe(error)}")


class _ShardStep:
    """One run of `process_shards`.

    Events are logged and not yielded: a cancel that came between two yields would be raised
    outside this frame, and leave the workers running.
    """

    def __init__(
        self, project: Project, context: dg.AssetExecutionContext, names: Names, progress: Progress
    ) -> None:
        self._project = project
        self._recipe = Recipe(project)
        self._context = context
        self._names = names
        self._progress = progress
        self._reporter = Reporter(
            self._recipe,
            context.instance,
            names,
            context.log_event,
            context.selected_asset_check_keys,
        )
        # "Execute all" launches checks with no partition.
        self._partitioned = context.has_partition_key or context.has_partition_key_range

    def run(self) -> None:
        context, names, recipe = self._context, self._names, self._recipe
        stored = {shard.key: shard for shard in recipe.store.shards()}
        known = context.instance.get_dynamic_partitions(names.shards)
        keys = context.partition_keys if self._partitioned else known
        shards = [stored[key] for key in keys if key in stored]
        lacking = [key for key in keys if key not in stored]

        failures = self._make(shards) if shards and context.selected_asset_keys else []
        self._check_unselected(shards)
        for key in self._reporter.findings:
            found = self._reporter.summary(key)
            self._progress.note(f"The check {key.to_user_string()} fails: {found}")
        failed = {names.asset(outcome.stage, outcome.captioner) for outcome in failures}
        sync_in_run(self._project, context.instance, names, self._progress, context, failed)

        lines = [outcome.problem() for outcome in failures[:_MOST_PROBLEMS]]
        if len(failures) > _MOST_PROBLEMS:
            lines.append(f"and {len(failures) - _MOST_PROBLEMS} more")
        if failures:
            lines.append(_HOW_TO_RETRY)
        if lacking and self._partitioned:
            lines.append(not_in_store(recipe, names, lacking))
        if lines:
            images = self._reporter.failed_images
            metadata = failed_metadata(images) if images else None
            raise dg.Failure("\n".join(lines), metadata, allow_retries=False)

    def _make(self, shards: list[Shard]) -> list[Outcome]:
        """Does the selected assets, builds the tables, and returns what failed."""
        recipe, progress = self._recipe, self._progress
        failures: list[Outcome] = []
        for _ in range(2):  # again for the shards in which building the tables finds damage
            keys = {shard.key for shard in shards}
            failures = [outcome for outcome in failures if outcome.shard not in keys]
            try:
                with refreshing_tables(self._project, progress):
                    failures += self._process(shards)
            except BaseException:  # a failed or cancelled run has its tables too
                with suppress(Exception):  # the first error is the one to report
                    build_tables(recipe, progress)
                raise
            recipe.files.damaged.clear()
            build_tables(recipe, progress)
            lost = {shard_of(n) for n in recipe.files.damaged if not n.startswith("merged")}
            if not (shards := [shard for shard in shards if shard.key in lost]):
                break
        passed, found = flagged_rate(self._project)
        if not passed:
            progress.note(f"The check quality_stats:flagged_rate fails: {found}")
        return failures

    def _process(self, shards: list[Shard]) -> list[Outcome]:
        recipe, context = self._recipe, self._context
        captioners = recipe.config.captioners
        wanted = Stages(
            raw=self._selected("raw"),
            resize=self._selected("resize"),
            captioners=tuple(c for c in captioners if self._selected("caption", c.name)),
            score=self._selected("embed") or self._selected("score"),
            merge=self._selected("merge"),
            # A user's re-execution inherits the tag.
            automatic=AUTOMATIC_TAG in context.run.tags and not context.run.parent_run_id,
        )
        settings = getattr(context.resources, self._names.of("compute")).over(recipe.config.compute)
        by_key, failures = {shard.key: shard for shard in shards}, []
        with closing(process(recipe, shards, wanted, settings, self._progress)) as outcomes:
            for outcome in outcomes:
                self._progress.outcome(outcome)
                if outcome.error:
                    failures.append(outcome)
                self._reporter.report(outcome, by_key[outcome.shard])
        return failures

    def _selected(self, stage: Stage, captioner: str | None = None) -> bool:
        return self._names.asset(stage, captioner) in self._context.selected_asset_keys

    def _check_unselected(self, shards: list[Shard]) -> None:
        """Runs the checks that were selected without their asset, on the shards that have it."""
        reporter = self._reporter
        for step in [
            s for s, checks in reporter.checks.items() if checks and not self._selected(*s)
        ]:
            made = [shard for shard in shards if step in results(self._recipe, shard)]
            for shard in made:
                reporter.check(step, shard)
            if not self._partitioned and made:  # such a run waits for one result of the whole
                for key in reporter.checks[step]:
                    reporter.sum_up(key, len(made))
