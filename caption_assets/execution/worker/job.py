"""A job and its queue of work. Each rank claims the next few rows, so a slow one takes fewer."""

import contextlib
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple, Self

import filelock
from pydantic import BaseModel

from caption_assets.config.schema import CaptionerSettings
from caption_assets.store.schemas import RESIZED_GROUP_ROWS

_CURSOR = struct.Struct("qq")  # where the current shard starts, and how many rows are claimed


class ShardWork(BaseModel):
    """What one shard lacks."""

    key: str
    fingerprint: str  # of the results
    rows: list[tuple[int, int]]  # half-open ranges of the shard's rows
    suspects: list[tuple[int, int]] = []  # and of those that are to run alone
    failed: dict[str, int] = {}  # how often, by id, for those that failed in earlier runs
    prompts: list[str] = []  # rendered, each once
    prompt_of: dict[int, int] = {}  # an index into `prompts` by row, where it is not 0
    captions: dict[str, bool] = {}  # to score: `first_sentence`, by their fingerprint
    chunks: list[str] = []  # of its scores, which may be newer than a rank's listing

    @property
    def count(self) -> int:
        return sum(stop - start for start, stop in self.rows + self.suspects)


class Job(BaseModel):
    """All that ranks need to load their model. Their work follows in a `WorkQueue`."""

    store: str
    resize: str  # fingerprint
    model: str  # a local folder, or python:module:attribute
    settings: CaptionerSettings
    images: int  # that it may get, at most
    kind: Literal["caption", "score"] = "caption"
    nodes: int = 1  # that work side by side
    # The node fills these in, and `model` if it is empty.
    device: str = "auto"
    ranks: int = 1
    threads: int = 1  # for each rank
    sharing: int = 1  # ranks on one device

    def save(self, folder: Path) -> None:
        (folder / "job.json").write_text(self.model_dump_json(), encoding="utf-8")

    @classmethod
    def load(cls, folder: Path) -> Self:
        return cls.model_validate_json((folder / "job.json").read_bytes())


def to_ranges(rows: list[int]) -> list[tuple[int, int]]:
    """[1, 2, 3, 7] -> [(1, 4), (7, 8)]"""
    ranges: list[tuple[int, int]] = []
    for row in rows:
        start = ranges.pop()[0] if ranges and ranges[-1][1] == row else row
        ranges.append((start, row + 1))
    return ranges


class Claim(NamedTuple):
    shard: ShardWork
    rows: range  # within one row group
    alone: bool  # a suspect, which is to run with nothing else in flight


class WorkQueue:
    """A folder that the node adds shards to while its ranks claim their rows.

    Rows are counted through all the shards. Each shard's file is named for the count at which it
    starts, and goes once its last row is claimed.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._queued = 0
        self._shard: tuple[int, ShardWork] | None = None  # the latest read, with its start

    def put(self, line: str) -> None:
        """`line` is a `ShardWork` as JSON."""
        (self._folder / f"work-{self._queued}").write_text(line, encoding="utf-8")
        self._queued += ShardWork.model_validate_json(line).count
        with (self._folder / "queued").open("ab") as counter:
            counter.truncate(self._queued)  # the count is the file's size, which one call sets

    def close(self) -> None:
        (self._folder / "closed").touch()

    @property
    def closed(self) -> bool:
        """Whether all the work has been put. Some may be unclaimed."""
        return (self._folder / "closed").exists()

    def claim(self, ranks: int) -> Claim | None:
        """The next few rows, or None if there are none just now."""
        with _locked(self._folder / "cursor") as cursor:
            start, taken = _CURSOR.unpack(os.read(cursor, _CURSOR.size) or bytes(_CURSOR.size))
            counter = self._folder / "queued"
            if not counter.exists() or not (left := counter.stat().st_size - taken):
                return None
            file = self._folder / f"work-{start}"
            if self._shard is None or self._shard[0] != start:
                self._shard = start, ShardWork.model_validate_json(file.read_bytes())
            # Claims shrink toward the end, so the ranks finish together.
            claim = _next_rows(self._shard[1], taken - start, max(1, left // (4 * ranks)))
            taken += len(claim.rows)
            finished = taken == start + claim.shard.count
            os.pwrite(cursor, _CURSOR.pack(taken if finished else start, taken), 0)
            if finished:
                file.unlink()
            return claim


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o644)
    try:
        filelock.lock_descriptor(descriptor, poll_interval=0.001)
        yield descriptor
    finally:
        filelock.unlock_descriptor(descriptor)  # closing would not, if a plug-in has forked
        os.close(descriptor)


def _next_rows(shard: ShardWork, taken: int, most: int) -> Claim:
    """Suspects come first, and one by one."""
    for index, (start, stop) in enumerate(shard.suspects + shard.rows):
        if (first := start + taken) < stop:
            alone = index < len(shard.suspects)
            group_end = (first // RESIZED_GROUP_ROWS + 1) * RESIZED_GROUP_ROWS
            end = min(first + (1 if alone else most), stop, group_end)
            return Claim(shard, range(first, end), alone)
        taken -= stop - start
    raise AssertionError("the cursor lies past the shard's rows")
