"""Takes shards through the stages, in the order of the asset graph."""

from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass

from caption_assets.config.schema import Captioner, Compute
from caption_assets.launch.locks import hold
from caption_assets.stages.caption import Captioning
from caption_assets.stages.inventory import resized_tally
from caption_assets.stages.merge import merge_shard
from caption_assets.stages.progress import Outcome, Progress, failure
from caption_assets.stages.recipe import Recipe
from caption_assets.stages.resize import resize_shards
from caption_assets.stages.scan import describe_shard
from caption_assets.store.store import Shard


@dataclass(frozen=True)
class Selection:
    raw: bool
    resize: bool
    captioners: tuple[Captioner, ...]
    merge: bool


def process(
    recipe: Recipe, shards: list[Shard], selection: Selection, compute: Compute, progress: Progress
) -> Generator[Outcome, None, None]:
    """One outcome for each selected stage and shard, done earlier or not.

    Shards that a captioner needs are resized even if that is not selected. One shard's failure
    stops no other.
    """
    with hold(recipe.project.scratch / "run.lock", "another run of this project", progress.note):
        live = [shard for shard in shards if recipe.is_live(shard)]
        for shard in shards:
            if not recipe.is_live(shard):
                yield from _empty(shard, selection)
            elif selection.raw:
                yield _raw(recipe, shard)

        unresized = {shard.key: shard for shard in live if resized_tally(recipe, shard) is None}
        broken: list[str] = []
        if selection.resize or selection.captioners:
            if unresized:
                progress.begin("Resizing", sum(shard.live for shard in unresized.values()))
            chosen = live if selection.resize else unresized.values()
            with closing(resize_shards(recipe, chosen, compute.max_attempts, progress)) as outcomes:
                for outcome in outcomes:
                    if outcome.error:
                        broken.append(outcome.shard)
                    yield outcome

        ready = {shard.key: shard for shard in live if shard.key not in broken}
        unmerged = {shard.key: shard for shard in live if selection.merge}
        for captioner in selection.captioners:
            for key in broken:
                yield failure("caption", key, "its images are not resized", captioner.name)
            for outcome in Captioning(recipe, captioner, compute, progress).run([*ready.values()]):
                yield outcome
                if captioner is selection.captioners[-1] and outcome.shard in unmerged:
                    yield merge_shard(recipe, unmerged.pop(outcome.shard))
        for shard in unmerged.values():
            yield merge_shard(recipe, shard)


def _raw(recipe: Recipe, shard: Shard) -> Outcome:
    try:
        return describe_shard(recipe, shard)
    except OSError as error:
        return failure("raw", shard.key, error)


def _empty(shard: Shard, selection: Selection) -> Iterator[Outcome]:
    """Its images or its source are gone, so nothing is left to do for it."""
    if selection.raw:
        yield Outcome("raw", shard.key, version="empty")
    if selection.resize:
        yield Outcome("resize", shard.key, version="empty")
    for captioner in selection.captioners:
        yield Outcome("caption", shard.key, captioner.name, version="empty")
    if selection.merge:
        yield Outcome("merge", shard.key, version="empty")
