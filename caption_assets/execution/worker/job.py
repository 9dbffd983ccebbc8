"""Shares a job's rows among its ranks: each takes the next few, so a slow one takes fewer."""

import bisect
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, Self

import filelock
from pydantic import BaseModel

from caption_assets.config.schema import CaptionerSettings
from caption_assets.store.schemas import RESIZED_GROUP_ROWS


class ShardWork(BaseModel):
    key: str
    source: str
    fingerprint: str
    rows: list[tuple[int, int]]  # half-open ranges of the shard's rows to caption
    suspects: list[tuple[int, int]] = []  # and of those that are to run alone
    failed: dict[str, int] = {}  # how often, by id, for those that failed in earlier runs
    captions: dict[str, bool] = {}  # to score: `first_sentence`, by their fingerprint

    @property
    def count(self) -> int:
        return sum(stop - start for start, stop in self.rows + self.suspects)


class Job(BaseModel):
    store: str
    resize: str  # fingerprint
    model: str  # a local folder, or python:module:attribute
    settings: CaptionerSettings
    labels: dict[str, dict[str, str]]  # by source
    shards: list[ShardWork]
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


def claims(job: Job, folder: Path, *, suspects: bool = False) -> Iterator[tuple[ShardWork, range]]:
    """Claims one range of rows at a time, when it is asked for. Suspects come one by one."""
    spans = [(s, range(*rows)) for s in job.shards for rows in (s.suspects if suspects else s.rows)]
    ends = list(itertools.accumulate(len(rows) for _, rows in spans))
    with open(folder / ("tried" if suspects else "claimed"), "a+b", buffering=0) as counter:
        while True:
            # The count of claimed rows is the file's size, which one call sets atomically.
            filelock.lock_descriptor(counter.fileno(), poll_interval=0.001)
            taken = os.fstat(counter.fileno()).st_size
            index = bisect.bisect_right(ends, taken)
            if index == len(spans):
                return
            shard, rows = spans[index]
            start = rows.stop - (ends[index] - taken)
            # Claims shrink toward the end, so the ranks finish together.
            size = 1 if suspects else max(1, (ends[-1] - taken) // (4 * job.ranks))
            group_end = (start // RESIZED_GROUP_ROWS + 1) * RESIZED_GROUP_ROWS
            stop = min(start + size, rows.stop, group_end)
            counter.truncate(taken + stop - start)
            filelock.unlock_descriptor(counter.fileno())
            yield shard, range(start, stop)
