"""Never pays twice: one picture and one prompt get one caption from a model and its settings.

That covers copies, renames, touched files, a corrected class name and a changed filter.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterator

from caption_assets import prompts
from caption_assets.config.schema import Captioner
from caption_assets.stages.inventory import caption_tally, resized_tally
from caption_assets.stages.recipe import Recipe
from caption_assets.store.captions import Row, ShardCaptions
from caption_assets.store.files import DamagedFile
from caption_assets.store.fingerprints import model_work
from caption_assets.store.store import Shard, shard_file

Place = tuple[str, int]  # a shard and a row of it
_PROVENANCE = {"engine": "reuse"}


class Reuse:
    """Copies stored captions to the images that lack one, and says what is left for the model.

    Of several images that need the same caption, the first leads and the others follow it.
    """

    def __init__(self, recipe: Recipe, settings: Captioner, shards: list[Shard]) -> None:
        """`settings` are the effective ones. A shard that cannot be read is left to its turn."""
        self.count = 0
        self._recipe = recipe
        self._settings = settings
        self._shards = {shard.key: shard for shard in shards}
        self.following: dict[str, set[int]] = defaultdict(set)  # rows that wait, by shard
        self._followers: dict[str, list[tuple[int, Place]]] = defaultdict(list)  # by leader's shard
        self._arrived: dict[str, dict[int, Row]] = defaultdict(dict)

        # A million pairs are kept as hashes. Each copy compares the pair itself.
        first: dict[int, Place] = {}
        others: dict[int, list[Place]] = defaultdict(list)
        for shard in shards:
            with contextlib.suppress(OSError):
                for row, need in self.lacking(shard).items():
                    if first.setdefault(pair := hash(need[1:]), (shard.key, row)) != (
                        shard.key,
                        row,
                    ):
                        others[pair].append((shard.key, row))
        if first:
            self._copy_stored(first, others)
        for pair, places in others.items():
            for key, row in places:
                self.following[key].add(row)
                self._followers[first[pair][0]].append((pair, (key, row)))

    def lacking(self, shard: Shard) -> dict[int, tuple[str, str, str]]:
        """The id, content hash and prompt of each image that has no caption, by row."""
        recipe, settings = self._recipe, self._settings
        if caption_tally(recipe, settings, shard, resized_tally(recipe, shard)).done:
            return {}
        stored, names = self._captions(shard).read().rows, recipe.labels[shard.source]
        resized = recipe.files.read_table(
            recipe.resized_file(shard), ["image_id", "status", "content_hash"]
        )
        members = recipe.files.read_table(
            shard_file(shard.key), ["label", "source_text", "metadata"]
        )
        rows = zip(*resized.to_pydict().values(), members.to_pylist(), strict=True)
        lacking = {}
        for row, (id, status, content, member) in enumerate(rows):
            if (
                status == "ok"
                and id not in shard.retired
                and stored.get(id, {}).get("status") != "ok"
            ):
                member["label"] = names.get(member["label"], member["label"])
                prompt = prompts.render(settings.prompt, settings.fallback_prompt, member)
                lacking[row] = (id, content, prompt)
        return lacking

    def share(self, key: str) -> None:
        """Hands a shard's results, failures too, to their followers. Call once they are stored."""
        if followers := self._followers.pop(key, None):
            rows = self._captions(self._shards[key]).read().rows.values()
            results = {
                _pair(row): row for row in sorted(rows, key=lambda row: row["status"] == "ok")
            }
            for pair, (shard, row) in followers:
                if pair in results:
                    self._arrived[shard][row] = results[pair]
                    self.following[shard].discard(row)

    def commit(self, key: str) -> None:
        """Stores what has arrived for a shard."""
        if not (arrived := self._arrived.pop(key, None)):
            return
        shard = self._shards[key]
        rows = [
            {**found, "image_id": id, "seconds": None}
            for row, (id, *pair) in self.lacking(shard).items()
            if (found := arrived.get(row)) and pair == [found["content_hash"], found["prompt"]]
        ]
        self._captions(shard).append(rows, _PROVENANCE)
        self.count += sum(row["status"] == "ok" for row in rows)

    def _copy_stored(self, first: dict[int, Place], others: dict[int, list[Place]]) -> None:
        """Takes what it finds out of both."""
        held = 0
        for name in self._stored_files():
            with contextlib.suppress(FileNotFoundError, DamagedFile):
                table = self._recipe.files.read_table(name)
                columns = (
                    table[column].to_pylist() for column in ("status", "content_hash", "prompt")
                )
                hits = [
                    index
                    for index, (status, *pair) in enumerate(zip(*columns, strict=True))
                    if status == "ok" and hash(tuple(pair)) in first
                ]
                for found in table.take(hits).to_pylist() if hits else ():
                    if leader := first.pop(_pair(found), None):
                        for key, row in [leader, *others.pop(_pair(found), [])]:
                            self._arrived[key][row] = found
                            held += 1
            if held > 100_000:
                held = 0
                self._commit_all()
            if not first:
                break
        self._commit_all()

    def _commit_all(self) -> None:
        for key in list(self._arrived):
            with contextlib.suppress(
                OSError
            ):  # the rows stay lacking, and the shard's turn reports it
                self.commit(key)

    def _stored_files(self) -> Iterator[str]:
        store, files = self._recipe.store, self._recipe.files
        ours = self._recipe.spec(self._settings, next(iter(self._shards.values())).source)
        assert ours is not None  # the model is pinned
        wanted = model_work(ours)
        for folder in files.names("captions"):
            name = folder.rpartition("/")[2]
            with contextlib.suppress(DamagedFile):
                if (spec := store.spec("captions", name)) and model_work(spec) == wanted:
                    yield from (n for n in files.names(folder) if n.endswith(".parquet"))
                    yield from files.names(f"chunks/{name}")

    def _captions(self, shard: Shard) -> ShardCaptions:
        captions = self._recipe.captions(self._settings, shard)
        assert captions is not None  # the model is pinned
        return captions


def _pair(row: Row) -> int:
    return hash((row["content_hash"], row["prompt"]))
