"""What the store holds of each stage for a shard, under today's config. Writes nothing."""

import contextlib
import dataclasses
from dataclasses import dataclass

from caption_assets.config.schema import CaptionerSettings
from caption_assets.steps.fold import fold_shard
from caption_assets.steps.inventory import ShardState, shard_state, split_skipped, usable_ids
from caption_assets.steps.merge import merge_shard
from caption_assets.steps.progress import Outcome, Stage, failure
from caption_assets.steps.resize import describe_resized
from caption_assets.steps.scan.scan import describe_shard
from caption_assets.steps.workspace import Workspace
from caption_assets.store.parquet import tuples
from caption_assets.store.store import Shard, merged_file, shard_file

Step = tuple[Stage, str | None]  # with the captioner's name, for "caption"


@dataclass(frozen=True)
class Result:
    version: str  # differs when the stored rows do
    done: bool = True  # false if some of its images failed


EMPTY = Result("empty")  # of a shard whose images are all gone


def steps(workspace: Workspace) -> list[Step]:
    """In the order of the asset graph."""
    captioning: list[Step] = [("caption", c.name) for c in workspace.config.captioners]
    scoring: list[Step] = [("embed", None), ("score", None)] if workspace.scorer else []
    return [("raw", None), ("resize", None), *captioning, *scoring, ("merge", None)]


def results(
    workspace: Workspace, shard: Shard, state: ShardState | None = None
) -> dict[Step, Result]:
    """A step that is still to be done is left out, unless it has failed images to show."""
    if not workspace.is_live(shard):
        emptied = dict.fromkeys(steps(workspace), EMPTY)
        if workspace.files.exists(merged_file(shard.key)):  # it still has the images' rows
            del emptied["merge", None]
        return emptied
    state = state or shard_state(workspace, shard)
    found: dict[Step, Result] = {("raw", None): Result(f"{shard.key}-{len(shard.retired)}")}
    if state.resized is None:
        return found
    found["resize", None] = Result(state.resized.version)
    for name, tally in state.captions.items():
        if tally.done or tally.bad:
            found["caption", name] = Result(tally.version, tally.done)
    if state.scores and (scores := workspace.scores(shard)):
        with contextlib.suppress(OSError):  # what cannot be read counts as not done
            footer = scores.footer()
            if footer and not footer["failed"]:  # new captions need no new embeddings
                found["embed", None] = Result(f"{scores.fingerprint}-{state.resized.version}")
        if not state.lack:
            found["score", None] = Result(state.scores.version)
    tallies = state.captions.values()
    tried_all = any(t.bad for t in tallies) and not any(t.pending for t in tallies)
    if state.merged and (state.done or tried_all):
        found["merge", None] = Result(state.merge_inputs, state.done)
    return found


def describe(workspace: Workspace, shard: Shard, step: Step, result: Result) -> Outcome:
    """The outcome that a run would report for one of the shard's `results`."""
    stage, name = step
    bare = Outcome(stage, shard.key, name, version=result.version)
    if result == EMPTY:
        return bare
    if not result.done:
        return failure(stage, shard.key, "some of its images failed", name)
    if stage == "raw":
        return describe_shard(workspace, shard)
    if stage == "resize":
        return describe_resized(workspace, shard)
    if stage == "merge":
        return merge_shard(
            workspace, shard, workspace.config.compute
        )  # current, so it is only read
    if stage == "caption":
        [captioner] = [c for c in workspace.config.captioners if c.name == name]
        captions = workspace.captions(captioner, shard)
        # A redo has no file in a shard that holds none of its images.
        return fold_shard(workspace, captioner, shard) if captions and captions.footer() else bare
    scores = workspace.scores(shard)
    return dataclasses.replace(bare, rows=((scores and scores.footer()) or {}).get("ok", 0))


def failed_images(
    workspace: Workspace, captioner: CaptionerSettings, shard: Shard
) -> dict[str, str]:
    """The error of each image that this captioner failed on, by the image's key."""
    captions = workspace.captions(captioner, shard)
    try:
        rows = captions.read().rows if captions else {}
        ids, _ = split_skipped(workspace, shard, usable_ids(workspace, shard, captioner), rows)
        keys = dict(tuples(workspace.files.read_table(shard_file(shard.key), ["image_id", "key"])))
    except OSError:  # the stage that makes the file reports that
        return {}
    return {keys[id]: rows[id]["error"] for id in ids if id in rows and rows[id]["status"] != "ok"}
