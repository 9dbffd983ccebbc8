"""The frozen description of one launch, which every rank reads."""

from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel

from caption_assets.config.schema import CaptionerSettings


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
