"""What is done, what the next run would do, and why."""

from collections.abc import Collection
from dataclasses import dataclass, field

from caption_assets.api.results import Readable, SkipReason
from caption_assets.api.skipped import count_skipped
from caption_assets.errors import UsageError
from caption_assets.pipeline.graph import Graph, is_done, of_step
from caption_assets.steps.base import StepState
from caption_assets.steps.generate import Generate
from caption_assets.steps.resize import Resize
from caption_assets.steps.scan.changes import QUICK_SCAN_IMAGES, check, compare
from caption_assets.steps.workspace import Workspace
from caption_assets.tables.build import tables_are_current


@dataclass
class Status(Readable):
    images: dict[str, int]
    shards: int
    captioners: dict[str, dict[str, int | str | None]]
    sources: dict[str, dict[str, int]] = field(default_factory=dict)  # empty if not scanned
    next_run: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # on sources that were listed only in part
    steps: dict[str, dict[str, int]] = field(default_factory=dict)  # shards `done` and `left`
    skipped: dict[str, int] = field(default_factory=dict)  # of the ok images: filter and excluded
    skip_reasons: list[SkipReason] = field(default_factory=list)


def status(workspace: Workspace, scan: bool | None = None) -> Status:
    graph = Graph(workspace)
    survey = graph.survey()
    resized = _counts(of_step(survey, graph[Resize.name]).values(), "ok", "rejected", "pending")
    found = sum(shard.live for shard in survey)
    result = Status({"found": found, **resized}, len(survey), {})
    skipped = count_skipped(graph, survey)
    result.skipped, result.skip_reasons = skipped.counts, skipped.reasons

    if found <= QUICK_SCAN_IMAGES if scan is None else scan:
        _look_at_sources(workspace, result)
    for step in graph:
        states = of_step(survey, step)
        done = sum(state.done for state in states.values())
        result.steps[step.name] = {"done": done, "left": len(states) - done}
        result.next_run += step.next_run(states)
        if isinstance(step, Generate):
            result.captioners[step.captioner.name] = {
                "model": step.captioner.model,
                "version": workspace.version(step.captioner),
                **_counts(states.values(), "ok", "failed", "pending"),
            }
    result.next_run += [f"rebuild: {why}" for why in workspace.files.damaged.values()]
    stale = sum(not is_done(states) for states in survey.values())
    if stale and not result.next_run:
        result.next_run.append(f"merge {stale:,} shards again, with no model work")
    if not result.next_run and not tables_are_current(workspace):
        result.next_run.append("build the tables")
    return result


def _counts(states: Collection[StepState], *fields: str) -> dict[str, int]:
    return {name: sum(getattr(state, name) for state in states) for name in fields}


def _look_at_sources(workspace: Workspace, result: Status) -> None:
    try:
        found = compare(workspace)
        result.sources = {changes.source: changes.counts() for changes in found}
        for changes in found:
            check(workspace, changes, allow_removals=False)
    except UsageError as error:
        result.next_run.append(f"stop: {error}")
        return
    for changes in found:
        name = changes.source
        if changes.partial:
            result.notes.append(f"{name}: {changes.partial.describe()}.")
        if changes.incoming:
            result.next_run.append(
                f"take {changes.new:,} new and {changes.changed:,} changed images from {name}"
            )
        if changes.removed:
            result.next_run.append(f"drop {changes.removed:,} images that are gone from {name}")
        if left := sum(map(len, changes.retired.values())) - changes.changed - changes.removed:
            result.next_run.append(f"drop {left:,} images of {name} that have left the sample")
