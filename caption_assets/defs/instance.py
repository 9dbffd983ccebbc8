"""The project's Dagster instance, in `.dagster`."""

import atexit
import functools
import re
import shutil
import tempfile
import uuid
from importlib import resources
from pathlib import Path

import dagster as dg

from caption_assets.project import Project
from caption_assets.system.atomic import replacing
from caption_assets.system.locks import Lock, hold

AUTOMATIC_TAG = "caption_assets/automatic"  # on the runs that the schedule and sensors launch
UNFINISHED = [
    dg.DagsterRunStatus[name]
    for name in ("QUEUED", "NOT_STARTED", "STARTING", "STARTED", "CANCELING")
]
_OWNER_TAG = "caption_assets/process"


def prepare_home(project: Project) -> Path:
    """Returns DAGSTER_HOME. Writes dagster.yaml once; after that it is the user's to edit."""
    settings = project.dagster_home / "dagster.yaml"
    if not settings.exists():
        with replacing(settings) as draft:
            draft.write_bytes(resources.files(__package__).joinpath("dagster.yaml").read_bytes())
    return _plain_name(project.dagster_home)


@functools.cache
def _plain_name(folder: Path) -> Path:
    """The folder, or a link to it that lasts as long as this process.

    Dagster reads its home's path as a glob and as a URL, so `[2024]`, `%20` and `?` lead it astray.
    """
    if re.fullmatch(r"[\w/. -]+", str(folder)):
        return folder
    temporary = tempfile.mkdtemp(prefix="caption-assets-")
    atexit.register(shutil.rmtree, temporary, ignore_errors=True)
    (link := Path(temporary, folder.name)).symlink_to(folder)
    return link


def open_instance(project: Project) -> dg.DagsterInstance:
    """For runs in this process. Capturing their output would take the terminal from the CLI."""
    no_capture = {
        "module": "dagster._core.storage.noop_compute_log_manager",
        "class": "NoOpComputeLogManager",
    }
    home = str(prepare_home(project))
    # Dagster makes its tables at first use, and fails if another process is making them too.
    with hold(project.scratch / "instance.lock", "another command", lambda _: None):
        instance = dg.DagsterInstance.local_temp(home, overrides={"compute_logs": no_capture})
        _ = instance.run_storage, instance.event_log_storage
    return instance


@functools.cache
def _own_lock(folder: Path) -> str:
    """The name of a lock that this process holds until it dies, on whatever host it runs."""
    name = uuid.uuid4().hex
    Lock(folder / name).take(wait=True)
    atexit.register((folder / name).unlink, missing_ok=True)
    return name


def owner_tag(project: Project) -> dict[str, str]:
    return {_OWNER_TAG: _own_lock(project.scratch / "owners")}


def owner_resource(project: Project) -> dg.ResourceDefinition:
    """Marks a run as this process's. Resources start before a step waits for its pool."""

    @dg.resource(description="Marks the run's process, so that its death is noticed.")
    def owner(context: dg.InitResourceContext) -> None:
        assert context.instance and context.run
        context.instance.add_run_tags(context.run.run_id, owner_tag(project))

    return owner


def clear_dead_runs(project: Project, instance: dg.DagsterInstance) -> None:
    """A killed run stays STARTED, and would hold its slot in the pool for ever."""
    for run in instance.get_runs(dg.RunsFilter(statuses=UNFINISHED)):
        owner = run.tags.get(_OWNER_TAG)
        parent = run.parent_run_id and instance.get_run_by_id(run.parent_run_id)
        inherited = parent and parent.tags.get(_OWNER_TAG) == owner  # until it marks itself
        if owner and not inherited and _is_free(project.scratch / "owners" / Path(owner).name):
            latest = instance.get_run_by_id(run.run_id)  # it may just have ended well
            if latest and not latest.is_finished:
                instance.report_run_failed(latest, "The run's process was killed.")
    slots = instance.event_log_storage
    for run_id in slots.get_concurrency_run_ids():
        holder = instance.get_run_by_id(run_id)
        if holder is None or holder.is_finished:
            slots.free_concurrency_slots_for_run(run_id)


def _is_free(path: Path) -> bool:
    with Lock(path) as lock:
        if free := lock.take():
            path.unlink(missing_ok=True)
    return free
