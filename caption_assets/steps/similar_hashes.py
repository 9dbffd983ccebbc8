"""Groups perceptual hashes that differ in few bits. It finds every such pair."""

import itertools
import math
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Indices = NDArray[np.intp]
_SORT_COST = 4  # of one hash, in comparisons of two


def similar_hashes(phashes: pa.Array | pa.ChunkedArray, distance: int) -> pa.Table:
    """Each `phash` that has another within `distance` bits, with its `root`.

    That is the least hash of its group, to which a chain of such pairs leads.
    """
    hashes = np.sort(pc.unique(phashes).drop_null().to_numpy())
    roots = np.arange(len(hashes))
    for left, right in _near_pairs(hashes.view(np.uint64), distance):
        _join(roots, left, right)
    grouped = np.bincount(roots, minlength=len(roots))[roots] > 1
    return pa.table({"phash": hashes[grouped], "root": hashes[roots[grouped]]})


def _near_pairs(hashes: NDArray[np.uint64], distance: int) -> Iterator[tuple[Indices, Indices]]:
    """The indices of all near pairs, some more than once.

    Cut into `distance + equal` blocks, two near hashes agree in `equal` of them. So for each choice
    of that many blocks, only hashes that agree in those are compared (Manku and others, 2007).
    """
    count = len(hashes)
    equal = min(range(1, 6), key=lambda equal: _cost(count, distance, equal))
    blocks = np.array_split(np.arange(64), distance + equal)
    index_bits, indices = np.uint64(count.bit_length()), np.arange(count, dtype=np.uint64)
    for chosen in itertools.combinations(blocks, equal):
        mask = np.uint64(sum(1 << int(bit) for block in chosen for bit in block))
        # Sorting one integer, with a hash of the blocks above the index, is faster than `argsort`.
        mixed = (hashes & mask) * np.uint64(0x9E3779B97F4A7C15)
        mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
        packed = np.sort(mixed >> index_bits << index_bits | indices)
        keys = packed >> index_bits
        order = (packed - (keys << index_bits)).astype(np.intp)
        ordered, continues = hashes[order], np.append(keys[:-1] == keys[1:], False)
        starts, gap, found = np.flatnonzero(continues), 1, []
        while len(starts):  # those whose bucket reaches `gap` places further
            near = starts[np.bitwise_count(ordered[starts] ^ ordered[gap:][starts]) <= distance]
            found.append(order[np.stack([near, near + gap])])
            starts, gap = starts[continues[gap:][starts]], gap + 1
            if not len(starts) or gap % 16 == 0:
                left, right = np.concatenate(found, axis=1)
                yield left, right
                found.clear()


def _cost(count: int, distance: int, equal: int) -> float:
    """For each hash. Photos' hashes are not uniform, so only nine bits in ten count."""
    bucket = count / 2 ** (0.9 * 64 * equal / (distance + equal))
    return math.comb(distance + equal, equal) * (_SORT_COST + bucket / 2)


def _join(roots: Indices, left: Indices, right: Indices) -> None:
    """Merges the pairs' groups. Before and after, each entry is the least index of its group."""
    while (apart := roots[left] != roots[right]).any():
        left, right = roots[left[apart]], roots[right[apart]]
        np.minimum.at(roots, np.maximum(left, right), np.minimum(left, right))
        while not np.array_equal(above := roots[roots], roots):
            roots[:] = above
