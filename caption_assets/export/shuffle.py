"""Shuffles any number of samples, through temporary files."""

import contextlib
import hashlib
import os
import pickle
import struct
import tempfile
from collections.abc import Container, Generator, Iterable, Iterator
from pathlib import Path
from typing import IO

import duckdb

from caption_assets.export.extras import Extras
from caption_assets.export.samples import Sample
from caption_assets.sql import read_sql
from caption_assets.steps.progress import Progress

_FIRST_SAMPLES = 5  # from which `datasets` takes the types, given tars without their card
_PILES = 128  # all are open at once, and macOS allows a process 256 files
_BUFFER_BYTES = 8192  # of each pile. Python 3.14 would take 16 times as much
_HEADER = struct.Struct("16sQ")  # a sample's place, and its size in bytes


def shuffled(
    samples: Iterable[Sample], seed: int, first: Container[str], folder: Path, progress: Progress
) -> Generator[Sample, None, None]:
    """The ids in `first` lead. The piles lie in `folder`, and each is freed once it is read."""
    with contextlib.ExitStack() as stack:
        piles = [
            stack.enter_context(tempfile.TemporaryFile(buffering=_BUFFER_BYTES, dir=folder))
            for _ in range(_PILES)
        ]
        count = 0
        for sample in samples:
            hashed = hashlib.sha256(f"{seed} {sample.id}".encode()).digest()
            place, data = bytes(16) if sample.id in first else hashed, pickle.dumps(sample)
            piles[place[0] * _PILES // 256].writelines([_HEADER.pack(place, len(data)), data])
            count += 1
        progress.begin("Shuffling", count)
        for pile in piles:
            for sample in _in_order(pile):
                progress.advance(1)
                yield sample
            pile.close()


def _in_order(pile: IO[bytes]) -> Iterator[Sample]:
    """Holds the pile's index in memory, and one sample."""
    index = []
    pile.seek(0)
    while header := pile.read(_HEADER.size):
        place, size = _HEADER.unpack(header)
        index.append((place, pile.tell()))
        pile.seek(size, os.SEEK_CUR)
    for _, offset in sorted(index):
        pile.seek(offset)
        yield pickle.load(pile)


def fullest(database: duckdb.DuckDBPyConnection, extras: Extras, split: str | None) -> set[str]:
    """The ids of at most five images of a split, which between them show the columns' types."""
    if not extras.schema:
        [ids] = database.sql(read_sql("export/fullest"), params={"split": split}).fetchall()
        return set(filter(None, ids))
    # There are more than five such columns, so each pick fills the most that are still empty.
    columns = ["label", "source_text", "score", "flags", *extras.schema.names]
    paths = [*([name] for name in columns), *map(list, extras.fields().values())]
    values = ", ".join(".".join(map(_quoted, path)) + "::varchar" for path in paths)
    sql = read_sql("export/filled").format(values=values)
    filled = {
        id: {place for place, is_filled in enumerate(pattern) if is_filled}
        for pattern, id in database.sql(sql, params={"split": split}).fetchall()
    }
    first, shown = set[str](), set[int]()
    for _ in range(_FIRST_SAMPLES):
        best = max(filled, key=lambda id: len(filled[id] - shown))
        if not first or filled[best] - shown:
            first.add(best)
            shown.update(filled[best])
    return first


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
