"""Finds duplicates across all shards, for a condition that names `duplicate_of`.

One file has every picture's hash and verdict, so only the shards that have changed are read again.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping

import pyarrow as pa
import pyarrow.compute as pc

from caption_assets.sql import run_sql
from caption_assets.steps.similar_hashes import similar_hashes
from caption_assets.store import schemas
from caption_assets.store.files import Files
from caption_assets.store.filtered import PICTURES_FILE
from caption_assets.store.fingerprints import fingerprint
from caption_assets.store.parquet import Footer, tuples

_IDENTITY = ("image_id", "shard", "source", "key", "width", "height", "content_hash", "phash")
PICTURES = pa.schema([*map(schemas.IMAGES.field, _IDENTITY), ("passed_over", pa.bool_())])
Copies = dict[str, dict[str, str]]  # by shard and image id, the id of the one that is kept


class Duplicates:
    def __init__(self, files: Files, distance: int) -> None:
        self._files = files
        self._distance = distance
        self._copies = functools.lru_cache(1)(self._read_copies)

    @property
    def _footer(self) -> Footer:
        return self._files.footer(PICTURES_FILE) or {"inputs": {}, "versions": {}}

    @property
    def inputs(self) -> Mapping[str, str]:
        """By shard, the version of the pictures that were last compared."""
        return self._footer["inputs"]

    def version(self, key: str) -> str | None:
        """Differs when `of_shard` does."""
        return self._footer["versions"].get(key)

    def of_shard(self, key: str) -> dict[str, str]:
        return self._copies(self._footer.get("write_id")).get(key, {})

    def _read_copies(self, write_id: str | None) -> Copies:
        return _by_shard(
            self._files.read_table(PICTURES_FILE, ["image_id", "shard", "duplicate_of"]).drop_null()
        )

    def update(self, inputs: Mapping[str, str], read: Callable[[str], pa.Table]) -> None:
        """`inputs` has all live shards. `read` gives the `PICTURES` of one that has changed."""
        if inputs == (footer := self._footer)["inputs"]:
            return
        kept = [key for key in inputs if footer["inputs"].get(key) == inputs[key]]
        old = self._files.read_table(PICTURES_FILE) if footer["inputs"] else None
        parts = [PICTURES.empty_table(), *map(read, sorted(inputs.keys() - kept))]
        if old:
            unchanged = pc.is_in(old["shard"], pa.array(kept, pa.string()))
            parts.append(old.select(PICTURES.names).filter(unchanged))
        pictures = pa.concat_tables(parts)
        if old and footer["distance"] == self._distance and _same_hashes(old, pictures):
            similar = old.select(["phash", "root"]).drop_null()
            similar = similar.group_by(["phash", "root"]).aggregate([])
        else:
            similar = similar_hashes(pictures["phash"], self._distance)
        copies = run_sql("steps/duplicates", {"pictures": pictures, "similar_hashes": similar})
        roots = similar["root"].take(pc.index_in(pictures["phash"], similar["phash"]))
        originals = copies["duplicate_of"].take(
            pc.index_in(pictures["image_id"], copies["image_id"])
        )
        self._files.write_table(
            PICTURES_FILE,
            pictures.append_column("root", roots).append_column("duplicate_of", originals),
            {
                "inputs": dict(inputs),
                "distance": self._distance,
                "versions": {key: fingerprint(each) for key, each in _by_shard(copies).items()},
            },
        )


def _by_shard(copies: pa.Table) -> Copies:
    found: Copies = defaultdict(dict)
    for id, shard, original in tuples(copies):
        found[shard][id] = original
    return found


def _same_hashes(old: pa.Table, new: pa.Table) -> bool:
    """As after an exclusion or a new threshold, which then needs no search."""
    return pc.unique(old["phash"]).sort().equals(pc.unique(new["phash"]).sort())
