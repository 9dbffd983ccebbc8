"""What is done, what the next run would do, and why."""

import contextlib
from dataclasses import dataclass, field

from caption_assets.config.schema import CaptionerSettings
from caption_assets.errors import UsageError
from caption_assets.steps.inventory import ShardState, shard_states
from caption_assets.steps.scan.changes import QUICK_SCAN_IMAGES, check, compare
from caption_assets.steps.workspace import Workspace
from caption_assets.store.store import merged_file
from caption_assets.tables.build import tables_are_current


@dataclass
class Status:
    images: dict[str, int]
    shards: int
    captioners: dict[str, dict[str, int | str | None]]
    sources: dict[str, dict[str, int]] = field(default_factory=dict)  # empty if not scanned
    next_run: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # on sources that were listed only in part


def status(workspace: Workspace, scan: bool | None = None) -> Status:
    states = shard_states(workspace, workspace.shards())
    found = sum(state.shard.live for state in states)
    ok = sum(state.resized.ok for state in states if state.resized)
    rejected = sum(state.resized.bad for state in states if state.resized)
    images = {"found": found, "ok": ok, "rejected": rejected, "pending": found - ok - rejected}
    result = Status(images, len(states), {})

    if found <= QUICK_SCAN_IMAGES if scan is None else scan:
        _look_at_sources(workspace, result)
    if images["pending"]:
        result.next_run.append(f"resize {images['pending']:,} images")
    for captioner in workspace.config.captioners:
        tallies = [state.captions[captioner.name] for state in states]
        failed, pending = sum(t.bad for t in tallies), sum(t.pending for t in tallies)
        result.captioners[captioner.name] = {
            "model": captioner.model,
            "version": workspace.version(captioner),
            "ok": sum(tally.ok for tally in tallies),
            "failed": failed,
            "pending": pending,
        }
        if pending:
            why = _why(workspace, captioner, states)
            result.next_run.append(f"caption {pending:,} images with {captioner.name}: {why}")
        if failed:
            result.next_run.append(f"retry {failed:,} images that failed with {captioner.name}")
    if unscored := sum(
        state.shard.live for state in states if state.scores and not state.scores.done
    ):
        result.next_run.append(f"score the new texts of {unscored:,} images")
    result.next_run += [f"rebuild: {why}" for why in workspace.files.damaged.values()]
    stale = sum(not state.done for state in states)
    if stale and not result.next_run:
        result.next_run.append(f"merge {stale:,} shards again, with no model work")
    if not result.next_run and not tables_are_current(workspace):
        result.next_run.append("build the tables")
    return result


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


def _why(workspace: Workspace, captioner: CaptionerSettings, states: list[ShardState]) -> str:
    """Compares today's settings with those of the captions that were merged last."""
    shard = next(state.shard for state in states if state.captions[captioner.name].pending)
    old = None
    with contextlib.suppress(OSError):
        footer = workspace.files.footer(merged_file(shard.key)) or {}
        if earlier := footer.get("fingerprints", {}).get(captioner.name):
            old = workspace.store.spec("captions", earlier)
    new = workspace.spec(captioner, shard.source)
    if old and new is None:
        return "the model changed"
    if old and new and old != new:
        keys = sorted(key for key in old | new if old.get(key) != new.get(key) and key != "pixels")
        return f"{' and '.join(keys)} changed"
    return "they have no caption yet"
