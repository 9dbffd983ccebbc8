"""Runs a sample through the real workers, in a project that is thrown away."""

import contextlib
import functools
import json
import tempfile
import time
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from caption_assets.config.schema import CaptionerSettings, SourceSettings
from caption_assets.errors import Unavailable, UsageError
from caption_assets.pipeline.graph import Graph
from caption_assets.pipeline.runner import run_steps
from caption_assets.project import Project
from caption_assets.steps.progress import Failures, Progress
from caption_assets.steps.scan.scan import scan
from caption_assets.steps.workspace import Workspace
from caption_assets.store.edits import save_subset
from caption_assets.store.fingerprints import image_id
from caption_assets.store.store import Store
from caption_assets.tables.build import build_tables
from caption_assets.tables.query import records

_SOURCE = "sample"


@dataclass(frozen=True)
class Sample:
    jpeg: bytes  # resized
    prompts: dict[str, str]  # rendered, by captioner


class Stopwatch(Progress):
    """Passes progress on, and notes how long each task took."""

    def __init__(self, listener: Progress, seconds: dict[str, float] | None = None) -> None:
        self.seconds = {} if seconds is None else seconds  # by task
        self._listener = listener
        self._task, self._began = "", time.monotonic()

    def note(self, text: str) -> None:
        self._listener.note(text)

    def lane(self) -> Progress:
        return Stopwatch(self._listener.lane(), self.seconds)

    def begin(self, task: str, total: int | None = None) -> None:
        self._switch_to(task)
        self._listener.begin(task, total)

    def end(self) -> None:
        self._switch_to("")
        self._listener.end()

    def _switch_to(self, task: str) -> None:
        now = time.monotonic()
        self.seconds[self._task] = self.seconds.get(self._task, 0) + now - self._began
        self._task, self._began = task, now

    def detail(self, text: str) -> None:
        self._listener.detail(text)

    def advance(self, images: int) -> None:
        self._listener.advance(images)


def sample_key(index: int) -> str:
    """Keys sort as the samples do, so that neighbours reach the model side by side."""
    return f"{index:08}.jpg"


@contextlib.contextmanager
def dry_run(
    workspace: Workspace,
    samples: list[Sample],
    progress: Progress,
    steps: Collection[str] = (),
    limits: Mapping[str, int] | None = None,
) -> Iterator[Workspace]:
    """Yields the finished project, on this machine.

    It has the captioners that the samples have prompts for, and of plug-ins' steps only `steps`.
    A captioner named in `limits` gets only so many of the samples.
    """
    config = workspace.config
    captioners = [
        captioner for captioner in config.captioners if captioner.name in samples[0].prompts
    ]
    with tempfile.TemporaryDirectory(prefix="caption-assets-") as name:
        (images := Path(name, "images")).mkdir()
        with (images / "metadata.jsonl").open("w") as rows:
            for index, sample in enumerate(samples):
                (images / sample_key(index)).write_bytes(sample.jpeg)
                prompts = {f"prompt_{name}": text for name, text in sample.prompts.items()}
                print(json.dumps({"file_name": sample_key(index), **prompts}), file=rows)
        scorer = workspace.scorer and _anchored(workspace, workspace.scorer)
        store = Store(str(Path(name, "project", "store")))
        subsets = {
            captioner: save_subset(store, {image_id(_SOURCE, sample_key(i)): "" for i in range(n)})
            for captioner, n in (limits or {}).items()
        }
        changes = {
            "store": "store",
            "shard_size": max(len(samples), 1),
            "sources": [SourceSettings(name=_SOURCE, path=str(images), format="folder")],
            "select": type(config.select)(),
            "resize": config.resize.model_copy(update={"min_side": 0, "max_aspect": 0}),
            "captioners": [
                _prompted(workspace, c, samples, subsets.get(c.name)) for c in captioners
            ],
            "compute": config.compute.model_copy(update={"launcher": "local"}),
            "score": config.score.model_copy(
                update={"enabled": bool(scorer), "model": scorer.model if scorer else "-"}
            ),
            "checks": config.checks.model_copy(update={"stop_on_garbage": False}),
        }
        staged = Workspace(
            Project(Path(name, "project"), config.model_copy(update=changes)), steps=steps
        )
        for real in [*captioners, *filter(None, [workspace.scorer])]:
            if pin := workspace.pinned(real):
                staged.store.pin(workspace.model(real).pin_key(), pin)
        scan(staged, Progress())
        failures, build = Failures(), functools.partial(build_tables, staged, progress)
        for outcome in run_steps(Graph(staged), staged.shards(), progress, build):
            failures.outcome(outcome)
        if stop := next((each for each in failures.failures if each.usage_error), None):
            raise UsageError(f"{stop.label}: {stop.error}")
        quality = records(staged.project, "from quality")
        if failures.failures and any(row["pending"] or not row["ok"] for row in quality):
            raise Unavailable(f"{failures.failures[0].label}: {failures.failures[0].error}")
        yield staged


def _anchored(workspace: Workspace, captioner: CaptionerSettings) -> CaptionerSettings:
    """A folder's path starts at the real project."""
    model = workspace.model(captioner)
    return captioner.model_copy(update={"model": model.name} if model.kind == "folder" else {})


def _prompted(
    workspace: Workspace, captioner: CaptionerSettings, samples: list[Sample], only: str | None
) -> CaptionerSettings:
    prompts = {sample.prompts[captioner.name] for sample in samples}
    # Left as it is where it can be, since Moondream2's mode follows the prompt.
    prompt = (
        captioner.prompt
        if prompts == {captioner.prompt}
        else f"{{metadata.prompt_{captioner.name}}}"
    )
    return _anchored(workspace, captioner).model_copy(update={"prompt": prompt, "only": only})
