"""Applies users' edits and redos to today's images, following pictures that were renamed.

A decision is an edit, or an image's place in a redo. It names an image id and a content hash. When
that image is gone, the decision passes to the image that has arrived with the same content since.
Nothing is written: all of it is worked out from the store, so it holds after any crash.
"""

import contextlib
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import pyarrow as pa
import pyarrow.compute as pc

from caption_assets.errors import UsageError
from caption_assets.store.edits import (
    Edit,
    read_edit_history,
    read_subset,
    read_subset_pictures,
    subset_names,
)
from caption_assets.store.files import DamagedFile
from caption_assets.store.parquet import tuples
from caption_assets.store.store import Shard, Store, Timeline, resized_file, shard_file

T = TypeVar("T")


class Decision(NamedTuple):
    image_id: str
    content_hash: str
    time: float  # when it was made
    shard: str | None = None  # that held the image then, if that was recorded
    resize: str | None = None  # the fingerprint under which the image had this content hash


class Location(NamedTuple):
    """The live image that a decision is about today."""

    image_id: str
    shard: str


class Copy(NamedTuple):
    """One image, live or retired, that has the content of a decision's picture."""

    image_id: str
    shard: str
    key: str
    live: bool
    arrived: float  # the time of the scan that added it
    left: float  # that of the scan that retired it, or infinity


class Subset(NamedTuple):
    """The images of a redo."""

    ids: frozenset[str]
    moved_to: frozenset[str]  # the shards of those that are in it by a rename
    gone: int  # pictures that are deleted or changed
    awaited: frozenset[str]  # the content hashes of those that left and are not resized again


class Decisions:
    """Says which live images the edits and redos are about.

    It reads the store once, so make a new one after a scan, a resize or an edit.
    """

    def __init__(self, store: Store, resize: str, sources: Collection[str]) -> None:
        """`resize` is the fingerprint whose files give the content hashes."""
        self._store = store
        self._resize = resize
        self._sources = sources
        self.subset = functools.cache(self._follow_subset)

    @property
    def edits(self) -> list[Edit]:
        """The latest edit of each picture and variant, under its id of today. Lapsed ones too."""
        return [edit for edit, _ in self._placed]

    @property
    def lapsed(self) -> list[Edit]:
        """The edits whose picture is in no source, or not resized."""
        return [edit for edit, shard in self._placed if shard is None]

    @functools.cached_property
    def awaited(self) -> frozenset[str]:
        """The content hashes of the edited or redone pictures that have no live resized image.

        A shard that is resized later and holds one may take a decision over, by a rename.
        """
        hashes = {
            edit["content_hash"] for edit, shard in self._placed if not self._is_resized(shard)
        }
        for name in subset_names(self._store):
            with contextlib.suppress(UsageError):  # reported where a captioner uses the subset
                hashes |= self.subset(name).awaited
        return frozenset(hashes)

    def excluded(self, shard: Shard) -> frozenset[str]:
        """The ids of the shard's images that an edit excludes."""
        return self._excluded.get(shard.key, frozenset())

    @functools.cached_property
    def _excluded(self) -> dict[str | None, frozenset[str]]:
        ids = defaultdict(set)
        for edit, shard in self._placed:
            if edit["exclude"]:
                ids[shard].add(edit["image_id"])
        return {shard: frozenset(each) for shard, each in ids.items()}

    @functools.cached_property
    def _placed(self) -> list[tuple[Edit, str | None]]:
        """Each edit that is in force, with its image's shard."""
        history = [
            (Decision(edit["image_id"], edit["content_hash"], time, shard, resize), edit)
            for edit, time, shard, resize in read_edit_history(self._store)
        ]
        found = self._follow(dict(history))
        latest: dict[tuple[str, str, str], tuple[Edit, str | None]] = {}
        for decision, edit in history:
            id, shard = found.get(decision) or (decision.image_id, None)
            latest[id, decision.content_hash, edit["variant"]] = {**edit, "image_id": id}, shard
        return [
            (edit, shard) for edit, shard in latest.values() if edit["caption"] or edit["exclude"]
        ]

    def _follow_subset(self, name: str) -> Subset:
        ids = read_subset(self._store, name)
        departed = set[str]()
        for shard in self._shards:
            departed |= ids & shard.retired if shard.source in self._sources and shard.size else ids
        decisions = self._redo_decisions(name, departed) if departed else []
        found = self._follow(decisions)
        named = {each.image_id for each in decisions}
        return Subset(
            (ids - named).union(now.image_id for now in found.values()),
            frozenset(now.shard for each, now in found.items() if now.image_id != each.image_id),
            len(named - {each.image_id for each in found}),
            frozenset(
                each.content_hash
                for each in decisions
                if each not in found or not self._is_resized(found[each].shard)
            ),
        )

    def _redo_decisions(self, name: str, ids: Collection[str]) -> list[Decision]:
        """The pictures that a redo's ids meant. If it has no record of them, its captions tell."""
        if recorded := read_subset_pictures(self._store, name):
            time, contents = recorded
            return [Decision(id, contents[id], time) for id in ids]
        specs, among = self._store.specs("captions"), pa.array(list(ids), pa.string())
        return [
            Decision(id, content, self._timeline.arrived[shard.key])
            for fingerprint, spec in specs.items()
            if spec and spec.get("only") == name
            for shard in self._shards
            for id, content in self._select(
                f"captions/{fingerprint}/{shard.key}.parquet", "content_hash", "image_id", among
            )
        ]

    @functools.cached_property
    def _shards(self) -> list[Shard]:
        return self._store.shards()

    @functools.cached_property
    def _live_shards(self) -> dict[str, Shard]:
        return {s.key: s for s in self._shards if s.source in self._sources and s.live}

    @functools.cached_property
    def _timeline(self) -> Timeline:
        return self._store.timeline()

    @functools.cached_property
    def _result_folders(self) -> list[str]:
        return [*self._store.files.names("resized"), *self._store.files.names("captions")]

    def _is_resized(self, shard: str | None) -> bool:
        return shard is not None and self._store.files.exists(resized_file(self._resize, shard))

    def _recorded_shard(self, decision: Decision) -> str | None:
        """The shard that the decision names, if its image is still live there."""
        shard = self._live_shards.get(decision.shard or "")
        return shard.key if shard and decision.image_id not in shard.retired else None

    def _follow(self, decisions: Collection[Decision]) -> dict[Decision, Location]:
        """Locates each decision's image. One that has stayed in its shard costs no read."""
        unmoved = {
            each: Location(each.image_id, shard)
            for each in decisions
            if (shard := self._recorded_shard(each))
            and each.resize == self._resize
            and self._is_resized(shard)
        }
        # Identical pictures are traced together, so that two decisions never land on one.
        unsure = {each.content_hash for each in decisions if each not in unmoved}
        return unmoved | self._search([each for each in decisions if each.content_hash in unsure])

    def _search(self, decisions: Collection[Decision]) -> dict[Decision, Location]:
        """Locates images by content. All resized files are read only after a rename."""
        if not decisions:
            return {}
        live = self._live_shards.values()
        copies = self._copies(decisions, self._shards_with_ids(decisions))
        here = {(c.image_id, content) for content, each in copies.items() for c in each if c.live}
        if lost := [each for each in decisions if (each.image_id, each.content_hash) not in here]:
            since = min(each.time for each in lost)
            later = [shard for shard in live if self._timeline.arrived[shard.key] > since]
            arrivals = self._copies(lost, later)
            moved = [each for each in decisions if each.content_hash in arrivals]
            copies |= self._copies(moved, self._shards if moved else [])
        return {
            decision: Location(copy.image_id, copy.shard)
            for decision, copy in follow(decisions, copies).items()
        }

    def _shards_with_ids(self, decisions: Collection[Decision]) -> list[Shard]:
        """The live shards that hold these decisions' ids. Only those in doubt are read."""
        known = {self._recorded_shard(each) for each in decisions}
        lost = [each for each in decisions if self._recorded_shard(each) is None]
        ids = pa.array([each.image_id for each in lost], pa.string())
        # An id that leaves its shard can only come back in a later one.
        first = min((int(each.shard or 0) for each in lost), default=math.inf)

        def holds(shard: Shard) -> bool:
            return shard.key in known or (
                int(shard.key) >= first
                and bool(self._select(shard_file(shard.key), "key", "image_id", ids))
            )

        live = list(self._live_shards.values())
        return list(itertools.compress(live, self._map(holds, live)))

    def _copies(
        self, decisions: Collection[Decision], shards: list[Shard]
    ) -> dict[str, list[Copy]]:
        """By content hash, every image of these shards that is a picture of these decisions."""
        wanted = pa.array([each.content_hash for each in decisions], pa.string())
        by_id = defaultdict(list)
        for decision in decisions:
            by_id[decision.image_id].append(decision)

        def read(shard: Shard) -> list[tuple[str, Copy]]:
            contents = self._content_hashes(shard, by_id, wanted)
            configured, arrived = shard.source in self._sources, self._timeline.arrived[shard.key]
            found = []
            for id, key in self._select(shard_file(shard.key), "key", "image_id", contents):
                live = configured and shard.live > 0 and id not in shard.retired
                copy = Copy(id, shard.key, key, live, arrived, self._left(shard, id))
                found.append((contents[id], copy))
            return found

        copies = defaultdict(list)
        for content, copy in itertools.chain.from_iterable(self._map(read, shards)):
            copies[content].append(copy)
        return copies

    def _content_hashes(
        self, shard: Shard, decisions: Mapping[str, list[Decision]], wanted: pa.Array
    ) -> dict[str, str]:
        """The content hashes of a shard's images by id, for those that are `wanted`.

        Where `gc` or a new size has left no resized file, other records stand in.
        """
        files, contents = self._store.files, {}
        names = [resized_file(self._resize, shard.key)]
        if not files.exists(names[0]):
            names = [f"{folder}/{shard.key}.parquet" for folder in self._result_folders]
            contents = {
                id: decision.content_hash
                for id in shard.retired
                for decision in decisions.get(id, ())
                if self._timeline.arrived[shard.key] < decision.time < self._left(shard, id)
            }
        for name in filter(files.exists, names):
            contents.update(self._select(name, "content_hash", "content_hash", wanted))
        return contents

    def _left(self, shard: Shard, id: str) -> float:
        return self._timeline.retired.get((shard.key, id), math.inf)

    def _map(self, read: Callable[[Shard], T], shards: list[Shard]) -> list[T]:
        with ThreadPoolExecutor(1 if self._store.files.local else 16) as pool:
            return list(pool.map(read, shards))

    def _select(
        self, file: str, column: str, where: str, among: Collection[str]
    ) -> list[tuple[str, str]]:
        """The id and `column` of the rows whose `where` is `among` these."""
        if not len(among):
            return []
        values = among if isinstance(among, pa.Array) else pa.array(list(among), pa.string())
        with contextlib.suppress(FileNotFoundError, DamagedFile):
            rows = self._store.files.read_table(file, ["image_id", column])
            return list(tuples(rows.filter(pc.is_in(rows[where], values)).drop_null()))
        return []


def follow(decisions: Iterable[Decision], copies: Mapping[str, list[Copy]]) -> dict[Decision, Copy]:
    """The live image that each decision is about, if there is one."""
    groups = defaultdict(list)
    for decision in decisions:
        groups[decision.content_hash, decision.time].append(decision)
    found: dict[Decision, Copy] = {}
    for (content, time), group in groups.items():
        named, identical = {each.image_id for each in group}, copies.get(content, [])
        live = {copy.image_id: copy for copy in identical if copy.live}
        today = _replay_scans(named, time, identical) if named - live.keys() else {}
        for each in group:
            if copy := live.get(each.image_id) or live.get(today[each.image_id]):
                found[each] = copy
    return found


def _replay_scans(named: set[str], since: float, copies: list[Copy]) -> dict[str, str]:
    """Traces the copies of one picture through each scan. Returns the last id of each first id.

    All that were there at the start are traced, not only the `named`: deleting an excluded
    duplicate must not exclude the one that was kept.
    """

    def present(time: float) -> set[str]:
        return {copy.image_id for copy in copies if copy.arrived <= time < copy.left}

    keys = dict.fromkeys(named, "") | {copy.image_id: copy.key for copy in copies}
    scans = {time for c in copies for time in (c.arrived, c.left) if since < time < math.inf}
    before = present(since) | named
    latest = {id: id for id in before}
    for after in [*map(present, sorted(scans)), {copy.image_id for copy in copies if copy.live}]:
        for suspects in (before, keys.keys()):  # those that have only just left go first
            traced = set(latest.values())
            gone, new = (traced - after).intersection(suspects), after - traced
            pairs = renames({id: keys[id] for id in gone}, {id: keys[id] for id in new})
            latest = {first: pairs.get(id, id) for first, id in latest.items()}
        before = after
    return latest


def renames(gone: Mapping[str, str], new: Mapping[str, str]) -> dict[str, str]:
    """Pairs identical files, each given as its key by its id. Returns the new id of each old one.

    Those whose paths end in the most equal parts go first, then the rest in order. If fewer are
    left than have gone, there is no telling which were deleted, and none of those is paired.
    """
    old_paths, new_paths = (
        {id: tuple(keys[id].split("/")) for id in sorted(keys, key=keys.__getitem__)}
        for keys in (gone, new)
    )
    pairs = {}
    for parts in range(max(map(len, old_paths.values()), default=0), 0, -1):
        by_ending = defaultdict(list)
        for id, path in reversed(new_paths.items()):
            by_ending[path[-parts:]].append(id)
        for id, path in list(old_paths.items()):
            if same := by_ending.get(path[-parts:]):
                pairs[id] = same.pop()
                del old_paths[id], new_paths[pairs[id]]
    if len(new_paths) >= len(old_paths):
        pairs |= zip(old_paths, new_paths, strict=False)
    return pairs
