"""Runs a sample through the real workers, in a project that is thrown away."""

import contextlib
import json
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from caption_assets.config.schema import CaptionerSettings, SourceSettings
from caption_assets.errors import Unavailable, UsageError
from caption_assets.pipeline.runner import Stages, process
from caption_assets.project import Project
from caption_assets.steps.progress import Progress
from caption_assets.steps.scan.scan import scan
from caption_assets.steps.workspace import Workspace
from caption_assets.tables.build import build_tables


@dataclass(frozen=True)
class Take:
    jpeg: bytes  # resized
    prompts: dict[str, str]  # rendered, by captioner


class Stopwatch(Progress):
    """Passes progress on, and notes how long each task took."""

    def __init__(self, listener: Progress) -> None:
        self.seconds: dict[str, float] = {}
        self._listener = listener
        self._task, self._began = "", time.monotonic()

    def note(self, text: str) -> None:
        self._listener.note(text)

    def begin(self, task: str, total: int | None = None) -> None:
        now = time.monotonic()
        self.seconds[self._task] = self.seconds.get(self._task, 0) + now - self._began
        self._task, self._began = task, now
        self._listener.begin(task, total)

    def detail(self, text: str) -> None:
        self._listener.detail(text)

    def advance(self, images: int) -> None:
        self._listener.advance(images)


@contextlib.contextmanager
def rehearse(workspace: Workspace, takes: list[Take], progress: Progress) -> Iterator[Workspace]:
    """Yields the finished project, on this machine. An image's key is `<its index>.jpg`."""
    config = workspace.config
    captioners = [
        captioner for captioner in config.captioners if captioner.name in takes[0].prompts
    ]
    with tempfile.TemporaryDirectory(prefix="caption-assets-") as name:
        (images := Path(name, "images")).mkdir()
        with (images / "metadata.jsonl").open("w") as rows:
            for index, take in enumerate(takes):
                (images / f"{index}.jpg").write_bytes(take.jpeg)
                prompts = {f"prompt_{name}": text for name, text in take.prompts.items()}
                print(json.dumps({"file_name": f"{index}.jpg", **prompts}), file=rows)
        scorer = workspace.scorer and _anchored(workspace, workspace.scorer)
        changes = {
            "store": "store",
            "shard_size": max(len(takes), 1),
            "sources": [SourceSettings(name="sample", path=str(images), format="folder")],
            "select": type(config.select)(),
            "resize": config.resize.model_copy(update={"min_side": 0, "max_aspect": 0}),
            "captioners": [_prompted(workspace, captioner, takes) for captioner in captioners],
            "compute": config.compute.model_copy(update={"launcher": "local"}),
            "score": config.score.model_copy(
                update={"enabled": bool(scorer), "model": scorer.model if scorer else "-"}
            ),
            "checks": config.checks.model_copy(update={"stop_on_garbage": False}),
        }
        staged = Workspace(Project(Path(name, "project"), config.model_copy(update=changes)))
        for real in [*captioners, *filter(None, [workspace.scorer])]:
            if pin := workspace.pinned(real):
                staged.store.pin(workspace.model(real).pin_key(), pin)
        scan(staged, Progress())
        everything = Stages(
            raw=False,
            resize=True,
            captioners=tuple(staged.config.captioners),
            score=True,
            merge=True,
        )
        outcomes = list(
            process(staged, staged.shards(), everything, staged.config.compute, progress)
        )
        quality = build_tables(staged, progress)
        failures = [outcome for outcome in outcomes if outcome.error]
        if stop := next((o for o in failures if o.usage_error), None):
            raise UsageError(f"{stop.captioner or stop.stage}: {stop.error}")
        if failures and any(row["pending"] or not row["ok"] for row in quality):
            raise Unavailable(f"{failures[0].captioner or failures[0].stage}: {failures[0].error}")
        yield staged


def _anchored(workspace: Workspace, captioner: CaptionerSettings) -> CaptionerSettings:
    """A folder's path starts at the real project."""
    model = workspace.model(captioner)
    return captioner.model_copy(update={"model": model.name} if model.kind == "folder" else {})


def _prompted(
    workspace: Workspace, captioner: CaptionerSettings, takes: list[Take]
) -> CaptionerSettings:
    prompts = {take.prompts[captioner.name] for take in takes}
    # Left as it is where it can be, since Moondream2's mode follows the prompt.
    prompt = (
        captioner.prompt
        if prompts == {captioner.prompt}
        else f"{{metadata.prompt_{captioner.name}}}"
    )
    return _anchored(workspace, captioner).model_copy(update={"prompt": prompt, "only": None})
