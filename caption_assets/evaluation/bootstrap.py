"""The difference between two sets of captions in one metric, with a paired bootstrap interval."""

import math
from statistics import NormalDist

import numpy as np

from caption_assets.evaluation.metrics import Metric
from caption_assets.evaluation.results import EvaluationDifference

FEWEST_IMAGES = 10  # below this, resampling says little about other samples
# Chance alone puts five differences on one side 6% of the time, and six 3% of the time.
_FEWEST_THAT_DIFFER = 6
_RESAMPLES = 2000
_DRAWS_AT_ONCE = 1 << 21  # bounds the memory


def difference(
    metric: Metric, names: tuple[str, str], ours: np.ndarray, theirs: np.ndarray, seed: int
) -> EvaluationDifference | None:
    """Takes both rows' (images, counts). None if one has no value on the images that they share."""
    shared = ~(np.isnan(ours[:, 0]) | np.isnan(theirs[:, 0]))
    ours, theirs = ours[shared], theirs[shared]
    if (our_value := metric.of(ours)) is None or (their_value := metric.of(theirs)) is None:
        return None
    differing = int((ours != theirs)[:, : metric.outcomes].any(axis=1).sum())
    low = high = better = None
    if len(ours) >= FEWEST_IMAGES:
        our_sums, their_sums = np.hsplit(_resampled_sums(np.hstack([ours, theirs]), seed), 2)
        # A resample in which no object is named has no invented one either.
        gaps = np.nan_to_num(metric.value(our_sums)) - np.nan_to_num(metric.value(their_sums))
        tail = _tail(len(ours))
        low, high = np.quantile(gaps, [tail, 1 - tail]).tolist()
        if (low > 0 or high < 0) and differing >= _FEWEST_THAT_DIFFER:
            better = names[0] if (low > 0) != metric.lower_is_better else names[1]
    return EvaluationDifference(
        metric=metric.name,
        images=len(ours),
        differing=differing,
        difference=our_value - their_value,
        low=low,
        high=high,
        better=better,
    )


def _resampled_sums(counts: np.ndarray, seed: int) -> np.ndarray:
    """(resamples, counts): the sums over as many images, drawn with replacement."""
    images, rng, sums = len(counts), np.random.default_rng(seed % 2**64), []
    step = max(1, _DRAWS_AT_ONCE // images)
    for start in range(0, _RESAMPLES, step):
        block = min(step, _RESAMPLES - start)
        draws = rng.integers(images, size=(block, images)) + images * np.arange(block)[:, None]
        times = np.bincount(draws.ravel(), minlength=block * images).reshape(block, images)
        # Not `@`, whose rounding may differ between two equal columns.
        sums.append(np.einsum("ri,ic->rc", times.astype(float), counts))
    return np.vstack(sums)


def _tail(images: int) -> float:
    """2.5% or less: plain percentiles are too narrow on few images, so they widen as a t test's."""
    z, freedom = NormalDist().inv_cdf(0.975), images - 1
    t = z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)
    return NormalDist().cdf(-t * math.sqrt(images / freedom))
