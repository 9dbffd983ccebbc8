"""Applies users' edits and redos to today's images, following pictures that were renamed.

An edit names an image id and a content hash, and a redo names ids. When such an image is gone,
the decision passes to the image that has arrived with the same content since. Nothing is written:
all of it is worked out from the store, so it holds after any crash.
"""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from caption_assets.store.edits import Edit, read_edit_history, read_subset
from caption_assets.store.files import DamagedFile
from caption_assets.store.parquet import tuples
from caption_assets.store.store import Shard, Store, Timeline, resized_file, shard_file


class Decision(NamedTuple):
    image_id: str
    content_hash: str
    time: float  # when it was made


class Copy(NamedTuple):
    """One resized image, live or retired."""

    image_id: str
    shard: str
    key: str
    live: bool
    arrived: float
    left: float  # infinite unless a scan has retired it


class Subset(NamedTuple):
    """The images of a redo."""

    ids: frozenset[str]
    moved_to: frozenset[str]  # the shards of those that are in it by a rename
    gone: int


class Decisions:
    """Reads the store once. Make a new one after a scan, a resize or an edit."""

    def __init__(self, store: Store, resize: str, sources: Collection[str]) -> None:
        """`resize` is the fingerprint whose files give the content hashes."""
        self._store = store
        self._resize = resize
        self._sources = sources
        self.subset = functools.cache(self._follow_subset)

    @property
    def edits(self) -> list[Edit]:
        """The latest for each picture, under the id that it has today. Lapsed ones too."""
        return [edit for edit, _ in self._placed]

    @property
    def lapsed(self) -> list[Edit]:
        """The edits whose picture is in no source, or not resized."""
        return [edit for edit, shard in self._placed if shard is None]

    def excluded(self, shard: Shard) -> frozenset[str]:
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
        history = {
            Decision(edit["image_id"], edit["content_hash"], time): edit
            for time, edit in read_edit_history(self._store)
        }
        found = follow(history, self._copies({each.content_hash for each in history}))
        latest: dict[tuple[str, str], tuple[Edit, str | None]] = {}
        for decision, edit in history.items():
            copy = found.get(decision)
            id, shard = (copy.image_id, copy.shard) if copy else (decision.image_id, None)
            latest[id, decision.content_hash] = {**edit, "image_id": id}, shard
        return [
            (edit, shard) for edit, shard in latest.values() if edit["caption"] or edit["exclude"]
        ]

    def _follow_subset(self, name: str) -> Subset:
        ids = read_subset(self._store, name)
        # By id, the content that it had in the first shard that it has left.
        departed: dict[str, Decision] = {}
        for shard in self._shards:
            whole = shard.source not in self._sources or not shard.size
            if wanted := ids if whole else ids & shard.retired:
                arrived = self._timeline.arrived[shard.key]
                for file in self._files_with_hashes(shard, name):
                    for id, content in self._select(file, "content_hash", "image_id", wanted):
                        departed.setdefault(id, Decision(id, content, arrived))
        copies = self._copies({each.content_hash for each in departed.values()})
        found = follow(departed.values(), copies)
        moved = [copy for copy in found.values() if copy.image_id not in ids]
        return Subset(
            ids.union(copy.image_id for copy in moved),
            frozenset(copy.shard for copy in moved),
            len(departed) - len(found),
        )

    def _files_with_hashes(self, shard: Shard, subset: str) -> Iterator[str]:
        """The redo's own captions have them too, and outlast `gc --removed` and a new size."""
        yield resized_file(self._resize, shard.key)
        for fingerprint, spec in self._caption_specs.items():
            if spec and spec.get("only") == subset:
                yield f"captions/{fingerprint}/{shard.key}.parquet"

    @functools.cached_property
    def _caption_specs(self) -> Mapping[str, Mapping[str, object] | None]:
        return self._store.specs("captions")

    @functools.cached_property
    def _shards(self) -> list[Shard]:
        return self._store.shards()

    @functools.cached_property
    def _timeline(self) -> Timeline:
        return self._store.timeline()

    def _copies(self, contents: Collection[str]) -> dict[str, list[Copy]]:
        """By content hash, every image that has had one of these."""
        copies: dict[str, list[Copy]] = defaultdict(list)
        if not contents:
            return copies
        wanted, timeline = pa.array(list(contents), pa.string()), self._timeline
        for shard in self._shards:
            file = resized_file(self._resize, shard.key)
            if not (found := dict(self._select(file, "content_hash", "content_hash", wanted))):
                continue
            for id, key in self._select(shard_file(shard.key), "key", "image_id", found):
                live = shard.source in self._sources and shard.live > 0 and id not in shard.retired
                left = timeline.retired.get((shard.key, id), float("inf"))
                copy = Copy(id, shard.key, key, live, timeline.arrived[shard.key], left)
                copies[found[id]].append(copy)
        return copies

    def _select(
        self, file: str, column: str, where: str, among: Collection[str]
    ) -> list[tuple[str, str]]:
        """The id and `column` of the rows whose `where` is `among` these."""
        values = among if isinstance(among, pa.Array) else pa.array(list(among), pa.string())
        with contextlib.suppress(FileNotFoundError, DamagedFile):
            rows = self._store.files.read_table(file, ["image_id", column])
            return list(tuples(rows.filter(pc.is_in(rows[where], values)).drop_null()))
        return []


def follow(decisions: Iterable[Decision], copies: Mapping[str, list[Copy]]) -> dict[Decision, Copy]:
    """The live image that each decision is about, if there is one.

    A copy that was there when the decision was made is another image: deleting an excluded
    duplicate must not exclude the one that was kept.
    """
    groups = defaultdict(list)
    for decision in decisions:
        groups[decision.content_hash, decision.time].append(decision)
    found: dict[Decision, Copy] = {}
    for (content, time), group in groups.items():
        named, everyone = {each.image_id for each in group}, copies.get(content, [])
        live = {copy.image_id: copy for copy in everyone if copy.live}
        if named - live.keys():
            then = dict.fromkeys(named, "") | {
                copy.image_id: copy.key
                for copy in everyone
                if copy.image_id in named or copy.arrived <= time < copy.left
            }
            gone = {id: key for id, key in then.items() if id not in live}
            new = {
                id: copy.key for id, copy in live.items() if id not in then and copy.arrived > time
            }
            live |= {old: live[id] for old, id in renames(gone, new).items()}
        found |= {each: live[each.image_id] for each in group if each.image_id in live}
    return found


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
