"""Reads the resized JPEGs of a snapshot's images. Neighbours share a read."""

import contextlib
import functools

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from caption_assets import images
from caption_assets.errors import UsageError
from caption_assets.review.snapshot import Snapshot
from caption_assets.store.files import Files
from caption_assets.store.schemas import RESIZED_GROUP_ROWS
from caption_assets.store.store import resized_file

_QUALITY = 85


class Pictures:
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot, files = snapshot, snapshot.workspace.files
        self._ids = functools.lru_cache(256)(functools.partial(_read_ids, files))
        self._group = functools.lru_cache(8)(functools.partial(_read_group, files))

    def read(self, image_id: str, side: int | None) -> bytes:
        if side is not None and side < 1:
            raise UsageError(f"side must be at least 1, not {side}.")
        place = self._snapshot.place(image_id)
        shard = self._snapshot.images(np.array([place]), "shard")[place]["shard"]
        name = resized_file(self._snapshot.workspace.resize, shard)
        if not (jpeg := self._find(name, image_id)):  # the file may have been written anew
            self._ids.cache_clear()
            self._group.cache_clear()
            jpeg = self._find(name, image_id)
        if not jpeg:
            raise UsageError("That image has no resized picture. `caption-assets run` makes them.")
        return jpeg if side is None else images.thumbnail(jpeg, side, _QUALITY)

    def _find(self, name: str, image_id: str) -> bytes | None:
        with contextlib.suppress(FileNotFoundError):
            if (row := pc.index(self._ids(name), image_id).as_py()) >= 0:
                group = self._group(name, row // RESIZED_GROUP_ROWS)
                if (offset := pc.index(group["image_id"], image_id).as_py()) >= 0:
                    return (group["image"][offset].as_py() or {}).get("bytes")
        return None


def _read_ids(files: Files, name: str) -> pa.Array:
    return files.read_table(name, ["image_id"])["image_id"].combine_chunks()


def _read_group(files: Files, name: str, group: int) -> pa.Table:
    with files.parquet(name) as file:
        return file.read(["image_id", "image"], group)
