"""What an evaluation returns. `evaluate --json` prints the same fields."""

from dataclasses import dataclass, field

from caption_assets.system.readable import Readable


@dataclass(frozen=True, kw_only=True)
class EvaluationTruth(Readable):
    """Where the references or the boxes come from, and how much of the project they cover."""

    origin: str  # a path, or `source`
    images: int  # of the project, that have some
    unmatched: int = 0  # rows or files that name no image of the project
    ambiguous: int = 0  # those that name several, and so are not used


@dataclass(frozen=True, kw_only=True)
class EvaluationRow(Readable):
    """One set of captions, on those images of the sample that it has a caption for."""

    name: str  # a captioner, `long (pruned)`, or a variant's `main (final)`
    kind: str  # captioner, pruned or final
    variant: str | None
    images: int
    failed: int
    missing: int  # the sample's other images: pending, not asked, or with no final caption
    empty: int  # of `images`. They are scored
    cider: float | None  # CIDEr-D, of which papers print 100 times
    bleu: float | None  # BLEU-4, from 0 to 1
    chair_s: float | None  # the share of captions that invent an object
    chair_i: float | None  # the share of the mentions of objects that are invented
    recall: float | None  # the share of the true objects that are named
    invented: dict[str, int] = field(repr=False)  # by class, the captions that invent it
    words: float | None
    score: float | None
    flagged_rate: float | None
    images_per_second: float | None  # over the whole project, as is the cost
    cost_per_1000: float | None


@dataclass(frozen=True, kw_only=True)
class EvaluationDifference(Readable):
    """A row's value of one metric minus its baseline's, with a 95% interval."""

    metric: str  # a field of `EvaluationRow`
    images: int
    differing: int  # of those, the ones on which the two do not fare alike
    difference: float
    low: float | None  # None if there are too few images
    high: float | None
    better: str | None  # a row's name. None if the sample cannot tell them apart


@dataclass(frozen=True, kw_only=True)
class EvaluationComparison(Readable):
    """A row against its baseline, on the images that both have a caption for."""

    name: str
    baseline: str
    images: int
    differences: list[EvaluationDifference]
    verdict: str  # one sentence


@dataclass(frozen=True, kw_only=True)
class Evaluation(Readable):
    """Captioners, measured on one sample and compared."""

    images: int  # in the sample
    drawn_from: int  # the images that could have been in it
    sample_seed: int
    references: EvaluationTruth | None
    references_per_image: float  # in the sample
    boxes: EvaluationTruth | None
    rows: list[EvaluationRow]
    comparisons: list[EvaluationComparison]
    notes: list[str]  # what a reader must know to read the figures rightly
