"""Runs the stages with the real worker's parts in this process, for tests that need many runs."""

import contextlib
import random
import tempfile
from pathlib import Path

from caption_assets.backends.base import Placement
from caption_assets.execution.worker.__main__ import _KINDS
from caption_assets.execution.worker.committer import Committer
from caption_assets.execution.worker.events import Event, EventReader, EventWriter, error_event
from caption_assets.pipeline.runner import Stages, process
from caption_assets.project import Project
from caption_assets.steps import dispatch
from caption_assets.steps.progress import Progress
from caption_assets.steps.scan.scan import scan
from caption_assets.steps.workspace import Workspace
from caption_assets.store.files import Files
from caption_assets.tables.build import build_tables


class Interrupted(BaseException):
    pass


def _inline_node(job, compute, model, version):
    with tempfile.TemporaryDirectory() as name:
        folder, files = Path(name), Files(job.store)
        writer = EventWriter(folder, 0)
        load, feed, rows = _KINDS[job.kind]
        committer = Committer(files, writer, rows)
        echo = load(job.model, job.settings, Placement())
        committer.provenance = echo.provenance

        class Flushing:
            def caption(self, requests):
                for count, result in enumerate(echo.caption(requests)):
                    yield result
                    if count % 2:
                        committer.flush()

        try:
            feed(job, files, writer, committer).drain(
                echo if job.kind == "score" else Flushing(), folder
            )
            writer.send(Event("stopped"))
        except Exception as error:
            writer.send(error_event(error))
        committer.flush()
        yield EventReader(folder).read()


def use(patch):
    """From here on, workers run in this process."""
    patch.setattr(dispatch, "caption_on_node", _inline_node)


def run(folder, patch, interrupt: random.Random | None = None, progress=None, automatic=False):
    """With `interrupt`, it may stop dead before any write to the store."""
    with patch.context() as patch:
        use(patch)
        if interrupt:
            commit = Files._commit

            def unlucky(*arguments, **options):
                if interrupt.random() < 0.1:
                    raise Interrupted
                return commit(*arguments, **options)

            patch.setattr(Files, "_commit", unlucky)
        with contextlib.suppress(Interrupted):
            workspace, progress = Workspace(Project.open(folder)), progress or Progress()
            scan(workspace, progress, allow_removals=True)
            everything = Stages(
                raw=True,
                resize=True,
                captioners=tuple(workspace.config.captioners),
                score=True,
                merge=True,
                automatic=automatic,
            )
            outcomes = list(
                process(
                    workspace, workspace.shards(), everything, workspace.config.compute, progress
                )
            )
            build_tables(workspace, progress)
            return [outcome.problem() for outcome in outcomes if outcome.error]
    return None
