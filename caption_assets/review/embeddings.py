"""Compares every image's embedding with one vector, without holding them in memory.

Each shard's embeddings are kept under `.scratch/` as bytes, which is half their stored size and
needs no decoding. A byte spans its dimension's range within the shard.
"""

import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow.compute as pc

from caption_assets.errors import UsageError
from caption_assets.review.snapshot import Snapshot, short_ids
from caption_assets.store.scores import embedding_matrix
from caption_assets.store.store import Shard
from caption_assets.system.atomic import replacing
from caption_assets.system.processes import usable_cores

T = TypeVar("T")
_BLOCK_ROWS = 128  # as float32, they stay in a core's cache
_MOST_THREADS = 8
_NONE_YET = "No image has an embedding yet. Make them with `caption-assets prepare --score`."


class _Part(NamedTuple):
    file: Path
    places: np.ndarray  # of its rows; -1 for an image that has left the shard
    low: np.ndarray  # by dimension: a value is low + step * byte
    step: np.ndarray
    offset: int  # at which the bytes start

    def codes(self) -> np.ndarray:
        return np.fromfile(self.file, np.uint8, offset=self.offset).reshape(len(self.places), -1)


class Embeddings:
    """Those of a snapshot's images. The first use reads the shards that are new to the cache."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot, self._folder = snapshot, snapshot.project.scratch / "embeddings"
        self._threads = min(usable_cores(), _MOST_THREADS)
        self._parts: list[_Part] = []
        self._turn = threading.Lock()

    def require_any(self) -> None:
        """Quickly, so that no model is loaded for nothing."""
        if self._parts:
            return
        workspace = self._snapshot.workspace
        if not any(each and each.footer() for each in map(workspace.scores, workspace.shards())):
            raise UsageError(_NONE_YET)

    def prepare(self) -> None:
        self._with_parts(lambda: None)

    def of(self, place: int) -> np.ndarray:
        return self._with_parts(lambda: self._of(place))

    def cosines(self, vector: np.ndarray) -> np.ndarray:
        """By place, and NaN for an image that has no embedding."""
        return self._with_parts(lambda: self._cosines(vector))

    def _with_parts(self, read: Callable[[], T]) -> T:
        with self._turn:
            # A file is gone if `.scratch/` was emptied, or another review has moved on.
            with contextlib.suppress(FileNotFoundError):
                if self._parts:
                    return read()
            with ThreadPoolExecutor(self._threads) as pool:
                shards = self._snapshot.workspace.shards()
                self._parts = list(filter(None, pool.map(self._part, shards)))
            if not self._parts:
                raise UsageError(_NONE_YET)
            for file in set(self._folder.glob("*.npy")) - {part.file for part in self._parts}:
                file.unlink(missing_ok=True)
            return read()

    def _of(self, place: int) -> np.ndarray:
        for part in self._parts:
            for row in np.flatnonzero(part.places == place):
                vector = part.low + part.step * part.codes()[row]
                return vector / (np.linalg.norm(vector) or 1)
        raise UsageError(
            "That image has no embedding. A skipped or rejected one may never get one."
        )

    def _cosines(self, vector: np.ndarray) -> np.ndarray:
        cosines = np.full(self._snapshot.size + 1, np.nan, np.float32)  # the last takes place -1

        def compare(part: _Part) -> None:
            codes, weights = part.codes(), part.step * vector
            blocks = (codes[row : row + _BLOCK_ROWS] for row in range(0, len(codes), _BLOCK_ROWS))
            products = [block.astype(np.float32) @ weights for block in blocks]
            cosines[part.places] = np.concatenate(products) + part.low @ vector

        with ThreadPoolExecutor(self._threads) as pool:
            list(pool.map(compare, self._parts))
        return cosines[:-1].clip(-1, 1)  # rounding may pass 1

    def _part(self, shard: Shard) -> _Part | None:
        scores = self._snapshot.workspace.scores(shard)
        if not scores or not (footer := scores.footer()):
            return None
        file = self._folder / f"{shard.key}-{footer['write_id']}.npy"
        with contextlib.suppress(OSError, ValueError, EOFError):  # absent, or cut short
            return self._read(file, shard)
        rows = self._snapshot.workspace.files.read_table(scores.file, ["image_id", "embedding"])
        if not len(rows := rows.filter(pc.binary_length(rows["embedding"]).cast("bool"))):
            return None
        matrix = embedding_matrix(rows["embedding"].to_pylist())
        low = matrix.min(0)
        step = np.maximum((matrix.max(0) - low) / 255, np.float32(1e-12))
        matrix -= low
        matrix /= step
        with replacing(file) as draft, draft.open("wb") as stream:
            for array in (short_ids(rows["image_id"].to_pylist()), low, step):
                np.save(stream, array)
            stream.write(np.rint(matrix, out=matrix).astype(np.uint8).data)
        return self._read(file, shard)

    def _read(self, file: Path, shard: Shard) -> _Part:
        with file.open("rb") as stream:
            ids, low, step = (np.load(stream) for _ in range(3))
            offset = stream.tell()
        if file.stat().st_size != offset + len(ids) * len(low):
            raise EOFError
        places = self._snapshot.places_of(ids)
        places[np.isin(ids, short_ids(shard.retired))] = -1
        return _Part(file, places, low, step, offset)
