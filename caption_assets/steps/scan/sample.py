"""A seeded sample of the sources' images, drawn with no scan being stored."""

import dataclasses
import heapq
import itertools
import random
from collections.abc import Callable, Iterator
from typing import NamedTuple

from caption_assets.errors import UsageError
from caption_assets.sources.base import Findings, Member
from caption_assets.steps.resize_pool import resize_all
from caption_assets.steps.resize_rows import Row
from caption_assets.steps.scan.selection import ContainerSample
from caption_assets.steps.workspace import Workspace

Drawn = tuple[str, Member, Row]  # its source, and its resized row


class _Candidate(NamedTuple):
    rank: float  # the lowest is drawn first
    place: tuple[int, int]  # in its source
    source: str
    member: Member


def draw(
    workspace: Workspace, count: int, seed: int = 0, note: Callable[[str], None] = lambda _: None
) -> Iterator[Drawn]:
    """Up to `count` readable images from all over the sources, with their labels' names.

    Of remote containers only a few are opened, and `note` hears how many.
    """
    samples: dict[str, ContainerSample] = {}
    most = 4 * count + 1000  # with spares for those that turn out to be unreadable

    def listed() -> Iterator[tuple[str, Member]]:
        for name in workspace.sources:
            scan = workspace.open(name).scan(Findings())
            if sample := ContainerSample.of(name, scan, seed):
                samples[name] = sample
            else:
                yield from ((name, member) for member in scan)

    def candidates_of(name: str) -> Iterator[_Candidate]:
        picks = (pick for pick in samples[name].draw() if not pick.member.error)
        return (_Candidate(pick.rank, pick.place, name, pick.member) for pick in picks)

    rng, sources = random.Random(seed), list(workspace.sources)
    candidates = (
        _Candidate(rng.random(), (0, index), name, member)
        for index, (name, member) in enumerate(listed())
        if not member.error
    )
    best = heapq.nsmallest(most, candidates)
    order = itertools.islice(
        heapq.merge(best, *map(candidates_of, samples), key=lambda x: x.rank), most
    )
    wanted = count
    while chosen := list(itertools.islice(order, wanted)):
        for sample in samples.values():
            sample.finish()
        # In the source's own order, which is the only fast one for a container.
        chosen.sort(key=lambda each: (sources.index(each.source), each.place))
        for name, group in itertools.groupby(chosen, lambda each: each.source):
            members, names = [each.member for each in group], workspace.labels[name]
            reads = workspace.open(name).read((m.locator, m.signature) for m in members)
            rows = resize_all(reads, len(members), workspace.config.resize)
            for member, row in zip(members, rows, strict=True):
                if row["status"] == "ok":
                    wanted -= 1
                    label = member.label and names.get(member.label, member.label)
                    yield name, dataclasses.replace(member, label=label), row
    for name, sample in samples.items():
        if wanted == count:
            sample.finish()  # which may know the cause
        if sample.unopened:
            note(f"{name}: {sample.describe()}. The sample comes from those that were listed.")
    if wanted == count:
        raise UsageError("There is no readable image to draw. Give a folder of photos.")


def prompt_values(member: Member) -> dict[str, str | None]:
    return {name: getattr(member, name) for name in ("label", "source_text", "metadata")}
