"""How many images each condition of the filter drops and edits exclude, with examples."""

import heapq
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from caption_assets.api.results import SkipReason
from caption_assets.pipeline.graph import Graph
from caption_assets.steps.base import States
from caption_assets.steps.filter import Filter
from caption_assets.store.parquet import tuples
from caption_assets.store.store import Shard, shard_file

_MOST_EXAMPLES = 8  # for the report
_LISTED_EXAMPLES = 3


class Example(NamedTuple):
    image_id: str  # first, so that the least are an even sample
    key: str
    shard: str


@dataclass
class Tally:
    condition: str | None  # None for exclusions
    images: int = 0
    nulls: int = 0
    examples: list[Example] = field(default_factory=list)

    def add(self, shard: Shard, images: pa.Table) -> None:
        """`images` has the `image_id` and `key` of those that are skipped for this reason."""
        self.images += len(images)
        least = images.select(["image_id", "key"]).sort_by("image_id")[:_MOST_EXAMPLES]
        found = [Example(id, key, shard.key) for id, key in tuples(least)]
        self.examples = heapq.nsmallest(_MOST_EXAMPLES, self.examples + found)


@dataclass
class Skipped:
    counts: dict[str, int]  # by the value of `images.skipped`
    tallies: list[Tally]  # an image that fails two conditions is in both

    @property
    def reasons(self) -> list[SkipReason]:
        return [
            SkipReason(
                condition=tally.condition,
                images=tally.images,
                nulls=tally.nulls,
                examples=sorted(each.key for each in tally.examples[:_LISTED_EXAMPLES]),
            )
            for tally in self.tallies
        ]


def count_skipped(graph: Graph, survey: Mapping[Shard, States] | None = None) -> Skipped:
    """Of the shards that today's filter is through with. An excluded image counts only as that."""
    step, excluded = graph.filter, Tally(None)
    conditions, dropped = [Tally(part) for part in (step.parts if step else ())], 0
    filtered = dict(_filtered_shards(step, survey)) if step else {}
    for shard in graph.workspace.shards() if survey is None else survey:
        with suppress(OSError):  # a damaged file, which the next run makes again
            ids = pa.array(list(graph.workspace.decisions.excluded(shard)), pa.string())
            is_excluded = pc.field("image_id").isin(ids)
            if len(ids):
                members = graph.workspace.files.read_table(
                    shard_file(shard.key), ["image_id", "key"]
                )
                excluded.add(shard, members.filter(is_excluded))
            if step and filtered.get(shard.key):
                verdicts = step.verdicts(shard).filter(~is_excluded)
                dropped += len(verdicts)
                for tally, holds in zip(conditions, verdicts.columns[2:], strict=True):
                    tally.add(shard, verdicts.filter(pc.invert(holds.fill_null(False))))
                    tally.nulls += holds.null_count
    tallies = [*(conditions if filtered else ()), *([excluded] if excluded.images else ())]
    return Skipped({"filter": dropped, "excluded": excluded.images}, tallies)


def _filtered_shards(
    step: Filter, survey: Mapping[Shard, States] | None
) -> Iterator[tuple[str, int]]:
    """The key of each, and how many images it drops."""
    if survey is None:
        survey = {shard: step.states(shard) for shard in step.workspace.shards()}
    for shard, states in survey.items():
        if states[step.name].current:
            yield shard.key, states[step.name].rejected
