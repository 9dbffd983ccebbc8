import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from caption_assets.config.schema import CaptionerSettings
from caption_assets.execution.worker.events import Event, EventReader, EventWriter
from caption_assets.execution.worker.job import Job, ShardWork, claims, to_ranges
from caption_assets.store.schemas import RESIZED_GROUP_ROWS

ROWS = st.one_of(st.sets(st.integers(0, 200)).map(sorted), st.integers(0, 400).map(range))


@given(st.lists(ROWS, max_size=4), st.integers(1, 5))
def test_every_row_is_claimed_by_exactly_one_rank(shards, ranks):
    work = [
        ShardWork(key=str(key), source="s", fingerprint="f", rows=to_ranges(list(rows)))
        for key, rows in enumerate(shards)
    ]
    job = Job(
        **dict.fromkeys(("store", "resize", "model", "device"), ""),
        settings=CaptionerSettings(name="a", model="m"),
        labels={},
        shards=work,
        ranks=ranks,
        threads=1,
    )
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(ranks) as pool:
        by_rank = pool.map(lambda _: list(claims(job, Path(folder))), range(ranks))
        taken = [claim for rank in by_rank for claim in rank]
    assert sorted((int(shard.key), row) for shard, rows in taken for row in rows) == [
        (key, row) for key, rows in enumerate(shards) for row in rows
    ]
    assert all(r[0] // RESIZED_GROUP_ROWS == r[-1] // RESIZED_GROUP_ROWS for _, r in taken)


def test_half_a_line_is_no_event_yet(tmp_path):
    reader = EventReader(tmp_path)
    EventWriter(tmp_path, 0).send(Event("committed", "000001", 3))
    with (tmp_path / "events-0.jsonl").open("a") as stream:
        print('{"kind": "loa', end="", file=stream, flush=True)
        assert [(event.kind, event.count) for event in reader.read()] == [("committed", 3)]
        print('ded"}', file=stream, flush=True)
    assert [event.kind for event in reader.read()] == ["loaded"]
