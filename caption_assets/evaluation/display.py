"""An evaluation in words and cells, which the terminal and the pages show alike."""

import posixpath
from dataclasses import dataclass

from caption_assets.evaluation.metrics import METRICS
from caption_assets.evaluation.results import Evaluation, EvaluationDifference, EvaluationTruth
from caption_assets.evaluation.truth import SOURCE

_BESIDE = {
    "failed": ("failed", ","),
    "missing": ("missing", ","),
    "words": ("words", ".1f"),
    "score": ("score", ".3f"),
    "flagged_rate": ("flagged", ".0%"),
    "images_per_second": ("images/s", ",.2f"),
    "cost_per_1000": ("cost/1000", ",.3f"),
}
_OVERLAP = "CIDEr and BLEU-4 count the words shared with the references; higher is better."
_CHAIR = (
    "CHAIRs is the share of captions that invent an object, and CHAIRi that of the mentions of "
    "objects that are invented; lower is better. Recall is the share of true objects named."
)


@dataclass(frozen=True)
class Display:
    summary: list[str]
    tables: list[list[list[str]]]  # the first row of each has its titles
    legend: list[str]
    comparisons: list[tuple[str, str, list[str]]]  # a verdict, what is subtracted, the intervals
    notes: list[str]


def display(evaluation: Evaluation) -> Display:
    count, seed = evaluation.images, evaluation.sample_seed
    summary = [f"Evaluated on {count:,} {'image' if count == 1 else 'images'}."]
    if count < evaluation.drawn_from:
        summary = [
            f"Evaluated on a sample of {count:,} of {evaluation.drawn_from:,} images (seed {seed})."
            " `evaluate --images N` sets its size."
        ]
    if evaluation.references:
        each = f", {evaluation.references_per_image:.3g} for each"
        summary.append(_coverage("References", evaluation.references, each))
    if evaluation.boxes:
        summary.append(_coverage("Boxes", evaluation.boxes, ""))
    scores = {"images": ("images", ",")} | {n: (m.label, m.pattern) for n, m in METRICS.items()}
    legend = [(_OVERLAP, evaluation.references_per_image), (_CHAIR, evaluation.boxes)]
    return Display(
        summary=summary,
        tables=[_table(evaluation, scores), _table(evaluation, _BESIDE)],
        legend=[text for text, applies in legend if applies],
        comparisons=[
            (
                each.verdict,
                f"{each.name} minus {each.baseline}",
                list(map(_interval, each.differences)),
            )
            for each in evaluation.comparisons
        ],
        notes=evaluation.notes,
    )


def _coverage(what: str, truth: EvaluationTruth, more: str) -> str:
    origin = "the source's text" if truth.origin == SOURCE else posixpath.basename(truth.origin)
    text = f"{what} from {origin}: {truth.images:,} images{more}."
    if truth.unmatched:
        text += f" {truth.unmatched:,} rows match no image."
    if truth.ambiguous:
        text += f" {truth.ambiguous:,} rows match several images, and are not used."
    return text


def _table(evaluation: Evaluation, columns: dict[str, tuple[str, str]]) -> list[list[str]]:
    """Without the columns that no row has a value for."""
    cells = [["captions", *(row.name for row in evaluation.rows)]]
    for field, (title, pattern) in columns.items():
        values = [getattr(row, field) for row in evaluation.rows]
        if any(value is not None for value in values):
            cells.append([title, *("" if v is None else format(v, pattern) for v in values)])
    return [list(row) for row in zip(*cells, strict=True)]


def _interval(each: EvaluationDifference) -> str:
    metric = METRICS[each.metric]
    text = f"{metric.label} {each.difference:+{metric.pattern}}"
    if each.low is None or each.high is None:
        return text
    text += f" ({each.low:+{metric.pattern}} to {each.high:+{metric.pattern}}"
    if each.better is None and not each.low <= 0 <= each.high:
        text += f", from only {each.differing} of the images"
    return f"{text})"
