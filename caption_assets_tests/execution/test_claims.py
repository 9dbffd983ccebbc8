import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from caption_assets.execution.worker.events import Event, EventReader, EventWriter
from caption_assets.execution.worker.job import ShardWork, WorkQueue, to_ranges
from caption_assets.store.schemas import RESIZED_GROUP_ROWS

ROWS = st.one_of(st.sets(st.integers(0, 200)).map(sorted), st.integers(0, 400).map(range))


@given(st.lists(st.tuples(ROWS, st.integers(0, 3)), max_size=4), st.integers(1, 5))
def test_every_row_is_claimed_by_exactly_one_rank_while_work_is_still_being_put(shards, ranks):
    work = [
        ShardWork(
            key=str(key),
            fingerprint="f",
            rows=to_ranges(list(rows[suspects:])),
            suspects=to_ranges(list(rows[:suspects])),
        )
        for key, (rows, suspects) in enumerate(shards)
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

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(ranks) as pool:
        by_rank, queue = pool.map(rank, [Path(folder)] * ranks), WorkQueue(Path(folder))
        for shard in work:
            queue.put(shard.model_dump_json())
        queue.close()
        taken = [claim for claims in by_rank for claim in claims]
        assert not list(Path(folder).glob("work-*"))
    assert sorted((int(c.shard.key), row, c.alone) for c in taken for row in c.rows) == [
        (key, row, index < suspects)
        for key, (rows, suspects) in enumerate(shards)
        for index, row in enumerate(rows)
    ]
    assert all(len(claim.rows) == 1 for claim in taken if claim.alone)
    assert all(r[0] // RESIZED_GROUP_ROWS == r[-1] // RESIZED_GROUP_ROWS for _, r, _ in taken)


def test_half_a_line_is_no_event_yet(tmp_path):
    reader = EventReader(tmp_path)
    EventWriter(tmp_path, 0).send(Event("committed", "000001", 3))
    with (tmp_path / "events-0.jsonl").open("a") as stream:
        print('{"kind": "loa', end="", file=stream, flush=True)
        assert [(event.kind, event.count) for event in reader.read()] == [("committed", 3)]
        print('ded"}', file=stream, flush=True)
    assert [event.kind for event in reader.read()] == ["loaded"]
