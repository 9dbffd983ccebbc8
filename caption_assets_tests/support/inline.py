"""Runs the real worker on a thread of this process, for tests that need many runs."""

import contextlib
import functools
import random
import tempfile
import threading
from pathlib import Path

from caption_assets.execution import torchrun
from caption_assets.execution.worker import committer
from caption_assets.execution.worker.__main__ import Rank
from caption_assets.execution.worker.events import EventReader
from caption_assets.execution.worker.job import WorkQueue
from caption_assets.pipeline.graph import Graph
from caption_assets.pipeline.runner import run_steps
from caption_assets.project import Project
from caption_assets.steps.progress import Failures, Progress
from caption_assets.steps.scan.scan import scan
from caption_assets.steps.workspace import Workspace
from caption_assets.store.files import Files
from caption_assets.tables.build import build_tables


class Interrupted(BaseException):
    pass


class ThreadAsTorchrun:
    """One rank, with a thread in place of its process."""

    def __init__(self, job, environment, stall_seconds):
        self._folder = tempfile.TemporaryDirectory()
        job.model_copy(update={"ranks": 1}).save(folder := Path(self._folder.name))
        self.running, self.work = True, WorkQueue(folder)
        self._reader, self._error = EventReader(folder), None
        self._rank = Rank(folder, 0, abort=self._end)
        self._rank._log = lambda message: None
        self._thread = threading.Thread(target=self._run)
        self._thread.start()

    def _run(self):
        try:
            self._rank.run()
        except Interrupted as error:
            self._error = error

    def _end(self):
        """A thread cannot be killed, so its work is taken away."""
        self.work.close()
        while self.work.claim(1):
            pass

    def poll(self):
        self.running = self._thread.is_alive()
        if self._error:
            raise self._error
        return self._reader.read()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._end()
        self._thread.join()
        self._folder.cleanup()


def use(patch):
    """From here on, workers run in this process, and commit many small chunks."""
    patch.setattr(torchrun, "Torchrun", ThreadAsTorchrun)
    patch.setattr(committer, "_FIRST_ROWS", 2)


def run(folder, patch, interrupt: random.Random | None = None, progress=None, automatic=False):
    """Gives the problems. With `interrupt`, it may stop dead before any write to the store."""
    with patch.context() as patch:
        use(patch)
        if interrupt:
            commit, stopped = Files._commit, []

            def unlucky(*arguments, **options):
                if stopped or interrupt.random() < 0.1:
                    stopped.append(True)
                    raise Interrupted
                return commit(*arguments, **options)

            patch.setattr(Files, "_commit", unlucky)
        with contextlib.suppress(Interrupted):
            workspace, progress = Workspace(Project.open(folder)), progress or Progress()
            scan(workspace, progress, allow_removals=True)
            graph, shards, failures = Graph(workspace), workspace.store.shards(), Failures()
            build = functools.partial(build_tables, workspace, progress)
            for outcome in run_steps(graph, shards, progress, build, automatic=automatic):
                failures.outcome(outcome)
            if not (interrupt and stopped):
                in_order = sorted(failures.failures, key=lambda each: (each.knock_on, each.shard))
                return [outcome.problem() for outcome in in_order]
    return None
