"""Shares a job's rows among its ranks: each takes the next few, so a slow one takes fewer."""

import bisect
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

import filelock

from caption_assets.store.schemas import RESIZED_GROUP_ROWS
from caption_assets.worker.job import Job, ShardWork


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
