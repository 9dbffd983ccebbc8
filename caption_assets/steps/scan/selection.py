"""Draws the sample that `limit` asks for."""

import hashlib
import heapq
import itertools
import math
import statistics
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from caption_assets.config.schema import Select
from caption_assets.sources.base import Member
from caption_assets.sources.packed import PackedFiles
from caption_assets.sources.tree import Entry
from caption_assets.steps.scan.diff import Diff
from caption_assets.store.fingerprints import image_id

_SPREAD = 4  # a sample spans one more container each time that it grows so many times


def choose(diff: Diff, settings: Select, samples: Iterable["ContainerSample"] = ()) -> None:
    """Draws the sample from the images that `diff` has, and from the `samples`' containers.

    All images get one seeded order, and the sample is its start, so a larger limit only adds.
    Stratified, the labels take turns.
    """
    count, picked = min(settings.limit, diff.rank(settings.stratify)), []
    # There are no samples to merge with a stratified order, which needs every label.
    if draws := [((pick.rank, pick.id) for pick in sample.draw()) for sample in samples]:
        order = heapq.merge(((lot / 2**64, "") for lot in diff.ranked_lots()), *draws)
        count = 0
        for _, id in itertools.islice(order, settings.limit):
            if id:
                picked.append(id)
            else:
                count += 1
    diff.choose(count, picked)


def lot_of(seed: int, name: str) -> int:
    """A name's place in the seeded order, from 0 to 2**64."""
    text = f"{seed} {name}".encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest())


class Pick(NamedTuple):
    rank: float
    place: tuple[int, int]  # sorts a container's images together, and in its order
    id: str
    member: Member


class ContainerSample:
    """Opens remote containers in a seeded order, and only as many as its images are asked for."""

    def __init__(self, source: str, files: PackedFiles, seed: int, most: float = math.inf) -> None:
        """`most` caps the containers with images that are fetched. Stored listings are free."""
        self._source, self._files, self._seed, self._allowance = source, files, seed, most
        self._order = sorted(files.entries, key=lambda entry: lot_of(seed, entry.name))
        self._opened: dict[Entry, list[tuple[str, Member]]] = {}
        self.unopened = {entry.name: entry.size for entry in files.entries}

    @classmethod
    def of(
        cls, source: str, scan: Iterable[Member], seed: int, most: float = math.inf
    ) -> "ContainerSample | None":
        """None unless the scan is of remote containers."""
        if isinstance(scan, PackedFiles) and scan.remote_containers:
            return cls(source, scan, seed, most)
        return None

    def draw(self) -> Iterator[Pick]:
        """Every image, in an order that no limit changes.

        4 images come from 2 containers, 16 from 3 and 64 from 4, or from as many as hold them.
        The open container that has given the fewest is next. Ranks rise evenly from 0 to about
        1, so that sources which are merged by rank share a sample by their sizes.
        """
        entries = iter(self._order)
        queue: list[tuple[int, int, list[int], Entry]] = []  # given, number, indexes left
        opened, total = 0, 0.0
        for position in itertools.count():
            while (not queue or _SPREAD**opened <= _SPREAD * position) and (
                entry := next(entries, None)
            ):
                if not self._may_open(entry):
                    return
                if members := self._open(entry):
                    total = total or self.total()  # by the first, so that ranks do not shift
                    lots = [lot_of(self._seed, id) for id, _ in members]
                    left = sorted(range(len(lots)), key=lots.__getitem__, reverse=True)
                    heapq.heappush(queue, (0, opened := opened + 1, left, entry))
            if not queue:
                return
            given, number, left, entry = heapq.heappop(queue)
            index = left.pop()
            yield Pick((position + 0.5) / total, (number, index), *self._opened[entry][index])
            if left:
                heapq.heappush(queue, (given + 1, number, left, entry))

    def open_all(self) -> None:
        """Lists the remaining containers, up to the `most` that it may fetch."""
        for entry in self._order:
            if entry not in self._opened and self._may_open(entry):
                self._open(entry)

    def finish(self) -> list[tuple[str, Member]]:
        """The images of the opened containers, with their ids, in the source's order.

        Until now, they lacked the text and labels that lie outside their containers.
        """
        listed = [item for entry in self._files.entries for item in self._opened.get(entry, ())]
        list(self._files.finish((member for _, member in listed), partial=bool(self.unopened)))
        return listed

    def unlisted_bytes(self) -> int:
        """The size of the containers that have no stored listing."""
        return sum(entry.size for entry in self._order if not self._files.is_remembered(entry))

    def count(self) -> int:
        """The number of images in the opened containers."""
        return sum(map(len, self._opened.values()))

    def total(self) -> float:
        """Estimates the images in all containers, from the opened ones' images per byte."""
        opened = sum(entry.size for entry in self._opened)
        return self.count() * (1 + sum(self.unopened.values()) / max(1, opened))

    def error(self) -> float:
        """The relative error of `total`: twice its standard error."""
        rates = [len(found) / max(1, entry.size) for entry, found in self._opened.items() if found]
        if not (rates and self.unopened):
            return 0
        return 2 * statistics.pstdev(rates) / statistics.fmean(rates) / len(rates) ** 0.5

    def describe(self) -> str:
        containers = f"{len(self._opened):,} of its {len(self._order):,} containers"
        total = f"about {self.total():,.0f} images"
        return f"listed {containers}; extrapolated by size, all hold {total}"

    def _may_open(self, entry: Entry) -> bool:
        return self._allowance > 0 or self._files.is_remembered(entry)

    def _open(self, entry: Entry) -> list[tuple[str, Member]]:
        fetched = self._allowance < math.inf and not self._files.is_remembered(entry)
        found = [(image_id(self._source, m.key), m) for m in self._files.members(entry)]
        self._allowance -= bool(found and fetched)
        self._opened[entry] = found
        del self.unopened[entry.name]
        return found
