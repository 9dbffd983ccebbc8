"""Runs the stages with the real worker's parts in this process, for tests that need many runs."""

import contextlib
import random
import tempfile
from pathlib import Path

from caption_assets.captioners.base import Placement
from caption_assets.project import Project
from caption_assets.stages import caption
from caption_assets.stages.pipeline import Selection, process
from caption_assets.stages.progress import Progress
from caption_assets.stages.recipe import Recipe
from caption_assets.stages.scan import scan
from caption_assets.stages.stats import build_tables
from caption_assets.store.files import Files
from caption_assets.worker.committer import Committer
from caption_assets.worker.events import EventReader, EventWriter
from caption_assets.worker.feed import Feed
from caption_assets_tests.support.fakes import Echo


class Interrupted(BaseException):
    pass


class _InlineTorchrun(contextlib.AbstractContextManager):
    def __init__(self, job, environment, log):
        self._job = job

    def __exit__(self, *_):
        pass

    def events(self):
        with tempfile.TemporaryDirectory() as name:
            folder, files = Path(name), Files(self._job.store)
            writer, reader = EventWriter(folder, 0), EventReader(folder)
            committer = Committer(files, writer)
            feed = Feed(self._job, files, writer, committer)
            echo = Echo(self._job.model, self._job.settings, Placement())
            for count, result in enumerate(echo.caption(feed.requests(folder))):
                feed.finish(result, 0.01)
                if count % 2:
                    committer.flush()
                    yield from reader.read()
            committer.flush()
            yield from reader.read()

    def failure(self):
        return None


def run(folder, patch, interrupt: random.Random | None = None):
    """With `interrupt`, it may stop dead before any write to the store."""
    with patch.context() as patch:
        patch.setattr(caption, "Torchrun", _InlineTorchrun)
        if interrupt:
            commit = Files._commit

            def unlucky(*arguments, **options):
                if interrupt.random() < 0.1:
                    raise Interrupted
                return commit(*arguments, **options)

            patch.setattr(Files, "_commit", unlucky)
        with contextlib.suppress(Interrupted):
            recipe, progress = Recipe(Project.open(folder)), Progress()
            scan(recipe, progress, allow_removals=True)
            everything = Selection(True, True, tuple(recipe.config.captioners), True)
            outcomes = list(
                process(recipe, recipe.shards(), everything, recipe.config.compute, progress)
            )
            build_tables(recipe, progress)
            return [outcome.problem() for outcome in outcomes if outcome.error]
    return None
