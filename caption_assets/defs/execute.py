"""Runs the project's jobs in this process, on the instance that the UI shows."""

from collections.abc import Iterable, Mapping
from typing import Any

import dagster as dg

from caption_assets.defs.assets import MERGED, POOL, RAW, RESIZED, SHARDS
from caption_assets.defs.definitions import build_definitions
from caption_assets.defs.instance import clear_dead_runs, open_instance, owner_tag
from caption_assets.errors import UsageError
from caption_assets.project import Project
from caption_assets.stages.inventory import shard_state
from caption_assets.stages.progress import Progress
from caption_assets.stages.recipe import Recipe

# Reporting a finished shard again takes about 0.1 s; loading a model again takes 10 s or more.
_MAX_GAP = 100


class RunFailed(Exception):
    """A job failed for a reason other than its shards'."""


def execute(
    project: Project, progress: Progress, *, captions: bool = True, allow_removals: bool = False
) -> None:
    """Scans, then does whatever is missing. `progress` hears of the shards that fail."""
    definitions = build_definitions(project, progress)
    with open_instance(project) as instance:
        clear_dead_runs(instance)

        def run(
            job: str,
            config: Mapping[str, Any] | None = None,
            tags: Mapping[str, str] | None = None,
            assets: list[dg.AssetKey] | None = None,
        ) -> None:
            quiet = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}
            result = definitions.resolve_job_def(job).execute_in_process(
                run_config={**quiet, **(config or {})},
                instance=instance,
                tags={**owner_tag(), **(tags or {})},
                asset_selection=assets,
                raise_on_error=False,
            )
            _raise_unless_shards_failed(result)

        run("scan", {"ops": {"scan_sources": {"config": {"allow_removals": allow_removals}}}})
        keys = list(instance.get_dynamic_partitions(SHARDS))
        wanted = _unfinished(Recipe(project), instance, captions)
        for first, last in ranges(keys, wanted, _MAX_GAP):
            if instance.event_log_storage.get_concurrency_info(POOL).active_slot_count:
                progress.begin("Waiting for another run of this project")
            tags = {
                "dagster/asset_partition_range_start": first,
                "dagster/asset_partition_range_end": last,
            }
            run("caption", tags=tags, assets=None if captions else [RAW, RESIZED])
        if not wanted:
            run("tables")


def ranges(keys: list[str], wanted: Iterable[str], max_gap: int) -> list[tuple[str, str]]:
    """Ranges of `keys` that cover `wanted`, bridging gaps of up to `max_gap` others."""
    position = {key: index for index, key in enumerate(keys)}
    spans: list[list[int]] = []
    for index in sorted(position[key] for key in wanted):
        if spans and index - spans[-1][1] <= max_gap + 1:
            spans[-1][1] = index
        else:
            spans.append([index, index])
    return [(keys[first], keys[last]) for first, last in spans]


def _unfinished(recipe: Recipe, instance: dg.DagsterInstance, captions: bool) -> set[str]:
    """The store says what is missing. A shard that Dagster has not heard of is reported too."""
    reported = instance.get_materialized_partitions(MERGED if captions else RESIZED)
    registered = set(instance.get_dynamic_partitions(SHARDS))
    states = (shard_state(recipe, shard) for shard in recipe.shards() if shard.key in registered)
    return {
        state.shard.key
        for state in states
        if state.shard.key not in reported or not (state.done if captions else state.resized)
    }


def _raise_unless_shards_failed(result: dg.ExecuteInProcessResult) -> None:
    if result.success:
        return
    if result.dagster_run.status == dg.DagsterRunStatus.CANCELED:
        raise KeyboardInterrupt
    errors = [event.step_failure_data.error for event in result.get_step_failure_events()]
    error = next(filter(None, errors), None)
    if error is None or error.cls_name == "DagsterExecutionInterruptedError":
        raise KeyboardInterrupt
    cause = error.cause or error
    message = cause.message.partition(": ")[2].strip()
    if cause.cls_name == UsageError.__name__:
        raise UsageError(message)
    if cause.cls_name != "Failure":
        raise RunFailed(f"{cause.cls_name}: {message} (Dagster run {result.run_id[:8]})")
