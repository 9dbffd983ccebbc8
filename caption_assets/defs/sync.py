"""Makes Dagster's catalog agree with the store, so that green means done under today's config.

Each event has the data version of the stored result that it tells of. A result whose version
Dagster has not heard of is reported, with no run. A partition that has lost its result is
withdrawn; in someone else's instance it stays, and only the asset's `up_to_date` check fails.
"""

import contextlib
import json
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

import dagster as dg
from dagster._core.storage.partition_status_cache import AssetPartitionStatus
from dagster._record import replace

from caption_assets.defs.instance import UNFINISHED
from caption_assets.defs.planning import backfilling, in_flight
from caption_assets.defs.reports import (
    VERSION_TAG,
    Log,
    Reporter,
    check_target,
    flagged_rate,
    results,
    tables_metadata,
)
from caption_assets.defs.specs import FLAGGED_RATE, OWN, UP_TO_DATE, Names
from caption_assets.defs.withdraw import drop_runless_checks, reinstate, withdraw
from caption_assets.pipeline.graph import CLEARED, Graph
from caption_assets.project import Project
from caption_assets.steps.base import States, Step, StepState
from caption_assets.steps.embed import Embed
from caption_assets.steps.filter import Filter
from caption_assets.steps.merge import Merge
from caption_assets.steps.progress import Outcome
from caption_assets.steps.score import Score
from caption_assets.steps.workspace import Workspace
from caption_assets.store.fingerprints import fingerprint
from caption_assets.store.store import Shard, shard_file
from caption_assets.system.locks import hold
from caption_assets.tables.build import tables_are_current

# One call's time for reporting shards, an event at a time. Withdrawing is quick, and never waits.
_REPORT_SECONDS = 10
_TABLES_OUTDATED = "The tables are out of date. Materialize this asset."


def sync(
    folder: Path,
    instance: dg.DagsterInstance,
    names: Names = OWN,
    context: dg.AssetExecutionContext | None = None,
    failed: Collection[dg.AssetKey] = (),
) -> bool:
    """Reads the config anew. Returns false if it has left results for the next call to report.

    A run that is ending gives its `context`, to log the events of whole assets as its own. It names
    the assets that `failed` in it, which "Re-execute > From asset failure" then selects.
    """
    project = Project.open(folder)
    with hold(project.scratch / "catalog.lock", "another update of the catalog", lambda _: None):
        return _Sync(Workspace(project), instance, names, context, failed).run()


def sync_if_changed(
    folder: Path, instance: dg.DagsterInstance, names: Names, seen: str | None
) -> str | None:
    """For polling. Returns what to pass as `seen` next time."""
    now = _inputs(Workspace(Project.open(folder)), instance, names)
    return now if now == seen or sync(folder, instance, names) else None


def _inputs(workspace: Workspace, instance: dg.DagsterInstance, names: Names) -> str:
    """A hash of all that `sync` looks at, from a listing of the store and without opening it."""
    config = workspace.config
    return fingerprint(
        [
            config.model_dump(),
            workspace.label_digests,
            json.dumps([workspace.answer_schema(captioner) for captioner in config.captioners]),
            [
                workspace.version(model)
                for model in (*config.captioners, *workspace.verifiers.values(), workspace.scorer)
                if model
            ],
            workspace.files.walk(),
            _tables_written(workspace.project),
            workspace.project.unbuilt.exists(),
            instance.event_log_storage.get_maximum_record_id(),
            instance.get_dynamic_partitions(names.shards),
            instance.get_run_ids(dg.RunsFilter(statuses=UNFINISHED)),
            backfilling(instance, names),
        ]
    )


def _tables_written(project: Project) -> int | None:
    with contextlib.suppress(FileNotFoundError):
        return project.database.stat().st_mtime_ns
    return None


@dataclass(frozen=True)
class _Shown:
    """What Dagster shows of one asset, by shard."""

    status: Mapping[str, AssetPartitionStatus | None]
    materialized: Mapping[str, str]  # the data version of the latest such event
    observed: Mapping[str, str]
    checked: Mapping[str, int]  # how many checks have a result for the latest materialization

    def has_reported(self, shard: str, version: str, result: StepState) -> bool:
        if not result.done:
            return self.observed.get(shard) == version
        green = self.status.get(shard) != AssetPartitionStatus.FAILED
        return green and self.materialized.get(shard) == version

    def is_green(self, shard: str) -> bool:
        cached = self.status.get(shard) == AssetPartitionStatus.MATERIALIZED
        return cached or shard in self.materialized


class _Sync:
    def __init__(
        self,
        workspace: Workspace,
        instance: dg.DagsterInstance,
        names: Names,
        context: dg.AssetExecutionContext | None,
        failed: Collection[dg.AssetKey],
    ) -> None:
        self._workspace = workspace
        self._graph = graph = Graph(workspace)
        self._instance = instance
        self._names = names
        self._own = names == OWN
        self._run_id = context.run.run_id if context else None
        self._selected_checks = context.selected_asset_check_keys if context else frozenset()
        self._failed = failed
        runless: Log = instance.report_runless_asset_event
        self._log: Log = context.log_event if context else runless
        # A host's instance would refuse a shard's second runless check: see `drop_runless_checks`.
        self._reporter = Reporter(graph, instance, names, runless, None if self._own else ())
        self._shards = {shard.key: shard for shard in workspace.store.shards()}

        # Dagster is read before the store, so a shard that lands meanwhile is not taken for lost.
        known = instance.get_dynamic_partitions(names.shards)
        if new := sorted(self._shards.keys() - known):
            instance.add_dynamic_partitions(names.shards, new)
        self._keys = [*known, *new]
        self._busy = in_flight(instance, names, self._keys, but=self._run_id)
        self._last_event = instance.event_log_storage.get_maximum_record_id() or 0
        self._shown = {each: self._read_dagster(each) for each in graph}
        self._results = self._read_store()
        self._versions = {key: self._reporter.versions(each) for key, each in self._results.items()}

    def run(self) -> bool:
        if self._own:
            self._wipe_undefined()
            for step in self._shown:
                self._withdraw_lost(step)
                self._reinstate_regained(step)
        complete = self._report_shards()
        left = {self._names.asset(step.name): self._left(step) for step in self._shown}
        problems = {asset: self._problem(keys) for asset, keys in left.items()}
        problems[self._names.quality] = self._sync_tables(sorted(set().union(*left.values())))
        self._report_up_to_date(problems)
        return complete

    def _read_dagster(self, step: Step) -> _Shown:
        instance, asset = self._instance, self._names.asset(step.name)
        storage = instance.event_log_storage

        def versions(kind: dg.DagsterEventType) -> dict[str, str]:
            tags = storage.get_latest_tags_by_partition(asset, kind, [VERSION_TAG])
            return {shard: found[VERSION_TAG] for shard, found in tags.items()}

        checked: dict[str, int] = {}
        if checks := list(self._reporter.checks[step]):
            for info in storage.get_asset_check_partition_info(checks):
                has_result = info.is_current and info.latest_execution_status.value != "PLANNED"
                if shard := info.partition_key:
                    checked[shard] = checked.get(shard, 0) + has_result
        return _Shown(
            instance.get_status_by_partition(asset, self._keys, self._names.partitions) or {},
            versions(dg.DagsterEventType.ASSET_MATERIALIZATION),
            versions(dg.DagsterEventType.ASSET_OBSERVATION),
            checked,
        )

    def _read_store(self) -> dict[str, States]:
        listed = set(self._workspace.files.names("shards"))
        found = {
            shard.key: results(states)
            for shard, states in self._graph.survey(list(self._shards.values())).items()
            # Without its file, the next scan makes a new shard of its images.
            if shard_file(shard.key) in listed or not self._workspace.is_live(shard)
        }
        return {key: found.get(key, {}) for key in self._keys}

    def _wipe_undefined(self) -> None:
        """Or the catalog would go on listing a captioner that was renamed, in green."""
        defined = {self._names.asset(step.name) for step in self._shown} | {self._names.quality}
        outside = [name.partition("/")[2] for name in self._workspace.files.names("steps")]
        optional = {"captions", "claims", Filter.name, Embed.name, Score.name, *outside}
        undefined = set(self._instance.get_asset_keys()) - defined
        self._instance.wipe_assets([key for key in undefined if key.path[0] in optional])

    def _withdraw_lost(self, step: Step) -> None:
        shown = self._shown[step]

        def is_lost(key: str) -> bool:
            result = self._results[key].get(step.name)
            if result is None:
                planned = key in self._busy  # its checks are in progress
                has_events = key in shown.observed or (key in shown.checked and not planned)
                return shown.is_green(key) or has_events
            return not result.done and shown.is_green(key)

        if lost := set(filter(is_lost, self._keys)):
            withdraw(self._instance, self._names.asset(step.name), lost, self._last_event)
            self._shown[step] = self._read_dagster(step)

    def _reinstate_regained(self, step: Step) -> None:
        """As when a setting is changed back. It is much faster than reporting them again."""
        missing = {
            key: self._versions[key][step.name]
            for key, found in self._results.items()
            if _is_done(found, step) and key not in self._shown[step].materialized
        }
        if missing and reinstate(self._instance, self._names.asset(step.name), missing):
            self._shown[step] = self._read_dagster(step)

    def _report_shards(self) -> bool:
        """Upstream first, as an event names the versions of its inputs."""
        deadline = time.monotonic() + _REPORT_SECONDS
        for step, shown in self._shown.items():
            unreported, unchecked = set(), set()
            for key in set(self._keys) - self._busy:
                if result := self._results[key].get(step.name):
                    if not shown.has_reported(key, self._versions[key][step.name], result):
                        unreported.add(key)
                    elif shown.checked.get(key, 0) < len(self._reporter.checks[step]):
                        unchecked.add(key)
            if (due := sorted(unreported | unchecked)) and self._reporter.checks[step]:
                drop_runless_checks(self._instance, self._names.asset(step.name), due)
            for key in due:
                if time.monotonic() > deadline:
                    return False
                shard, result = self._shards[key], self._results[key][step.name]
                if key in unreported:
                    with contextlib.suppress(OSError):  # a damaged file, for the next run to mend
                        self._reporter.report(_describe(step, shard, result), shard)
                else:
                    self._reporter.check(step, shard)
        return True

    def _left(self, step: Step) -> list[str]:
        done = {key for key, found in self._results.items() if _is_done(found, step)}
        # In our own instance, a partition with no shard was added by hand, and is no work.
        return [key for key in (self._shards if self._own else self._keys) if key not in done]

    def _problem(self, left: list[str]) -> str | None:
        if not self._keys:
            return f"No image is scanned yet. Launch the job {self._names.of('scan')}."
        if lacking := [key for key in left if not self._results[key]]:
            return not_in_store(self._workspace, self._names, lacking)
        if not left:
            return None
        problem = f"{len(left):,} of {len(self._keys):,} shards have work left: {_some(left)}."
        return f'{problem} Press Materialize, then "Failed and missing".' if self._own else problem

    def _sync_tables(self, left: list[str]) -> str | None:
        """`quality_stats` is green if `status` has nothing left. Returns why it is not."""
        instance, asset, project = self._instance, self._names.quality, self._workspace.project
        current = tables_are_current(self._workspace)
        problem = self._problem(left) or (None if current else _TABLES_OUTDATED)
        # A host's assets depend on this one, and should hear of the tables even if an image failed.
        green = current and not (problem and self._own)

        def latest(materialized: bool) -> dg.EventLogRecord | None:
            fetch = instance.fetch_materializations if materialized else instance.fetch_observations
            return next(iter(fetch(asset, limit=1).records), None)

        lost = (not green and latest(True)) or (not current and latest(False))
        # A backfill fails if the materialization that it waits for is wiped.
        if lost and self._own and not backfilling(instance, self._names):
            instance.wipe_assets([asset])
        if current:
            version, record = tables_version(project, instance, self._names), latest(green)
            event = record and (record.asset_materialization or record.asset_observation)
            reported = event and (event.tags or {}).get(VERSION_TAG) == version
            if not reported or (green and record and self._failed_since(record)):
                kind = dg.AssetMaterialization if green else dg.AssetObservation
                self._log(
                    kind(asset, metadata=tables_metadata(project), tags={VERSION_TAG: version})
                )
            passed, found = flagged_rate(project)
            self._evaluate(dg.AssetCheckEvaluation(asset, FLAGGED_RATE, passed, description=found))
        return problem

    def _failed_since(self, record: dg.EventLogRecord) -> bool:
        """Whether a later run planned the tables and failed, which turns them red."""
        planned = self._instance.get_latest_planned_materialization_info(self._names.quality)
        if planned is None or planned.storage_id < record.storage_id:
            return False
        run = self._instance.get_run_by_id(planned.run_id)
        return run is not None and run.is_failure

    def _report_up_to_date(self, problems: Mapping[dg.AssetKey, str | None]) -> None:
        for asset, problem in problems.items():
            self._evaluate(
                dg.AssetCheckEvaluation(
                    asset,
                    UP_TO_DATE,
                    problem is None,
                    severity=dg.AssetCheckSeverity.WARN,
                    description=problem or "Nothing is left to do.",
                    # Dagster re-executes an asset that has any materialization in the run only
                    # if a blocking check of it failed.
                    blocking=asset in self._failed,
                )
            )

    def _evaluate(self, evaluation: dg.AssetCheckEvaluation) -> None:
        """Logs the result of a check of a whole asset, unless Dagster shows it already."""
        instance, key = self._instance, evaluation.asset_check_key
        target = check_target(instance, key.asset_key)
        evaluation = replace(evaluation, target_materialization_data=target)
        if not evaluation.blocking and key not in self._selected_checks:
            latest = instance.get_latest_asset_check_evaluation_record(key)
            if latest and latest.status.value == "PLANNED":
                run = instance.get_run_by_id(latest.run_id)
                if run and not run.is_finished and run.run_id != self._run_id:
                    return
            elif latest and latest.evaluation and _says(latest.evaluation) == _says(evaluation):
                return
        self._log(evaluation)


def _is_done(found: States, step: Step) -> bool:
    return step.name in found and found[step.name].done


def _describe(step: Step, shard: Shard, result: StepState) -> Outcome:
    """The outcome that a run would report."""
    if result == CLEARED:
        return Outcome(step.name, step.label, shard.key, result.version)
    return step.describe(shard) if result.done else step.failure(shard, "some of its images failed")


def _says(evaluation: dg.AssetCheckEvaluation) -> tuple[object, ...]:
    return evaluation.passed, evaluation.description, evaluation.target_materialization_data


def tables_version(project: Project, instance: dg.DagsterInstance, names: Names) -> str:
    """Dagster calls the tables stale if a shard's merge was reported after them."""
    merge = check_target(instance, names.asset(Merge.name))
    return fingerprint([_tables_written(project), merge and merge.storage_id])


def not_in_store(workspace: Workspace, names: Names, keys: list[str]) -> str:
    return (
        f"Shard {_some(keys)} is not in the store at {workspace.files.url}. If each run gets its "
        "own copy of the project folder, put the folder on a shared volume. Otherwise launch the "
        f"job {names.of('scan')}, which makes the shards and their partitions."
    )


def _some(keys: list[str]) -> str:
    return ", ".join(keys[:10]) + (f" and {len(keys) - 10:,} more" if len(keys) > 10 else "")
