"""Runs the project's jobs in this process, on the instance that the UI shows."""

import contextlib
import functools
import os
import shutil
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import dagster as dg

from caption_assets.defs.assets import POOL
from caption_assets.defs.definitions import build_definitions
from caption_assets.defs.instance import clear_dead_runs, open_instance, owner_tag
from caption_assets.defs.planning import Batch, caption_batches, prepare_batches, range_tags, ranges
from caption_assets.defs.specs import OWN
from caption_assets.errors import DiskFull, RunFailed, UsageError, describe, is_disk_full
from caption_assets.pipeline.graph import Graph
from caption_assets.project import Project
from caption_assets.steps.progress import Progress
from caption_assets.steps.workspace import Workspace

_FULL_BYTES = 1 << 20
_WATCH_SECONDS = 2
_INTERRUPTS = ("DagsterExecutionInterruptedError", "KeyboardInterrupt")


def execute(
    project: Project,
    progress: Progress,
    *,
    captions: bool = True,
    embed: bool = False,
    allow_removals: bool = False,
    captioner: str | None = None,
) -> None:
    """Scans, then does whatever is missing. `progress` hears of the shards that fail.

    With a `captioner`, no other one runs. Without `captions`, the images are embedded only if
    `embed` says so or the filter needs it.
    """
    if captions:
        plan = functools.partial(caption_batches, captioner=captioner)
    else:
        plan = functools.partial(prepare_batches, embed=embed)
    with _launcher(project, progress) as launcher:
        launcher.scan(allow_removals)
        if not (tried := launcher.work_off(plan, set())):
            launcher.run("tables")
        # Building the tables may have found damage, or copies in other shards.
        launcher.work_off(plan, tried)


def execute_scan(project: Project, progress: Progress, allow_removals: bool = False) -> None:
    with _launcher(project, progress) as launcher:
        launcher.scan(allow_removals)


class _Launcher:
    def __init__(self, project: Project, progress: Progress, instance: dg.DagsterInstance) -> None:
        self._project = project
        self._progress = progress
        self._instance = instance
        self._definitions = build_definitions(project, progress)

    def run(
        self,
        job: str,
        config: Mapping[str, Any] | None = None,
        tags: Mapping[str, str] | None = None,
        assets: Sequence[dg.AssetKey] | None = None,
    ) -> None:
        quiet = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}
        result = self._definitions.resolve_job_def(job).execute_in_process(
            run_config={**quiet, **(config or {})},
            instance=self._instance,
            tags={**owner_tag(self._project), **(tags or {})},
            asset_selection=assets,
            raise_on_error=False,
        )
        error, self._progress.error = self._progress.error, None
        _raise_unless_shards_failed(result, error)

    def scan(self, allow_removals: bool) -> None:
        self.run("scan", {"ops": {"scan_sources": {"config": {"allow_removals": allow_removals}}}})

    def work_off(self, plan: Callable[[Graph], list[Batch]], tried: set[str]) -> set[str]:
        """Runs the shards that have work left and were not `tried`, and returns them."""
        keys = self._instance.get_dynamic_partitions(OWN.shards)
        launched: set[str] = set()
        for batch in plan(Graph(Workspace(self._project))):
            wanted = batch.shards.intersection(keys) - tried
            for span in ranges(list(keys), wanted, avoid=batch.avoid):
                self._wait_for_pool()
                self.run("caption", tags=range_tags(*span), assets=batch.assets)
            launched |= wanted
        return launched

    def _wait_for_pool(self) -> None:
        """Dagster's own wait spins a core, and outlasts a run that is killed meanwhile."""
        slots = functools.partial(self._instance.event_log_storage.get_concurrency_info, POOL)
        if slots().active_slot_count:
            self._progress.begin("Waiting for another run of this project")
        while slots().active_slot_count:
            time.sleep(_WATCH_SECONDS)
            clear_dead_runs(self._project, self._instance)


@contextlib.contextmanager
def _launcher(project: Project, progress: Progress) -> Iterator[_Launcher]:
    try:
        with open_instance(project) as instance, _heeding_terminate(project, instance):
            clear_dead_runs(project, instance)
            yield _Launcher(project, progress, instance)
    except Exception as error:
        # Dagster's SQLite may call a full disk an I/O error.
        full = is_disk_full(error) or shutil.disk_usage(project.folder).free < _FULL_BYTES
        if full and not isinstance(error, DiskFull | UsageError):
            raise DiskFull.at(project.folder) from None
        raise


@contextlib.contextmanager
def _heeding_terminate(project: Project, instance: dg.DagsterInstance) -> Iterator[None]:
    """The UI can only mark a run of this process as cancelling, so that is taken as Ctrl-C."""
    over = threading.Event()
    cancelling = dg.RunsFilter(statuses=[dg.DagsterRunStatus.CANCELING], tags=owner_tag(project))

    def watch() -> None:
        while not over.wait(_WATCH_SECONDS):
            with contextlib.suppress(Exception):  # the run reports trouble with the instance
                if instance.get_run_records(cancelling, limit=1):
                    os.kill(os.getpid(), signal.SIGINT)
                    return

    if threading.current_thread() is threading.main_thread():  # where the signal arrives
        threading.Thread(target=watch, name="terminate", daemon=True).start()
    try:
        yield
    finally:
        over.set()


def _raise_unless_shards_failed(result: dg.ExecuteInProcessResult, error: Exception | None) -> None:
    """`error` is what one of our ops raised."""
    if result.success:
        return
    errors = [event.step_failure_data.error for event in result.get_step_failure_events()]
    logged = next(filter(None, errors), None)
    cancelled = result.dagster_run.status == dg.DagsterRunStatus.CANCELED
    if cancelled or logged is None or logged.cls_name in _INTERRUPTS:
        raise KeyboardInterrupt
    if isinstance(error, UsageError | DiskFull):
        raise error
    if not isinstance(error, dg.Failure):
        cause = describe(error) if error else (logged.cause or logged).message.strip()
        raise RunFailed(f"{cause} (Dagster run {result.run_id[:8]})") from error
