import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from caption_assets.execution.worker.events import Event, EventReader, EventWriter
from caption_assets.execution.worker.job import ShardWork, WorkQueue, encode_work, to_ranges
from caption_assets.store.schemas import RESIZED_GROUP_ROWS

ROWS = st.one_of(st.sets(st.integers(0, 200)).map(sorted), st.integers(0, 400).map(range))
PARTS = st.lists(st.tuples(ROWS, st.integers(0, 3)), min_size=1, max_size=3)  # by captioner


@given(st.lists(PARTS, max_size=4), st.integers(1, 5))
def test_each_picture_goes_to_one_rank_for_all_that_lack_it_while_work_is_being_put(shards, ranks):
    def work(key):
        return [
            ShardWork(
                key=str(key),
                owner=str(owner),
                fingerprint="f",
                rows=to_ranges(list(rows[suspects:])),
                suspects=to_ranges(list(rows[:suspects])),
            )
            for owner, (rows, suspects) in enumerate(shards[key])
            if rows
        ]

    def rank(folder):
        queue, claims = WorkQueue(folder), []
        while True:
            closed = queue.closed
            if claim := queue.claim(ranks):
                claims.append(claim)
            elif closed:
                return claims
            else:
                time.sleep(0.001)

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(ranks) as pool:
        by_rank, queue = pool.map(rank, [Path(folder)] * ranks), WorkQueue(Path(folder))
        for parts in filter(None, map(work, range(len(shards)))):
            queue.put(encode_work(parts))
        queue.close()
        taken = [claim for claims in by_rank for claim in claims]
        assert not list(Path(folder).glob("work-*"))
    claimed = [
        (int(part.key), int(part.owner), row, alone)
        for parts, rows, alone in taken
        for part in parts
        for row in rows
    ]
    assert sorted(claimed) == [
        (key, owner, row, index < suspects)
        for key, parts in enumerate(shards)
        for owner, (rows, suspects) in enumerate(parts)
        for index, row in enumerate(rows)
    ]
    pictures = [(parts[0].key, row) for parts, rows, alone in taken if not alone for row in rows]
    assert len(pictures) == len(set(pictures))
    assert all(len(rows) == len(parts) == 1 for parts, rows, alone in taken if alone)
    assert all(r[0] // RESIZED_GROUP_ROWS == r[-1] // RESIZED_GROUP_ROWS for _, r, _ in taken)


def test_half_a_line_is_no_event_yet(tmp_path):
    reader = EventReader(tmp_path)
    EventWriter(tmp_path, 0).send(Event("committed", "000001", 3))
    with (tmp_path / "events-0.jsonl").open("a") as stream:
        print('{"kind": "loa', end="", file=stream, flush=True)
        assert [(event.kind, event.count) for event in reader.read()] == [("committed", 3)]
        print('ded"}', file=stream, flush=True)
    assert [event.kind for event in reader.read()] == ["loaded"]
