"""Serves the Dagster webserver and daemon for a project."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

import dagster as dg
import httpx

from caption_assets.answers import schema_file
from caption_assets.defs.execute import execute_scan
from caption_assets.defs.instance import clear_dead_runs, open_instance, prepare_home
from caption_assets.defs.specs import OWN
from caption_assets.defs.sync import sync_if_changed
from caption_assets.errors import RunFailed, UsageError, describe
from caption_assets.project import PROJECT_VARIABLE, Project
from caption_assets.steps.progress import Progress

HOST = "127.0.0.1"  # the UI has no login
SERVED_VARIABLE = "CAPTION_ASSETS_UI"  # set in the server that `serve` starts
_REST = 20  # times the CPU time of one look at the store, before the next
_MOST_REST_SECONDS = 30


def serve(
    project: Project,
    port: int,
    note: Callable[[str], None],
    progress: Callable[[], AbstractContextManager[Progress]],
    allow_removals: bool = False,
) -> int:
    """Scans, runs until interrupted, and returns Dagster's exit code."""
    _require_free(port)
    # Dagster ignores SIGTERM too if it inherits an ignored SIGINT, as background jobs do.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    url = f"http://{HOST}:{port}"
    with contextlib.ExitStack() as stack, contextlib.suppress(KeyboardInterrupt):
        instance = stack.enter_context(open_instance(project))
        keeper = _Keeper(project, instance, url, note, progress)
        keeper.scan(allow_removals)
        keeper.sync()
        server = stack.enter_context(_start(project, port))  # its exit waits for the process
        stack.callback(server.terminate)
        while not _ended(server) and not _ask(url, "{ version }"):
            pass
        if server.returncode is None:
            note(f"Dagster is at {url} (Ctrl-C stops it)")
            note(f'To caption, press "Materialize all" at {url}/asset-groups')
            if (schedule := project.config.schedule).cron:
                note(f"It captions what is missing at {schedule.cron} ({schedule.timezone})")
        while not _ended(server):
            keeper.follow_config()
            keeper.sync()
        return server.returncode
    return 0


def _start(project: Project, port: int) -> subprocess.Popen[bytes]:
    home = prepare_home(project)
    return subprocess.Popen(
        [
            *(sys.executable, "-m", "dagster", "dev", "--log-level", "warning"),
            *("--code-server-log-level", "warning", "--host", HOST, "--port", str(port)),
            *("--workspace", str(Path(__file__).with_name("workspace.yaml"))),
        ],
        # Inside a link to its home, Dagster would warn that it ignores the dagster.yaml there.
        cwd=home if home == project.dagster_home else home.parent,
        env={
            "DAGSTER_SENSOR_GRPC_TIMEOUT_SECONDS": "1800",  # a tick may list a large source
            **os.environ,
            "DAGSTER_HOME": str(home),
            PROJECT_VARIABLE: str(project.folder),
            SERVED_VARIABLE: "1",
            "PYTHONWARNINGS": "ignore",
        },
        stdin=subprocess.DEVNULL,
    )


class _Keeper:
    """Keeps the server's definitions and its catalog in step with the project."""

    def __init__(
        self,
        project: Project,
        instance: dg.DagsterInstance,
        url: str,
        note: Callable[[str], None],
        progress: Callable[[], AbstractContextManager[Progress]],
    ) -> None:
        self._project = project
        self._instance = instance
        self._url = url
        self._note = note
        self._progress = progress
        self._loaded = _contents(project)  # before the server reads it, so that no edit is missed
        self._synced: str | None = None
        self._next_sync = 0.0
        self._trouble: str | None = None

    def scan(self, allow_removals: bool = False) -> None:
        """The UI is of use even if a source is away."""
        try:
            with self._progress() as progress:
                execute_scan(self._project, progress, allow_removals)
        except (UsageError, RunFailed) as error:
            self._note(f"The scan failed: {error}")
        self._next_sync = 0.0

    def follow_config(self) -> None:
        """Reloads the definitions after an edit, and scans if it was to the sources."""
        if (now := _contents(self._project)) == self._loaded:
            return
        self._next_sync = 0.0
        self.sync()  # first, as a reload takes seconds
        if not _ask(self._url, "mutation { reloadWorkspace { __typename } }"):
            return
        self._loaded, before = now, self._project.config
        self._note(f"Reloaded {self._project.config_file}")
        with contextlib.suppress(UsageError):  # the UI shows that, and so has `sync`
            self._project = Project.open(self._project.folder)
        after = self._project.config
        if (before.sources, before.select) != (after.sources, after.select):
            self.scan()

    def sync(self) -> None:
        if time.monotonic() < self._next_sync:
            return
        trouble, cpu = None, time.process_time()
        try:
            clear_dead_runs(self._project, self._instance)
            self._synced = sync_if_changed(self._project.folder, self._instance, OWN, self._synced)
        except Exception as error:  # a typo in the config, or an outage, must not end the UI
            trouble = describe(error)
        if trouble and trouble != self._trouble:
            self._note(f"The catalog is not being updated: {trouble}")
        self._trouble = trouble
        rest = min(_REST * (time.process_time() - cpu), _MOST_REST_SECONDS)
        if "://" in self._project.store_url:  # an object store charges for each listing
            rest = _MOST_REST_SECONDS
        unreported = self._synced is None and not trouble
        self._next_sync = 0.0 if unreported else time.monotonic() + rest


def _require_free(port: int) -> None:
    try:
        socket.create_server((HOST, port)).close()
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise UsageError(f"Cannot use port {port}: {reason}. Choose another with --port.") from None


def _ended(server: subprocess.Popen[bytes]) -> bool:
    """Waits a second for it."""
    with contextlib.suppress(subprocess.TimeoutExpired):
        server.wait(1)
    return server.returncode is not None


def _contents(project: Project) -> list[bytes]:
    """Of the local files that the definitions are made from."""
    labels = [project.locate(source.labels) for source in project.config.sources if source.labels]
    schemas = [schema_file(each.schema, project.folder) for each in project.config.captioners]
    found = []
    for path in (project.config_file, *map(Path, labels), *filter(None, schemas)):
        with contextlib.suppress(OSError):
            found.append(path.read_bytes())
    return found


def _ask(url: str, query: str) -> bool:
    try:
        reply = httpx.post(f"{url}/graphql", json={"query": query}, timeout=120, trust_env=False)
    except httpx.HTTPError:
        return False
    return reply.is_success
