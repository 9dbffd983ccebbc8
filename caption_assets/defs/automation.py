"""The schedule and sensors that `[schedule]` turns on, and the sensor that keeps the catalog true.

A scan can outlast a tick, so a tick only launches one. `launch_missing` then launches the captions.
"""

import json
import time
from pathlib import Path

import dagster as dg

from caption_assets.defs.instance import AUTOMATIC_TAG, UNFINISHED, clear_dead_runs
from caption_assets.defs.planning import backfilling, in_flight, range_tags, ranges, unfinished
from caption_assets.defs.specs import OWN, Names
from caption_assets.defs.sync import sync_if_changed
from caption_assets.errors import UsageError
from caption_assets.pipeline.graph import Graph
from caption_assets.project import Project
from caption_assets.steps.scan.changes import QUICK_SCAN_IMAGES, check, compare
from caption_assets.steps.scan.scan import hold_back
from caption_assets.steps.workspace import Workspace
from caption_assets.store.filtered import PICTURES_FILE
from caption_assets.store.fingerprints import fingerprint

_CRON, _WATCH = "cron", "watch"  # values of the automatic tag
_LAUNCH_SECONDS = 10


def build_schedules(project: Project, names: Names = OWN) -> list[dg.ScheduleDefinition]:
    settings = project.config.schedule
    if settings.cron is None:
        return []

    def rescan(context: dg.ScheduleEvaluationContext) -> dg.RunRequest | dg.SkipReason:
        if _scans(context.instance, names, UNFINISHED, _CRON):
            return dg.SkipReason("The last scheduled scan has not ended.")
        return dg.RunRequest(tags={AUTOMATIC_TAG: _CRON})

    try:
        schedule = dg.ScheduleDefinition(
            name=names.of("scheduled_backfill"),
            job_name=names.of("scan"),
            description="Rescans. `launch_missing` then launches what is missing, failed or stale.",
            cron_schedule=settings.cron,
            execution_timezone=settings.timezone,
            execution_fn=rescan,
            default_status=dg.DefaultScheduleStatus.RUNNING,
        )
    except dg.DagsterInvalidDefinitionError:
        raise UsageError(
            f"schedule.cron = {settings.cron!r} in {project.config_file} is no cron expression. "
            'Give the minute, hour, day, month and weekday, as in "0 2 * * *".'
        ) from None
    return [schedule]


def build_sensors(project: Project, names: Names) -> list[dg.SensorDefinition]:
    settings = project.config.schedule

    @dg.sensor(
        name=names.of("new_files"),
        job_name=names.of("scan"),
        minimum_interval_seconds=settings.watch_seconds,
        default_status=dg.DefaultSensorStatus.RUNNING,
    )
    def new_files(context: dg.SensorEvaluationContext) -> dg.RunRequest | dg.SkipReason:
        """Scans when files have arrived, settled and gathered, or the settings have changed."""
        if _scans(context.instance, names, UNFINISHED):
            return dg.SkipReason("A scan is running.")
        settled = fingerprint(project.config.model_dump())
        if context.cursor == settled and not _worth_a_scan(project, context.instance, names):
            return dg.SkipReason("No new file is ready.")
        context.update_cursor(settled)
        config = {"ops": {names.of("scan_sources"): {"config": {"patient": True}}}}
        return dg.RunRequest(run_config=config, tags={AUTOMATIC_TAG: _WATCH})

    @dg.sensor(
        name=names.of("launch_missing"),
        job_name=names.of("caption"),
        minimum_interval_seconds=min(_LAUNCH_SECONDS, settings.watch_seconds),
        default_status=dg.DefaultSensorStatus.RUNNING,
    )
    def launch_missing(context: dg.SensorEvaluationContext) -> dg.SensorResult | dg.SkipReason:
        """After a scheduled or watching scan, launches what is missing and not in flight."""
        return _launch(project, context.instance, names, context.cursor)

    if settings.watch:
        return [new_files, launch_missing]
    return [launch_missing] if settings.cron else []


def catalog_sensor(folder: Path, names: Names) -> dg.SensorDefinition:
    """For a server that `caption-assets ui` did not start, which does this itself."""

    @dg.sensor(name=names.of("sync_catalog"), default_status=dg.DefaultSensorStatus.RUNNING)
    def sync_catalog(context: dg.SensorEvaluationContext) -> dg.SkipReason:
        """Tells Dagster what changed outside its runs, such as the config. Launches nothing."""
        context.update_cursor(sync_if_changed(folder, context.instance, names, context.cursor))
        return dg.SkipReason("The catalog follows the store.")

    return sync_catalog


def _launch(
    project: Project, instance: dg.DagsterInstance, names: Names, cursor: str | None
) -> dg.SensorResult | dg.SkipReason:
    if names == OWN:
        clear_dead_runs(project, instance)
    workspace, keys = Workspace(project), list(instance.get_dynamic_partitions(names.shards))
    done = [dg.DagsterRunStatus.SUCCESS]
    scheduled, watched = (_scans(instance, names, done, kind) for kind in (_CRON, _WATCH))
    # Each scheduled scan counts, but one of the sensor's only with news, or it would launch a
    # broken captioner every minute.
    news = [workspace.files.names("scans"), len(keys), project.config.model_dump()]
    mark = [scheduled, fingerprint(news) if watched else None]
    if workspace.conditions.need_duplicates:  # a run may have let in a copy in another shard
        mark.append((workspace.files.footer(PICTURES_FILE) or {}).get("write_id"))
    last, owed = json.loads(cursor) if cursor else (None, [])  # owed: wanted, but then in flight
    # In this order, a run that ends meanwhile is seen as in flight or as done.
    busy = in_flight(instance, names, keys)
    if not (scheduled or watched) or (mark == last and busy.issuperset(owed)):
        return dg.SkipReason("No scan has ended since the last launch.")
    if backfilling(instance, names):
        return dg.SkipReason("A backfill is running.")
    wanted = unfinished(Graph(workspace), automatic=True).intersection(
        keys, owed if mark == last else keys
    )
    spans = ranges(keys, wanted, avoid=busy, most=project.config.compute.shards_per_run)
    requests = [dg.RunRequest(tags={AUTOMATIC_TAG: "caption", **range_tags(*s)}) for s in spans]
    reason = None if requests else "Nothing is missing, but for what is in flight."
    return dg.SensorResult(requests, reason, json.dumps([mark, sorted(wanted & busy)]))


def _scans(
    instance: dg.DagsterInstance,
    names: Names,
    statuses: list[dg.DagsterRunStatus],
    kind: str | None = None,
) -> list[str]:
    """The id of the latest such run, if there is one."""
    tags = {AUTOMATIC_TAG: kind} if kind else None
    return list(
        instance.get_run_ids(
            dg.RunsFilter(job_name=names.of("scan"), statuses=statuses, tags=tags), limit=1
        )
    )


def _worth_a_scan(project: Project, instance: dg.DagsterInstance, names: Names) -> bool:
    """Looks first, where that is quick, so that idle minutes leave no runs behind."""
    workspace = Workspace(project)
    shards = workspace.shards()
    unregistered = {shard.key for shard in shards} - set(
        instance.get_dynamic_partitions(names.shards)
    )
    if unregistered or sum(shard.live for shard in shards) > QUICK_SCAN_IMAGES:
        return True
    found = compare(workspace, remember=True)
    for changes in found:
        check(workspace, changes, allow_removals=False)
    hold_back(workspace, found, time.time())
    return any(changes.has_changes for changes in found)
