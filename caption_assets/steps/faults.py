"""The fault policy: what is tried again, and whether an image, a shard or the step has failed.

An image that is in flight at a crash gets a strike. With enough of them it runs alone, and if it
crashes the worker then too, it has failed. A pre-empted machine so costs no shard its attempts.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from caption_assets.config.schema import Compute
from caption_assets.errors import Unavailable
from caption_assets.execution.worker.events import Event
from caption_assets.store.files import DamagedFile

T = TypeVar("T")


def retried(compute: Compute, work: Callable[..., T], *arguments: object) -> T:
    """Calls `work` again after an I/O error, but for a damaged file. Raises the last error."""
    for attempt in range(1, compute.max_attempts):
        try:
            return work(*arguments)
        except DamagedFile:
            raise
        except (OSError, MemoryError):
            time.sleep(compute.backoff(attempt))
    return work(*arguments)


MOST_ISOLATED = 10  # in one shard, or in a row with no result between them


@dataclass
class LaunchRecord:
    """What one launch was given for one step, and what its events have said."""

    left: dict[str, int] = field(default_factory=dict)  # images, by shard
    committed: int = 0
    crash: str | None = None
    node_lost: bool = False  # so nothing is known of its ranks
    errors: dict[str, str] = field(default_factory=dict)  # by shard
    damaged: set[str] = field(default_factory=set)  # shards whose error is a damaged file
    # What each rank has in flight, by its process id.
    claims: dict[int, list[Event]] = field(default_factory=lambda: defaultdict(list))

    @property
    def backlog(self) -> int:
        """How many images it is still working on."""
        return sum(count for shard, count in self.left.items() if shard not in self.errors)

    @property
    def in_flight(self) -> list[Event]:
        return [
            claim for held in self.claims.values() for claim in held if claim.shard in self.left
        ]

    @property
    def began(self) -> bool:
        """Whether the launch got as far as an image."""
        return bool(self.committed or self.in_flight)

    def update(self, event: Event) -> None:
        if event.kind in ("claimed", "trying"):
            self.claims[event.pid].append(event)
        elif event.kind in ("committed", "skipped"):
            if event.kind == "committed":
                self.committed += event.count
            self.left[event.shard] -= event.count
            if not self.left[event.shard]:
                del self.left[event.shard]
                for held in self.claims.values():
                    held[:] = [claim for claim in held if claim.shard != event.shard]
        elif event.kind in ("idle", "stopped"):
            self.claims.pop(event.pid, None)
        elif event.kind == "shard_error":
            self.errors.setdefault(event.shard, event.message)
            if event.file:
                self.damaged.add(event.shard)
        elif event.kind in ("crashed", "ended") and event.message:
            self.node_lost = event.kind == "ended" and not self.crash
            self.crash = self.crash or event.message


@dataclass
class Verdict:
    guilty: list[tuple[str, int]]  # the shard and row of each image that crashed alone
    given_up: dict[str, str]  # the reason, by shard
    setbacks: int  # how often in a row the same thing has gone wrong, for the backoff
    never_starts: bool = False  # launch after launch has crashed before its first image


class FaultPolicy:
    """Remembers the faults of one step in one run."""

    def __init__(self, max_attempts: int) -> None:
        self._max_attempts = max_attempts
        self._strikes: dict[str, Counter[int]] = defaultdict(Counter)  # by shard and row
        self._attempts: Counter[str] = Counter()
        self._fruitless: Counter[str] = Counter()  # launches in a row that began no image
        self._isolated: Counter[str] = Counter()
        self._in_a_row = 0

    def suspects(self, shard: str) -> set[int]:
        """The rows that are to run alone."""
        least = max(1, self._max_attempts - 1)
        return {row for row, count in self._strikes[shard].items() if count >= least}

    def distrust(self, shard: str, row: int) -> None:
        """For an image that was isolated in an earlier run."""
        self._strikes[shard][row] = self._max_attempts

    def judge(self, record: LaunchRecord, others_began: bool = False) -> Verdict:
        """For a launch that has ended with work left.

        With `others_began`, it got as far as an image of another captioner that shares it.
        """
        claims, began = record.in_flight, record.began or others_began
        for claim in claims:
            self._strikes[claim.shard].update(range(claim.row, claim.row + max(1, claim.count)))
        if record.committed:
            self._in_a_row = 0
        alone = [(c.shard, c.row) for c in claims if c.kind == "trying"]
        if record.node_lost:  # once is pre-emption; with one image again and again, it is not
            alone = [(s, row) for s, row in alone if self._strikes[s][row] > 2 * self._max_attempts]
        verdict = Verdict(alone, {}, 0)
        for shard in record.left:
            reason = record.errors.get(shard)
            if reason or not record.crash:
                self._attempts[shard] += 1
                count = self._attempts[shard]
            else:
                count = self._fruitless[shard] = 0 if began else self._fruitless[shard] + 1
                verdict.never_starts |= count >= self._max_attempts
            if count >= self._max_attempts or shard in record.damaged:
                silent = "the captioner gave no result for some images"
                verdict.given_up[shard] = reason or record.crash or silent
            else:
                verdict.setbacks = max(verdict.setbacks, count)
        return verdict

    def isolated(self, shard: str, reason: str) -> str | None:
        """Counts a newly failed image. Returns why its shard is given up, if it is."""
        self._isolated[shard] += 1
        self._in_a_row += 1
        if self._in_a_row >= MOST_ISOLATED:
            raise Unavailable(
                f"Stopped, as {MOST_ISOLATED} images in a row crashed the worker, so the fault is "
                f"hardly theirs: {reason}"
            )
        if self._isolated[shard] >= MOST_ISOLATED:
            return f"{MOST_ISOLATED} of its images crashed the worker: {reason}"
        return None
