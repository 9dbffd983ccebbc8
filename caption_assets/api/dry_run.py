"""Runs a sample through the real steps and workers, in a project that is thrown away."""

import contextlib
import dataclasses
import functools
import tempfile
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from caption_assets.config.schema import (
    MAIN,
    SOURCE_TEXT,
    VERIFIER_KEYS,
    CaptionerSettings,
    Config,
    Select,
    Variant,
    verifier_of,
)
from caption_assets.errors import Unavailable, UsageError
from caption_assets.pipeline.graph import Graph
from caption_assets.pipeline.runner import run_steps
from caption_assets.project import Project
from caption_assets.sources.base import printable
from caption_assets.steps.progress import Failures, Progress
from caption_assets.steps.requests import RequestStep
from caption_assets.steps.resize import write_resized
from caption_assets.steps.scan.sample import Drawn
from caption_assets.steps.workspace import Workspace
from caption_assets.store import schemas
from caption_assets.store.edits import save_subset
from caption_assets.store.fingerprints import image_id
from caption_assets.store.store import Shard, Store, shard_file, shard_key
from caption_assets.tables.build import build_tables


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


def drawn_id(drawn: Drawn) -> str:
    """As in the real project."""
    source, member, _ = drawn
    return image_id(source, member.key)


@contextlib.contextmanager
def dry_run(
    workspace: Workspace,
    sample: Sequence[Drawn],
    captioners: Sequence[CaptionerSettings],
    progress: Progress,
    steps: Collection[str] = (),
    limits: Mapping[str, int] | None = None,
    *,
    is_trial: bool = False,
) -> Iterator[Graph]:
    """Yields the finished project, on this machine. Its images have all their real columns.

    Of plug-ins' steps it has only `steps`. A captioner in `limits` gets only so many of the images.
    """
    with tempfile.TemporaryDirectory(prefix="caption-assets-") as name:
        store = Store(str(Path(name, "store")))
        store.create()
        subsets = {
            captioner: save_subset(store, dict.fromkeys(map(drawn_id, sample[:count]), ""))
            for captioner, count in (limits or {}).items()
        }
        limited = [c.model_copy(update={"only": subsets.get(c.name)}) for c in captioners]
        staged = Workspace(Project(Path(name), _staged_config(workspace, limited)), steps=steps)
        staged.is_trial = is_trial
        for real in [*captioners, *workspace.verifiers.values(), *filter(None, [workspace.scorer])]:
            if pin := workspace.pinned(real):
                staged.store.pin(workspace.model(real).pin_key(), pin)
        graph, failures = Graph(staged), Failures()
        _store_sample(staged, sample)
        build = functools.partial(build_tables, staged, progress)
        for outcome in run_steps(graph, staged.shards(), progress, build):
            failures.outcome(outcome)
        _require_results(graph, failures)
        yield graph


def _staged_config(workspace: Workspace, captioners: Sequence[CaptionerSettings]) -> Config:
    """The project's, with no path that starts at its folder."""
    config, scorer = workspace.config, workspace.scorer and _anchored(workspace, workspace.scorer)
    in_use = {MAIN, *(captioner.competes_in for captioner in captioners)}
    changes = {
        "store": "store",
        "sources": [s.model_copy(update={"labels": None}) for s in config.sources],  # named already
        "select": Select(),
        "captioners": [_anchored(workspace, captioner) for captioner in captioners],
        "source_text": config.source_text.model_copy(
            update={"verify_with": verifier_keys(workspace, workspace.verifiers.get(SOURCE_TEXT))}
        ),
        "variants": {
            name: _with_tokenizer(workspace.project, rules)
            for name, rules in config.variants.items()
            if name in in_use
        },
        "compute": config.compute.model_copy(update={"launcher": "local"}),
        "score": config.score.model_copy(
            update={"enabled": bool(scorer), "model": scorer.model if scorer else "-"}
        ),
        "checks": config.checks.model_copy(update={"stop_on_garbage": False}),
    }
    return config.model_copy(update=changes)


def _anchored(workspace: Workspace, captioner: CaptionerSettings) -> CaptionerSettings:
    model, other = workspace.model(captioner), captioner.verify_with
    verifier = None if other is None else verifier_of(captioner.name, other, None)
    return captioner.model_copy(
        update={
            "model": model.name if model.kind == "folder" else captioner.model,
            "schema": workspace.answer_schema(captioner),
            "verify_with": verifier_keys(workspace, verifier),
        }
    )


def verifier_keys(
    workspace: Workspace, verifier: CaptionerSettings | None
) -> dict[str, Any] | None:
    """The `verify_with` that names this verifier from any folder."""
    if verifier is None:
        return None
    return _anchored(workspace, verifier).model_dump(include=set(VERIFIER_KEYS))


def _with_tokenizer(project: Project, rules: Variant) -> Variant:
    path = project.locate(rules.tokenizer)
    is_local = rules.tokenizer != Variant().tokenizer and Path(path).exists()
    return rules.model_copy(update={"tokenizer": path}) if is_local else rules


def _store_sample(staged: Workspace, sample: Sequence[Drawn]) -> None:
    """As a scan and a resize would, with one shard for each source."""
    shards: list[Shard] = []
    for source in dict.fromkeys(source for source, _, _ in sample):
        own = {drawn_id(each): each for each in sample if each[0] == source}
        shards.append(shard := Shard(shard_key(len(shards)), source, len(own)))
        members = [
            dataclasses.asdict(member) | {"image_id": id, "key": printable(member.key)}
            for id, (_, member, _) in own.items()
        ]
        table = pa.Table.from_pylist(members, schemas.SHARD)
        staged.files.write_table(shard_file(shard.key), table, {"source": source, "container": ""})
        write_resized(staged, shard, (row | {"image_id": id} for id, (_, _, row) in own.items()))
    staged.store.commit_scan(shards, {}, {"dropped": [], "sources": {}})


def _require_results(graph: Graph, failures: Failures) -> None:
    """A few failed images are results too. A model that stopped, or failed them all, is not."""
    if not (failed := sorted(failures.failures, key=lambda each: each.knock_on)):
        return
    if stop := next((each for each in failed if each.usage_error), None):
        raise UsageError(f"{stop.label}: {stop.error}")
    survey = graph.survey().values()
    for step in graph:
        states = [each[step.name] for each in survey] if isinstance(step, RequestStep) else []
        all_failed = any(s.failed for s in states) and not any(s.ok for s in states)
        if all_failed or any(s.pending > s.waiting for s in states):
            cause = next((f for f in failed if f.step == step.name and not f.knock_on), failed[0])
            raise Unavailable(f"{cause.label}: {cause.error}")
