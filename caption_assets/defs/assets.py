"""An asset for each step of the graph, and `quality_stats` for the tables.

The partitioned assets are one op that reports each asset and shard as it lands and fails last.
As separate ops, one bad shard would fail every partition downstream of it. Any Output or
MaterializeResult would instead mark the run's whole range as done.
"""

import logging
import time
from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing, suppress
from typing import Self

import dagster as dg
from pydantic import Field

from caption_assets.config.schema import Compute
from caption_assets.defs.instance import AUTOMATIC_TAG
from caption_assets.defs.reports import (
    Reporter,
    failed_metadata,
    flagged_rate,
    results,
    tables_metadata,
)
from caption_assets.defs.specs import (
    Names,
    asset_specs,
    check_specs,
    quality_check_specs,
    quality_spec,
)
from caption_assets.defs.sync import not_in_store, sync, tables_version
from caption_assets.errors import UsageError, describe, is_interrupted_query
from caption_assets.pipeline.graph import Graph
from caption_assets.pipeline.runner import run_steps
from caption_assets.project import Project
from caption_assets.steps.base import Step
from caption_assets.steps.progress import Failures, Outcome, Progress
from caption_assets.steps.workspace import Workspace
from caption_assets.store.store import Shard
from caption_assets.tables.build import build_tables, refreshing_tables
from caption_assets.tables.variants import require_usable_variants

_LOG_EVERY_SECONDS = 8
_MOST_OUTPUT = 10_000  # characters in one entry; `logs/` has it all


class ComputeResource(dg.ConfigurableResource):
    """The torchrun workers. Starts from [compute] in captions.toml; a launch can override it."""

    device: str = Field(description="auto, cuda, mps or cpu")
    workers: int = Field(description="0 is one per GPU, or one on the CPU")
    max_attempts: int = Field(description="per shard and run")

    def over(self, base: Compute) -> Compute:
        return Compute.model_validate(base.model_dump() | self.model_dump())


class LoggedProgress(Progress):
    """Writes to the run's log, and passes everything on."""

    def __init__(self, log: logging.Logger, listener: Progress) -> None:
        self._log = log
        self._listener = listener
        self._task = ""
        self._done = self._total = 0
        self._began = self._logged = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if is_interrupted_query(error):
            raise KeyboardInterrupt from None
        if isinstance(error, Exception):
            self._listener.stopped_by(error)

    def lane(self) -> Progress:
        return LoggedProgress(self._log, self._listener.lane())

    def set_total(self, images: int) -> None:
        self._total = images
        self._listener.set_total(images)

    def end(self) -> None:
        self._listener.end()

    def note(self, text: str) -> None:
        self._log.info(text)
        self._listener.note(text)

    def begin(self, task: str, total: int | None = None) -> None:
        self._task, self._done, self._total = task, 0, total or 0
        self._began = self._logged = time.monotonic()
        self._log.info(f"{task}: {total:,} images" if total else task)
        self._listener.begin(task, total)

    def detail(self, text: str) -> None:
        if self._task and (now := time.monotonic()) - self._logged >= _LOG_EVERY_SECONDS:
            self._logged = now
            self._log.info(f"{self._task}: {text}")
        self._listener.detail(text)

    def output(self, text: str) -> None:
        self._log.info(f"Workers:\n{text[-_MOST_OUTPUT:].strip()}")

    def advance(self, images: int) -> None:
        self._done += images
        if self._task and (now := time.monotonic()) - self._logged >= _LOG_EVERY_SECONDS:
            self._logged = now
            rate = self._done / (now - self._began)
            self._log.info(f"{self._task}: {self._done:,} of {self._total:,}, {rate:.2f} images/s")
        self._listener.advance(images)

    def outcome(self, outcome: Outcome) -> None:
        if outcome.error:
            self._log.error(outcome.problem())
        self._listener.outcome(outcome)


POOL = "gpu"
_MOST_PROBLEMS = 20  # lines in a run's failure
_HOW_TO_RETRY = (
    'To retry only what failed, press "Re-execute" and "From asset failure", '
    'or "Materialize all" and "Failed and missing".'
)


def build_assets(
    project: Project, listener: Progress, names: Names
) -> tuple[dg.AssetsDefinition, dg.AssetsDefinition]:
    defined = Graph(Workspace(project))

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
        with LoggedProgress(context.log, listener) as progress:
            _ShardsOp(project, context, names, progress).run()
        yield from ()  # returning None would materialize every selected asset

    @dg.multi_asset(
        name=names.quality.to_python_identifier(),
        specs=[quality_spec(project, names)],
        check_specs=quality_check_specs(names),
        can_subset=True,
        required_resource_keys={names.of("owner")},
    )
    def quality_stats(context: dg.AssetExecutionContext) -> Iterator[dg.MaterializeResult]:
        with LoggedProgress(context.log, listener) as progress:
            if context.selected_asset_keys:
                build_tables(Workspace(project), progress)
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


class _ShardsOp:
    """One run of `process_shards`.

    Events are logged and not yielded: a cancel that came between two yields would be raised
    outside this frame, and leave the workers running.
    """

    def __init__(
        self, project: Project, context: dg.AssetExecutionContext, names: Names, progress: Progress
    ) -> None:
        self._project = project
        self._workspace = Workspace(project)
        self._graph = Graph(self._workspace)
        self._context = context
        self._names = names
        self._progress = progress
        self._reporter = Reporter(
            self._graph,
            context.instance,
            names,
            context.log_event,
            context.selected_asset_check_keys,
        )
        # "Execute all" launches checks with no partition.
        self._partitioned = context.has_partition_key or context.has_partition_key_range

    def run(self) -> None:
        context, names, workspace = self._context, self._names, self._workspace
        stored = {shard.key: shard for shard in workspace.store.shards()}
        known = context.instance.get_dynamic_partitions(names.shards)
        keys = context.partition_keys if self._partitioned else known
        shards = [stored[key] for key in keys if key in stored]
        lacking = [key for key in keys if key not in stored]

        failures = self._make(shards) if shards and context.selected_asset_keys else []
        self._check_unselected(shards)
        for key in self._reporter.findings:
            found = self._reporter.summary(key)
            self._progress.note(f"The check {key.to_user_string()} fails: {found}")
        failed = {names.asset(outcome.step) for outcome in failures}
        sync_in_run(self._project, context.instance, names, self._progress, context, failed)

        lines = [outcome.problem() for outcome in failures[:_MOST_PROBLEMS]]
        if len(failures) > _MOST_PROBLEMS:
            lines.append(f"and {len(failures) - _MOST_PROBLEMS} more")
        if failures:
            lines.append(_HOW_TO_RETRY)
        if lacking and self._partitioned:
            lines.append(not_in_store(workspace, names, lacking))
        if lines:
            images = self._reporter.failed_images
            metadata = failed_metadata(images) if images else None
            raise dg.Failure("\n".join(lines), metadata, allow_retries=False)

    def _make(self, shards: list[Shard]) -> list[Outcome]:
        """Does the selected assets, builds the tables, and returns what failed."""
        workspace, context, progress = self._workspace, self._context, self._progress
        require_usable_variants(self._project)  # else only the tables would tell, at the end
        compute = getattr(context.resources, self._names.of("compute")).over(
            workspace.config.compute
        )
        # A user's re-execution inherits the tag.
        automatic = AUTOMATIC_TAG in context.run.tags and not context.run.parent_run_id
        selected = [step.name for step in self._graph if self._is_selected(step)]
        by_key, failures = {shard.key: shard for shard in shards}, Failures()
        with ExitStack() as refreshing:

            def build() -> None:
                refreshing.close()
                build_tables(workspace, progress)

            refreshing.enter_context(refreshing_tables(self._project, progress))
            outcomes = run_steps(
                self._graph,
                shards,
                progress,
                build,
                selected=selected,
                compute=compute,
                automatic=automatic,
            )
            try:
                with closing(outcomes):
                    for outcome in outcomes:
                        progress.outcome(outcome)
                        failures.outcome(outcome)
                        self._reporter.report(outcome, by_key[outcome.shard])
            except BaseException:  # a failed or cancelled run has its tables too
                with suppress(Exception):  # the first error is the one to report
                    build()
                raise
        passed, found = flagged_rate(self._project)
        if not passed:
            progress.note(f"The check quality_stats:flagged_rate fails: {found}")
        return failures.failures

    def _is_selected(self, step: Step) -> bool:
        return self._names.asset(step.name) in self._context.selected_asset_keys

    def _check_unselected(self, shards: list[Shard]) -> None:
        """Runs the checks that were selected without their asset, on the shards that have it."""
        reporter = self._reporter
        for step in self._graph:
            if not reporter.checks[step] or self._is_selected(step):
                continue
            made = [shard for shard in shards if step.name in results(self._graph.states(shard))]
            for shard in made:
                reporter.check(step, shard)
            if not self._partitioned and made:  # such a run waits for one result of the whole
                for key in reporter.checks[step]:
                    reporter.sum_up(key, len(made))
