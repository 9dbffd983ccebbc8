"""Never pays twice: one picture and one prompt get one caption from a model and its settings.

That covers copies, renames, touched files, a corrected class name and a changed filter.
"""

import contextlib
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence

from caption_assets.steps.needs import Need, Needs
from caption_assets.store.captions import Row
from caption_assets.store.files import DamagedFile
from caption_assets.store.fingerprints import model_work
from caption_assets.store.store import Shard, chunk_folder

Place = tuple[str, int]  # a shard and a row of it
_PROVENANCE = {"engine": "reuse"}
_MOST_HELD = 100_000  # copies, before they are committed


class Reuse:
    """Copies stored captions to the images that lack one, and says what is left for the model.

    Of several images that need the same caption, the first leads and the others follow it.
    """

    def __init__(self, needs: Needs, shards: list[Shard]) -> None:
        """A shard that cannot be read is left to its turn."""
        self.count = 0
        self._needs = needs
        self._shards = {shard.key: shard for shard in shards}
        self.following: dict[str, set[int]] = defaultdict(set)  # rows that wait, by shard
        self._followers: dict[str, list[tuple[int, Place]]] = defaultdict(list)  # by leader's shard
        self._arrived: dict[str, dict[int, Row]] = defaultdict(dict)
        self._seen: dict[str, tuple[Sequence[int], dict[int, Need]]] = {}  # to read a shard once

        # A million pairs are kept as hashes. Each copy compares the pair itself.
        first: dict[int, Place] = {}
        others: dict[int, list[Place]] = defaultdict(list)
        for shard in shards:
            with contextlib.suppress(OSError):
                lacking = needs(shard)
                self._seen[shard.key] = _compact(lacking)
                for row, need in lacking.items():
                    pair, place = hash((need.content_hash, need.prompt)), (shard.key, row)
                    if first.setdefault(pair, place) is not place:
                        others[pair].append(place)
        if first:
            self._copy_stored(first, others)
        for pair, places in others.items():
            for key, row in places:
                self.following[key].add(row)
                self._followers[first[pair][0]].append((pair, (key, row)))

    def left(self, shard: Shard) -> tuple[list[int], dict[int, Need]]:
        """The rows for the model, and what is known of the rows that have failed before."""
        seen = self._seen.pop(shard.key, None)
        rows, failed = seen or _compact(self._needs(shard))
        waiting = self.following[shard.key] | self._arrived.get(shard.key, {}).keys()
        return [row for row in rows if row not in waiting], failed

    def share(self, key: str) -> None:
        """Hands a shard's results, failures too, to their followers. Call once they are stored."""
        if followers := self._followers.get(key):
            rows = self._needs.captions(self._shards[key]).read().rows.values()
            results = {
                _pair(row): row for row in sorted(rows, key=lambda row: row["status"] == "ok")
            }
            for pair, (shard, row) in followers:
                if pair in results:
                    self._arrived[shard][row] = results[pair]
                    self.following[shard].discard(row)
            del self._followers[key]

    def commit(self, key: str) -> None:
        """Stores what has arrived for a shard."""
        if not (arrived := self._arrived.get(key)):
            return
        self._seen.pop(key, None)
        shard = self._shards[key]
        rows = [
            {**found, "image_id": need.image_id, "seconds": None, "wait_seconds": None}
            for row, need in self._needs(shard).items()
            if (found := arrived.get(row))
            and (need.content_hash, need.prompt) == (found["content_hash"], found["prompt"])
        ]
        self._needs.captions(shard).append(rows, _PROVENANCE)
        del self._arrived[key]
        self.count += sum(row["status"] == "ok" for row in rows)

    def _copy_stored(self, first: dict[int, Place], others: dict[int, list[Place]]) -> None:
        """Takes what it finds out of both."""
        held = 0
        for name in self._stored_files():
            for found in self._matches(name, first):
                if leader := first.pop(_pair(found), None):
                    for key, row in [leader, *others.pop(_pair(found), [])]:
                        self._arrived[key][row] = found
                        held += 1
            if held > _MOST_HELD:
                held = 0
                self._commit_all()
            if not first:
                break
        self._commit_all()

    def _matches(self, name: str, wanted: dict[int, Place]) -> list[Row]:
        files = self._needs.workspace.files
        with contextlib.suppress(FileNotFoundError, DamagedFile), files.parquet(name) as file:
            columns = file.read(["status", "content_hash", "prompt"]).to_pydict().values()
            hits = [
                index
                for index, (status, content, prompt) in enumerate(zip(*columns, strict=True))
                if status == "ok" and hash((content, prompt)) in wanted
            ]
            return file.read().take(hits).to_pylist() if hits else []
        return []

    def _commit_all(self) -> None:
        for key in list(self._arrived):
            # The shard's turn tries again, and reports the error.
            with contextlib.suppress(OSError):
                self.commit(key)

    def _stored_files(self) -> Iterator[str]:
        workspace = self._needs.workspace
        ours = workspace.spec(self._needs.settings, next(iter(self._shards.values())).source)
        assert ours is not None  # the model is pinned
        wanted = model_work(ours)
        for name, spec in workspace.store.specs("captions").items():
            if spec and model_work(spec) == wanted:
                names = workspace.files.names(f"captions/{name}")
                yield from (each for each in names if each.endswith(".parquet"))
                yield from workspace.files.names(chunk_folder("captions", name))


def _compact(needs: dict[int, Need]) -> tuple[Sequence[int], dict[int, Need]]:
    return array("i", needs), {row: need for row, need in needs.items() if need.attempts}


def _pair(row: Row) -> int:
    return hash((row["content_hash"], row["prompt"]))
