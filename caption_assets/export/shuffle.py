"""Shuffles a stream that may be far larger than memory, and can be read only in its own order.

Each sample has a place, which is a hash of the seed and its id. The samples are dealt to piles on
disk by the first byte of that, and then each pile is read back in order of place.
"""

import contextlib
import hashlib
import os
import pickle
import struct
import tempfile
from collections.abc import Container, Generator, Iterable, Iterator
from pathlib import Path
from typing import IO

from caption_assets.export.samples import Sample
from caption_assets.stages.progress import Progress

_PILES = 128  # all are open at once, and macOS allows a process 256 files
_HEADER = struct.Struct("16sQ")  # a sample's place, and its size in bytes


def shuffled(
    samples: Iterable[Sample], seed: int, first: Container[str], folder: Path, progress: Progress
) -> Generator[Sample, None, None]:
    """The ids in `first` lead. The piles lie in `folder`, and each is freed once it is read."""
    with contextlib.ExitStack() as stack:
        piles = [stack.enter_context(tempfile.TemporaryFile(dir=folder)) for _ in range(_PILES)]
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
