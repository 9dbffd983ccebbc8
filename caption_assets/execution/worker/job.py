"""A job and its queue of work. Each rank claims the next few rows, so a slow one takes fewer."""

import contextlib
import itertools
import os
import struct
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple, Self

import filelock
from pydantic import BaseModel, TypeAdapter

from caption_assets.config.schema import CaptionerSettings
from caption_assets.store.schemas import RESIZED_GROUP_ROWS

_CURSOR = struct.Struct("qq")  # where the current shard starts, and how many rows are claimed


class ShardWork(BaseModel):
    """What one shard lacks for one step."""

    key: str
    owner: str = ""  # the step's name in its launch: a captioner's, if it is one
    fingerprint: str  # of the results
    rows: list[tuple[int, int]]  # half-open ranges of the shard's rows
    suspects: list[tuple[int, int]] = []  # and of those that are to run alone
    failed: dict[str, int] = {}  # how often, by id, for those that failed in earlier runs
    prompts: list[str] = []  # rendered, each once
    prompt_of: dict[int, int] = {}  # an index into `prompts` by row, where it is not 0
    claims: str = ""  # the fingerprint of their claims, if a captioner verifies its own captions
    captions: dict[str, bool] = {}  # to score: `first_sentence`, by their fingerprint
    chunks: list[str] = []  # of its scores, which may be newer than a rank's listing

    @property
    def count(self) -> int:
        return sum(stop - start for start, stop in self.rows + self.suspects)


# A line of work has one part for each step of the launch that lacks something in the same shard.
_PARTS = TypeAdapter(list[ShardWork])


def encode_work(parts: list[ShardWork]) -> str:
    return _PARTS.dump_json(parts).decode()


def decode_work(line: str | bytes) -> list[ShardWork]:
    return _PARTS.validate_json(line)


class Job(BaseModel):
    """All that ranks need to load their model. Their work follows in a `WorkQueue`."""

    store: str
    resize: str  # fingerprint
    model: str  # a local folder, or python:module:attribute
    settings: CaptionerSettings
    images: int  # that it may get, at most
    others: list[CaptionerSettings] = []  # more captioners that the loaded model serves
    kind: Literal["caption", "verify", "score"] = "caption"
    nodes: int = 1  # that work side by side
    # The node fills these in, and `model` if it is empty.
    device: str = "auto"
    ranks: int = 1
    threads: int = 1  # for each rank
    sharing: int = 1  # ranks on one device

    @property
    def load_settings(self) -> CaptionerSettings:
        """An engine sizes its cache by them, so they have the longest reply of all captioners."""
        longest = max(each.max_new_tokens for each in (self.settings, *self.others))
        return self.settings.model_copy(update={"max_new_tokens": longest})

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
    parts: list[ShardWork]  # of one shard. Each lacks all of the rows
    rows: range
    alone: bool  # a suspect, which is to run with nothing else in flight


class WorkQueue:
    """A folder that the node adds shards to while its ranks claim their rows.

    A row is claimed once, for all the captioners that lack it, so one rank gets all of a picture's
    requests. Rows are counted through all the shards. Each shard's file is named for the count at
    which it starts, and goes once its last row is claimed.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._queued = 0
        self._shard: tuple[int, list[Claim]] | None = None  # the latest read, with its start

    def put(self, line: str) -> None:
        """`line` comes from `encode_work`."""
        (self._folder / f"work-{self._queued}").write_text(line, encoding="utf-8")
        self._queued += sum(len(span.rows) for span in _spans(decode_work(line)))
        with (self._folder / "queued").open("ab") as counter:
            counter.truncate(self._queued)  # the count is the file's size, which one call sets

    def drop(self, owner: str) -> None:
        """Tells the ranks to skip this captioner's work from now on."""
        with (self._folder / "dropped").open("a", encoding="utf-8") as names:
            names.write(f"{owner}\n")

    @property
    def dropped(self) -> list[str]:
        file = self._folder / "dropped"
        return file.read_text(encoding="utf-8").split("\n")[:-1] if file.exists() else []

    def close(self) -> None:
        (self._folder / "closed").touch()

    @property
    def closed(self) -> bool:
        """Whether all the work has been put. Some may be unclaimed."""
        return (self._folder / "closed").exists()

    def claim(self, ranks: int) -> Claim | None:
        """The next few rows, within one row group, or None if there are none just now."""
        with _locked(self._folder / "cursor") as cursor:
            start, taken = _CURSOR.unpack(os.read(cursor, _CURSOR.size) or bytes(_CURSOR.size))
            counter = self._folder / "queued"
            if not counter.exists() or not (left := counter.stat().st_size - taken):
                return None
            file = self._folder / f"work-{start}"
            if self._shard is None or self._shard[0] != start:
                self._shard = start, _spans(decode_work(file.read_bytes()))
            # Claims shrink toward the end, so the ranks finish together.
            spans = self._shard[1]
            claim = _next_rows(spans, taken - start, max(1, left // (4 * ranks)))
            taken += len(claim.rows)
            finished = taken == start + sum(len(span.rows) for span in spans)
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


def _spans(parts: list[ShardWork]) -> list[Claim]:
    """A shard's work in the order of claiming: each part's suspects, then the rows of all parts.

    If a lacks rows 0-5 and b rows 3-8, those are 0-2 for a, 3-5 for both, and 6-8 for b.
    """
    spans = [Claim([part], range(*rows), True) for part in parts for rows in part.suspects]
    edges: dict[int, set[int]] = defaultdict(set)  # by row, the parts that start or stop there
    for index, part in enumerate(parts):
        for row in itertools.chain.from_iterable(part.rows):
            edges[row] ^= {index}
    lacking: set[int] = set()
    for start, stop in itertools.pairwise(sorted(edges)):
        lacking ^= edges[start]
        if lacking:
            spans.append(Claim([parts[i] for i in sorted(lacking)], range(start, stop), False))
    return spans


def _next_rows(spans: list[Claim], taken: int, most: int) -> Claim:
    """Suspects go one by one."""
    for parts, rows, alone in spans:
        if taken < len(rows):
            first = rows[taken]
            group_end = (first // RESIZED_GROUP_ROWS + 1) * RESIZED_GROUP_ROWS
            end = min(first + (1 if alone else most), rows.stop, group_end)
            return Claim(parts, range(first, end), alone)
        taken -= len(rows)
    raise AssertionError("the cursor lies past the shard's rows")
