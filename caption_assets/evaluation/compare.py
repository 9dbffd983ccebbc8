"""Chooses each row's baseline, and says which of the two is better."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from caption_assets.errors import UsageError
from caption_assets.evaluation import bootstrap
from caption_assets.evaluation.metrics import BLEU, CHAIR_I, CIDER, METRICS, Counts
from caption_assets.evaluation.results import (
    EvaluationComparison,
    EvaluationDifference,
    EvaluationRow,
)
from caption_assets.evaluation.sample import Captions

_OVERLAP = (CIDER.name, BLEU.name)
_WIDE = 0.8  # of the most images that any captioner has: a redo of a few is nobody's baseline


@dataclass(frozen=True)
class Measured:
    captions: Captions
    row: EvaluationRow
    counts: Counts
    overlong: bool  # too long for CIDEr and BLEU to judge by these references


def comparisons(
    rows: Sequence[Measured], baseline: str | None, across_variants: bool, seed: int
) -> Iterator[EvaluationComparison]:
    """By default, pruned captions meet their whole ones, and others the best captioner."""
    rows = [each for each in rows if each.row.images]
    named = {each.row.name: each for each in rows}
    if baseline is not None and baseline not in named:
        raise UsageError(
            f"The baseline {baseline!r} has no captions in this sample. Give --baseline one of: "
            f"{', '.join(named)}."
        )
    for each in rows:
        if baseline is not None:
            other: Measured | None = named[baseline]
        elif each.row.kind == "pruned":
            other = named.get(each.captions.captioner or "")
        elif across_variants:
            other = _best(rows)
        elif each.row.variant:
            other = _best([rival for rival in rows if rival.row.variant == each.row.variant])
        else:
            other = None
        if other and other is not each:
            yield _compare(each, other, seed)


def _best(rows: Sequence[Measured]) -> Measured | None:
    """The captioner with the highest CIDEr, or the lowest CHAIRi if CIDEr cannot judge any."""
    captioners = [each for each in rows if each.row.kind == "captioner"]
    most = max((each.row.images for each in captioners), default=0)
    wide = [each for each in captioners if each.row.images >= _WIDE * most]
    by_cider = any(each.row.cider is not None and not each.overlong for each in wide)
    if not by_cider and any(CHAIR_I.name in each.counts for each in wide):
        return min(wide, key=lambda each: 1 if each.row.chair_i is None else each.row.chair_i)
    return max(wide, key=lambda each: each.row.cider or 0, default=None)


def _compare(ours: Measured, theirs: Measured, seed: int) -> EvaluationComparison:
    names = ours.row.name, theirs.row.name
    both = zip(ours.captions.texts, theirs.captions.texts, strict=True)
    pairs = [pair for pair in both if None not in pair]
    unfit = _OVERLAP if ours.overlong and theirs.overlong else ()
    found = (
        bootstrap.difference(metric, names, ours.counts[name], theirs.counts[name], seed)
        for name, metric in METRICS.items()
        if name in ours.counts and name not in unfit
    )
    differences = [each for each in found if each]
    subjects = " and ".join(names)
    if not pairs:
        verdict = f"{subjects} share no image of this sample."
    elif all(a == b for a, b in pairs):
        verdict = f"{subjects} have the same caption for each of their {_images(len(pairs))}."
    elif len(pairs) < bootstrap.FEWEST_IMAGES:
        verdict = f"{subjects} share only {_images(len(pairs))}, too few to tell them apart."
    elif unfit and not differences:
        verdict = f"{subjects} are too long for these references to tell them apart."
    else:
        verdict = _verdict(names, len(pairs), differences, ours.overlong != theirs.overlong)
    return EvaluationComparison(
        name=names[0],
        baseline=names[1],
        images=len(pairs),
        differences=differences,
        verdict=verdict,
    )


def _verdict(
    names: tuple[str, str], images: int, differences: list[EvaluationDifference], by_length: bool
) -> str:
    """With `by_length`, just one of the two is too long for the references."""

    def labels(winner: str | None) -> str:
        return listed([METRICS[d.metric].label for d in differences if d.better == winner])

    winners = [name for name in names if labels(name)]
    if not winners:
        return f"These {images:,} images cannot tell {names[0]} and {names[1]} apart."
    loser = names[1] if winners[0] == names[0] else names[0]
    text = f"On {images:,} images, {winners[0]} is better than {loser} in {labels(winners[0])}"
    if len(winners) == 2:
        text += f", and worse in {labels(loser)}"
    if labels(None):
        text += f"; this sample cannot tell them apart in {labels(None)}"
    if by_length and any(d.better and d.metric in _OVERLAP for d in differences):
        text += " (CIDEr and BLEU-4 mostly reflect their lengths)"
    return f"{text}."


def listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def _images(count: int) -> str:
    return "1 image" if count == 1 else f"{count:,} images"
