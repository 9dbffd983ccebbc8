"""Groups pictures whose perceptual hashes nearly agree, without comparing all pairs."""

import numpy as np
from numpy.typing import NDArray

MOST_BITS = 4  # that differ, of 64
_TURN = 4  # bits
_NEIGHBOURS = 12


def group_alike(hashes: NDArray[np.int64]) -> dict[int, int]:
    """For each of these distinct hashes that has a near one, the least of its group.

    Two near hashes share a run of at least 12 bits. Sorted under each rotation, they lie side by
    side once a long run leads, so each is compared with its next few only.
    """
    bits, parents = hashes.view(np.uint64), dict[int, int]()

    def root(value: int) -> int:
        while (parent := parents.setdefault(value, value)) != value:
            parents[value] = parents[parent]
            value = parent
        return value

    for turn in range(0, 64, _TURN):
        turned = (bits << np.uint64(turn)) | (bits >> np.uint64(-turn % 64))
        ordered = bits[np.argsort(turned)]
        for gap in range(1, min(_NEIGHBOURS + 1, len(ordered))):
            near = np.flatnonzero(np.bitwise_count(ordered[:-gap] ^ ordered[gap:]) <= MOST_BITS)
            for pair in ordered.view(np.int64)[np.stack([near, near + gap], 1)].tolist():
                low, high = sorted(map(root, pair))
                parents[high] = low
    return {value: root(value) for value in list(parents)}
