"""Takes shards through the stages, in the order of the asset graph."""

import dataclasses
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass

from caption_assets.config.schema import CaptionerSettings, Compute
from caption_assets.steps.generate import Captioning
from caption_assets.steps.inventory import resized_tally, shard_state
from caption_assets.steps.merge import merge_shard
from caption_assets.steps.nodes import resize_on_nodes
from caption_assets.steps.progress import Outcome, Progress, Stage, failure
from caption_assets.steps.resize import resize_shards
from caption_assets.steps.scan.scan import describe_shard
from caption_assets.steps.score import Scoring
from caption_assets.steps.workspace import Workspace
from caption_assets.store.store import Shard, shard_of
from caption_assets.system.hub_retries import announcing_waits
from caption_assets.system.locks import hold

_SCORING: tuple[Stage, ...] = ("embed", "score")


@dataclass(frozen=True, kw_only=True)
class Stages:
    """Those that a run is to do."""

    raw: bool
    resize: bool
    captioners: tuple[CaptionerSettings, ...]
    merge: bool
    automatic: bool = False  # leaves alone the images that have used up their attempts
    score: bool = False  # with the embeddings, which the same workers make


def process(
    workspace: Workspace, shards: list[Shard], wanted: Stages, compute: Compute, progress: Progress
) -> Generator[Outcome, None, None]:
    """An outcome for each selected stage and shard, done earlier or not.

    Shards that a captioner needs are resized even if that is not selected. One shard's failure
    stops no other. A shard that fails on a damaged file goes round once more.
    """
    with (
        hold(workspace.project.run_lock, "another run of this project", progress.note),
        workspace.files.repairing(progress.note),
        announcing_waits(progress.note),
    ):
        workspace.project.unbuilt.touch()
        for shard in shards:
            if not workspace.is_live(shard):
                yield from _empty(shard, wanted)
            elif wanted.raw:
                yield describe_shard(workspace, shard)
        live, again = [shard for shard in shards if workspace.is_live(shard)], set()
        with closing(_stages(workspace, live, wanted, compute, progress)) as outcomes:
            for outcome in outcomes:
                if outcome.error and outcome.shard in map(shard_of, list(workspace.files.damaged)):
                    again.add(outcome.shard)
                else:
                    yield outcome
        if again:
            workspace.files.damaged.clear()
            live = [shard for shard in live if shard.key in again]
            wanted = dataclasses.replace(wanted, resize=True)
            yield from _stages(workspace, live, wanted, compute, progress)


def _stages(
    workspace: Workspace, shards: list[Shard], wanted: Stages, compute: Compute, progress: Progress
) -> Generator[Outcome, None, None]:
    broken: set[str] = set()
    if wanted.resize or wanted.captioners or wanted.score:
        unresized = [shard for shard in shards if resized_tally(workspace, shard) is None]
        if unresized:
            progress.begin("Resizing", sum(shard.live for shard in unresized))
        resize = resize_shards if compute.launcher == "local" else resize_on_nodes
        chosen = shards if wanted.resize else unresized
        with closing(resize(workspace, chosen, compute, progress)) as outcomes:
            for outcome in outcomes:
                if outcome.error:
                    broken.add(outcome.shard)
                yield outcome

    workspace.reload_decisions()  # renamed images are known by their content from here on
    workspace.restore_specs()
    ready = [shard for shard in shards if shard.key not in broken]
    unmerged = {shard.key: shard for shard in shards if wanted.merge}
    scoring = wanted.score and workspace.scorer

    def merging(stage: Generator[Outcome, None, None], last: bool) -> Iterator[Outcome]:
        """A shard is merged as soon as its last stage has landed."""
        with closing(stage):
            for outcome in stage:
                yield outcome
                landed = last and not outcome.error and outcome.stage != "embed"
                if landed and outcome.shard in unmerged:
                    yield merge_shard(workspace, unmerged.pop(outcome.shard), compute)

    for captioner in wanted.captioners:
        for key in sorted(broken):
            yield failure("caption", key, "its images are not resized", captioner.name)
        stage = Captioning(workspace, captioner, compute, progress, automatic=wanted.automatic)
        yield from merging(stage.run(ready), captioner is wanted.captioners[-1] and not scoring)
    if scoring:
        # Where the captioners could not even start, the run should end and say so.
        worthwhile = [
            s for s in ready if not (wanted.captioners and shard_state(workspace, s).untouched)
        ]
        for key in sorted({s.key for s in shards} - {s.key for s in worthwhile}):
            yield from (failure(name, key, "it has no captions") for name in _SCORING)
        yield from merging(Scoring(workspace, compute, progress).run(worthwhile), last=True)
    for shard in unmerged.values():
        yield merge_shard(workspace, shard, compute)


def _empty(shard: Shard, wanted: Stages) -> Iterator[Outcome]:
    """Its images or its source are gone, so nothing is left to do for it."""
    if wanted.raw:
        yield Outcome("raw", shard.key, version="empty")
    if wanted.resize:
        yield Outcome("resize", shard.key, version="empty")
    for captioner in wanted.captioners:
        yield Outcome("caption", shard.key, captioner.name, version="empty")
    if wanted.score:
        yield from (Outcome(name, shard.key, version="empty") for name in _SCORING)
    if wanted.merge:
        yield Outcome("merge", shard.key, version="empty")
