"""Measures a project's captions against the truth, and notes what could mislead a reader."""

import graphlib
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence

import duckdb

from caption_assets.config.schema import CaptionerSettings, Config
from caption_assets.evaluation import metrics
from caption_assets.evaluation.compare import Measured, comparisons, listed
from caption_assets.evaluation.overlap import tokenize
from caption_assets.evaluation.results import Evaluation, EvaluationRow, EvaluationTruth
from caption_assets.evaluation.sample import (
    Captions,
    Choice,
    NothingToEvaluate,
    Sample,
    caption_sets,
    chosen_captioners,
    draw,
    images_with_text,
)
from caption_assets.evaluation.truth import SOURCE, Truth, source_references
from caption_assets.prompts import placeholders
from caption_assets.steps.workspace import Workspace

# At 15 tokens over a reference's length, CIDEr-D's length penalty leaves 4% of a score.
_OVERLONG_TOKENS = 15
_STEADY_IMAGES = 100  # from which CIDEr's weights no longer hang on single images


def measure(
    workspace: Workspace,
    config: Config,
    database: duckdb.DuckDBPyConnection,
    truth: Truth,
    choice: Choice,
) -> Evaluation:
    """`config` is that of the tables, which in a trial are not the workspace's.

    With boxes, the sample is drawn from the images that have those, and else references.
    """
    origin, captioners = truth.references_from, chosen_captioners(config, choice)
    if truth.references is None and (count := images_with_text(database)):
        origin = EvaluationTruth(origin=SOURCE, images=count)
    if not (origin or truth.objects):
        raise NothingToEvaluate(
            "No image has a reference caption, as the sources gave no text. Give --references a "
            "COCO, CSV or JSON Lines file or a folder of .txt, or give --boxes."
        )
    sample = draw(database, truth.objects or truth.references, captioners, choice)
    if not sample.images:
        fix = "Loosen --where" if choice.where and not sample.unreached else "Run the project first"
        raise NothingToEvaluate(
            f"No image with {'boxes' if truth.objects else 'references'} has a caption of "
            f"{listed([each.name for each in captioners])}. {fix}."
        )
    known = truth.references or source_references(workspace, sample.images)
    references = [known.get(image["image_id"], []) for image in sample.images]
    judge = _Judge(sample, references, truth, _speeds(database, config))
    rows = [judge.measure(each) for each in caption_sets(config, sample, captioners, choice)]
    compared = list(comparisons(rows, choice.baseline, bool(choice.captioners), choice.sample_seed))
    counts = [len(each) for each in references if each]
    return Evaluation(
        images=len(sample.images),
        drawn_from=sample.drawn_from,
        sample_seed=choice.sample_seed,
        references=origin,
        references_per_image=statistics.fmean(counts) if counts else 0.0,
        boxes=truth.boxes_from,
        rows=[each.row for each in rows],
        comparisons=compared,
        notes=[
            *truth.notes,
            *_on_references(references, origin, rows),
            *_on_leaks(config, sample, references, rows),
            *_on_coverage(sample, rows, bool(compared)),
            *_on_speed(captioners),
        ],
    )


_Speed = tuple[float | None, float | None]  # images a second, and the cost of 1,000


def _speeds(database: duckdb.DuckDBPyConnection, config: Config) -> dict[str, _Speed]:
    price = config.compute.price_per_hour
    rates = database.sql("select captioner, images_per_second from quality").fetchall()
    return {
        name: (rate, 1000 / rate / 3600 * price if rate and price is not None else None)
        for name, rate in rates
    }


class _Judge:
    """Holds what all rows are measured against."""

    def __init__(
        self, sample: Sample, references: list[list[str]], truth: Truth, speeds: dict[str, _Speed]
    ) -> None:
        self._references = [[tokenize(text) for text in each] for each in references]
        self._vocabulary, self._speeds, self._objects = truth.vocabulary, speeds, []
        if truth.objects and truth.vocabulary:
            self._objects = [
                truth.objects[image["image_id"]].union(*map(truth.vocabulary.mentions, own))
                for image, own in zip(sample.images, references, strict=True)
            ]

    def measure(self, captions: Captions) -> Measured:
        tokens = [None if text is None else tokenize(text) for text in captions.texts]
        counts, invented = metrics.overlap_counts(tokens, self._references), Counter[str]()
        if self._vocabulary:
            chair, invented = metrics.chair_counts(captions.texts, self._objects, self._vocabulary)
            counts |= chair
        texts = [text for text in captions.texts if text is not None]
        speed, cost = self._speeds.get(captions.name, (None, None))
        has_flags = texts and captions.flagged is not None
        row = EvaluationRow(
            name=captions.name,
            kind=captions.kind,
            variant=captions.variant,
            images=len(texts),
            failed=captions.failed,
            missing=len(tokens) - len(texts) - captions.failed,
            empty=texts.count(""),
            invented=dict(invented.most_common()),
            words=statistics.fmean(len(text.split()) for text in texts) if texts else None,
            score=statistics.fmean(captions.scores) if captions.scores else None,
            flagged_rate=(captions.flagged or 0) / len(texts) if has_flags else None,
            images_per_second=speed,
            cost_per_1000=cost,
            **{name: metric.of(counts.get(name)) for name, metric in metrics.METRICS.items()},
        )
        excess = [
            len(text.split()) - max(len(each.split()) for each in own)
            for text, own in zip(tokens, self._references, strict=True)
            if text and own
        ]
        overlong = bool(excess) and statistics.median(excess) > _OVERLONG_TOKENS
        return Measured(captions, row, counts, overlong)


def _on_references(
    references: list[list[str]], origin: EvaluationTruth | None, rows: Sequence[Measured]
) -> Iterator[str]:
    own = [each for each in references if each]
    if len(own) < len(references):
        yield (
            f"{len(references) - len(own):,} of the sample's images have no reference, so an "
            "object there is invented unless it has a box."
            + (" CIDEr and BLEU-4 are of the others." if own else "")
        )
    if not own:
        return
    if origin and origin.origin == SOURCE and max(map(len, own)) == 1:
        yield (
            f"Each image's only reference is its source text, such as {own[0][0][:80]!r}. If that "
            "is web alt text, it is a weak reference: a good caption may share few words with it. "
            "`--references FILE` takes better ones."
        )
    if len(own) == 1:
        yield "CIDEr weighs words by how few images' references hold them, so one image gives none."
    elif len(own) < _STEADY_IMAGES:
        yield (
            f"CIDEr weighs words by how rare they are in the references of these {len(own)} "
            "images. Compare it between rows, and not with a figure from another sample."
        )
    if overlong := [each.row.name for each in rows if each.overlong]:
        words = statistics.fmean(len(text.split()) for each in own for text in each)
        yield (
            f"The captions of {listed(overlong)} are far longer than the references, which have "
            f"{words:.0f} words. That alone brings CIDEr near 0 and lowers BLEU-4, however good "
            "they are. Judge them by CHAIR and recall (`--boxes`), or by references as long."
        )


def _on_leaks(
    config: Config, sample: Sample, references: list[list[str]], rows: Sequence[Measured]
) -> Iterator[str]:
    """Tells of captions that were written with a reference in view, or that are one."""
    named, shown = {each.name: each for each in config.captioners}, dict[str, str]()
    for name in graphlib.TopologicalSorter({n: c.quoted for n, c in named.items()}).static_order():
        fields = sorted(placeholders(named[name].prompt) - {"label"}, reverse=True)
        fields = [field for field in fields if not field.startswith("captions.")]
        prompts = (row.get("prompt") or "" for row in sample.replies[name])
        pairs = zip(prompts, references, strict=True)
        if fields and any(text in prompt for prompt, own in pairs for text in own):
            shown[name] = f"{{{fields[0]}}}"
        elif through := next((other for other in named[name].quoted if other in shown), None):
            shown[name] = f"{{captions.{through}}}"
    for each in rows:
        name, texts = each.row.name, each.captions.texts
        copies = sum(text in own for text, own in zip(texts, references, strict=True))
        if name in shown:
            yield (
                f"The prompt of {name} reads {shown[name]}, and so a reference. Its figures are "
                "too good: give `--references` that it has not seen."
            )
        elif copies > 0.1 * each.row.images:
            yield f"{copies:,} captions of {name} are a reference word for word, which flatters it."


def _on_speed(captioners: Sequence[CaptionerSettings]) -> Iterator[str]:
    if names := [each.name for each in captioners if each.verify != "off"]:
        yield (
            f"The speed and cost of {listed(names)} include verifying only where that shared the "
            "captioner's look at the picture."
        )


def _on_coverage(sample: Sample, rows: Sequence[Measured], compared: bool) -> Iterator[str]:
    if sample.unreached:
        yield f"{sample.unreached:,} more images could be drawn once `run` has captioned them."
    for row in (each.row for each in rows):
        if row.empty:
            yield f"{row.empty:,} captions of {row.name} are empty, and are scored as they are."
        if row.kind == "captioner" and 2 * row.missing > len(sample.images):
            yield (
                f"{row.name} has captions for {row.images:,} of the sample's images, so its row "
                f"is not comparable with others. `--where \"captioner = '{row.name}' and status = "
                "'ok'\"` evaluates all on its images."
            )
    if not compared and sum(bool(each.row.images) for each in rows) > 1:
        yield "Only captioners of one variant are compared, unless `--baseline` names one for all."
