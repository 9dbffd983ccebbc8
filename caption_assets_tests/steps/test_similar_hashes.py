"""The search for near hashes, against a comparison of all pairs."""

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse.csgraph import connected_components

from caption_assets.steps import similar_hashes as search


def flipped(hashes, bits, rng):
    masks = [sum(1 << int(bit) for bit in rng.choice(64, bits, replace=False)) for _ in hashes]
    return hashes ^ np.array(masks, np.uint64)


def roots(hashes, distance):
    with_a_flat_one = pa.array([*hashes.view(np.int64).tolist(), None], pa.int64())
    found = search.similar_hashes(with_a_flat_one, distance)
    return dict(zip(*found.to_pydict().values(), strict=True))


@settings(max_examples=25)
@given(st.integers(0, 999), st.integers(0, 10), st.integers(0, 60), st.integers(1, 3))
def test_the_groups_are_those_that_all_pairs_give(seed, distance, count, equal_blocks):
    rng = np.random.default_rng(seed)
    parts = [rng.integers(0, 2**64, count, dtype=np.uint64)]
    for bits in (distance, distance, distance + 1):  # chains, and a near miss
        parts.append(flipped(parts[-1][: count // 2], bits, rng))
    parts.append(rng.integers(0, 2**12, count, dtype=np.uint64))  # a crowded bucket
    hashes = np.unique(np.concatenate(parts))
    _, groups = connected_components(np.bitwise_count(hashes[:, None] ^ hashes) <= distance)
    signed = hashes.view(np.int64)
    members = [signed[groups == group].tolist() for group in set(groups)]
    with pytest.MonkeyPatch.context() as patch:  # as it searches in projects of other sizes
        patch.setattr(search, "_cost", lambda _, __, equal: equal != equal_blocks)
        found = roots(np.concatenate(parts), distance)
    assert found == {each: min(group) for group in members if group[1:] for each in group}


def test_every_pair_at_the_distance_is_found_among_100000():
    rng = np.random.default_rng(0)
    hashes = rng.integers(0, 2**64, 100_000, dtype=np.uint64)
    copies = flipped(hashes[:1000], 4, rng)
    assert roots(np.concatenate([hashes, copies]), 4).keys() == {
        *hashes[:1000].view(np.int64).tolist(),
        *copies.view(np.int64).tolist(),
    }
