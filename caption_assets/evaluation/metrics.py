"""Each metric as counts for each image and a function of their sums, which can be resampled."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from caption_assets.evaluation import overlap
from caption_assets.evaluation.objects import Vocabulary

Counts = dict[str, np.ndarray]  # (images, counts) by metric. An image that has none is all NaN


def ratio(sums: np.ndarray) -> np.ndarray:
    """For each row of (numerator, denominator). NaN where the denominator is 0."""
    return sums[:, 0] / np.where(sums[:, 1] > 0, sums[:, 1], np.nan)


@dataclass(frozen=True)
class Metric:
    name: str  # its field of `EvaluationRow`
    label: str
    pattern: str
    value: Callable[[np.ndarray], np.ndarray] = ratio  # from (samples, counts) to (samples,)
    lower_is_better: bool = False
    outcomes: int = 1  # the first so many counts tell whether two captions of an image fare alike

    def of(self, counts: np.ndarray | None) -> float | None:
        """Over the images that have counts. None if that gives no value."""
        if counts is None or np.isnan(counts).all():
            return None
        [value] = self.value(np.nansum(counts, axis=0, keepdims=True))
        return None if np.isnan(value) else float(value)


CIDER = Metric("cider", "CIDEr", ".3f")
BLEU = Metric("bleu", "BLEU-4", ".3f", overlap.bleu, outcomes=overlap.BLEU_COUNTS)
CHAIR_S = Metric("chair_s", "CHAIRs", ".1%", lower_is_better=True)
CHAIR_I = Metric("chair_i", "CHAIRi", ".1%", lower_is_better=True)
RECALL = Metric("recall", "recall", ".1%")
METRICS = {metric.name: metric for metric in (CIDER, BLEU, CHAIR_S, CHAIR_I, RECALL)}


def overlap_counts(captions: Sequence[str | None], references: Sequence[Sequence[str]]) -> Counts:
    """Of tokenized texts. An image with no caption still weighs CIDEr's n-grams, as for others."""
    referenced = [index for index, texts in enumerate(references) if texts]
    cider = np.full((len(captions), 2), np.nan)
    bleu = np.full((len(captions), overlap.BLEU_COUNTS), np.nan)
    if any(captions[index] is not None for index in referenced):
        scores = overlap.cider_scores(
            [captions[index] or "" for index in referenced],
            [references[index] for index in referenced],
        )
        for index, score in zip(referenced, scores, strict=True):
            if (caption := captions[index]) is not None:
                cider[index] = score, 1
                bleu[index] = overlap.bleu_counts(caption, references[index])
    # With one image, every n-gram is in all the references and weighs nothing.
    return {BLEU.name: bleu} | ({CIDER.name: cider} if len(referenced) > 1 else {})


def chair_counts(
    captions: Sequence[str | None], objects: Sequence[set[str]], vocabulary: Vocabulary
) -> tuple[Counts, Counter[str]]:
    """`objects` are each image's true classes. Also counts the captions that invent each class."""
    counts, classes = np.full((3, len(captions), 2), np.nan), Counter[str]()
    for index, (caption, true) in enumerate(zip(captions, objects, strict=True)):
        if caption is not None:
            named = vocabulary.mentions(caption)
            invented = [name for name in named if name not in true]
            classes.update(sorted(set(invented)))
            counts[:, index] = [
                (bool(invented), 1),
                (len(invented), len(named)),
                (len(true.intersection(named)), len(true)),
            ]
    return dict(zip((CHAIR_S.name, CHAIR_I.name, RECALL.name), counts, strict=True)), classes
