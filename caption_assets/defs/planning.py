"""Which ranges of shards to launch. The store says what is missing; Dagster, what is in flight."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

import dagster as dg
from dagster._core.execution.backfill import BulkActionsFilter, BulkActionStatus, PartitionBackfill

from caption_assets.defs.instance import UNFINISHED
from caption_assets.defs.specs import OWN, Names
from caption_assets.pipeline.graph import Graph, is_done
from caption_assets.steps.base import Step
from caption_assets.steps.embed import Embed
from caption_assets.steps.filter import Filter
from caption_assets.steps.generate import Generate
from caption_assets.steps.resize import Resize
from caption_assets.steps.verify import Verify

# Reporting a finished shard again takes about 0.2 s; loading a model again takes 10 s or more.
MAX_GAP = 50
_RANGE_TAGS = ("dagster/asset_partition_range_start", "dagster/asset_partition_range_end")


def range_tags(first: str, last: str) -> dict[str, str]:
    return dict(zip(_RANGE_TAGS, (first, last), strict=True))


def ranges(
    keys: list[str],
    wanted: Iterable[str],
    max_gap: int = MAX_GAP,
    *,
    avoid: Collection[str] = (),
    most: int | None = None,
) -> list[tuple[str, str]]:
    """Ranges of `keys` that cover `wanted`, bridging gaps of up to `max_gap` others.

    None holds a key of `avoid`, or more than `most` keys.
    """
    position = {key: index for index, key in enumerate(keys)}
    spans: list[list[int]] = []
    for index in sorted(position[key] for key in wanted if key not in avoid):
        if (
            spans
            and index - spans[-1][1] <= max_gap + 1
            and index - spans[-1][0] < (most or len(keys))
            and not any(key in avoid for key in keys[spans[-1][1] : index])
        ):
            spans[-1][1] = index
        else:
            spans.append([index, index])
    return [(keys[first], keys[last]) for first, last in spans]


def unfinished(graph: Graph, *, automatic: bool = False) -> set[str]:
    """Shards with work left. An `automatic` run leaves those that have used up their attempts."""
    return {
        shard.key
        for shard, states in graph.survey(graph.workspace.store.shards()).items()
        if not is_done(states) and not (automatic and graph.attempts_exhausted(states))
    }


@dataclass(frozen=True)
class Batch:
    """Shards that need the same assets."""

    shards: set[str]
    assets: list[dg.AssetKey] | None = None  # None is all
    avoid: Collection[str] = ()  # shards on which these assets would fail


def prepare_batches(graph: Graph, embed: bool) -> list[Batch]:
    """What is left of resizing and filtering, with the steps that those need."""
    names = {Resize.name, Filter.name, *([Embed.name] if embed else [])}
    last = [step for step in graph if step.name in names]
    steps = [step for step in graph if any(step in (each, *each.ancestors) for each in last)]
    wanted = {
        shard.key
        for shard, states in graph.survey(graph.workspace.store.shards()).items()
        if not all(states[step.name].done for step in steps)
    }
    return [Batch(wanted, _assets(steps))]


def caption_batches(graph: Graph, captioner: str | None) -> list[Batch]:
    """What is left of everything, or of one captioner's work."""
    if not captioner:
        return [Batch(unfinished(graph))]
    step = graph[f"captions/{captioner}"]
    survey = {shard.key: states for shard, states in graph.survey().items()}
    wanted = {key for key, states in survey.items() if not states[step.name].done}
    # Until the other captioners are done with a shard, it can be neither scored nor merged.
    others = [each for each in graph if isinstance(each, Generate) and each is not step]
    incomplete = {k for k, states in survey.items() if not all(states[s.name].done for s in others)}
    own = [each for each in graph if isinstance(each, Verify) and each.of == captioner]
    later = [each for each in graph if each not in (*step.ancestors, *others)]
    return [
        Batch(wanted & incomplete, _assets([step, *own])),
        Batch(wanted - incomplete, _assets(later), avoid=incomplete),
    ]


def _assets(steps: list[Step]) -> list[dg.AssetKey]:
    return [OWN.asset(step.name) for step in steps]


def in_flight(
    instance: dg.DagsterInstance, names: Names, keys: list[str], but: str | None = None
) -> set[str]:
    """The shards of queued and running runs, `but` for the run with this id."""
    busy = set()
    for run in instance.get_runs(dg.RunsFilter(statuses=UNFINISHED)):
        if run.run_id == but or not _is_ours(run, names):  # another project's have the same keys
            continue
        first, last = (run.tags.get(tag, run.tags.get("dagster/partition")) for tag in _RANGE_TAGS)
        if first in keys and last in keys:
            busy.update(keys[keys.index(first) : keys.index(last) + 1])
    return busy


def backfilling(instance: dg.DagsterInstance, names: Names) -> bool:
    running = instance.get_backfills(BulkActionsFilter(statuses=[BulkActionStatus.REQUESTED]))
    return any(_is_ours(backfill, names) for backfill in running)


def _is_ours(work: dg.DagsterRun | PartitionBackfill, names: Names) -> bool:
    selected = {key.path[0] for key in work.asset_selection or ()}
    return not names.prefix or work.job_name == names.of("caption") or names.prefix in selected
