"""What the operations return. A command's `--json` prints the same fields."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from caption_assets.evaluation.results import Evaluation
from caption_assets.system.readable import Readable


@dataclass(frozen=True, kw_only=True)
class CaptionerSummary(Readable):
    """One captioner's counts of images, and the quality of its captions."""

    name: str
    ok: int
    failed: int
    pending: int
    flagged_rate: float | None
    mean_score: float | None


@dataclass(frozen=True, kw_only=True)
class SkipReason(Readable):
    """The images that fail one of the filter's conditions, or that edits exclude."""

    condition: str | None  # None for the exclusions
    images: int
    nulls: int  # of those, the ones for which the condition is null
    examples: list[str]  # a few of their keys


@dataclass(frozen=True, kw_only=True)
class RunSummary(Readable):
    """The project after a run. After `prepare`, the fields on captions are empty."""

    images: dict[str, int]  # found, ok, rejected and pending
    skipped: dict[str, int] = field(default_factory=dict)  # of the ok ones: filter and excluded
    skip_reasons: list[SkipReason] = field(default_factory=list)
    captioners: list[CaptionerSummary]
    final_captions: int | None
    left_out: dict[str, int]  # the ok images with no final caption, by reason
    advice: list[str] = field(repr=False)  # on the flags that left them out
    # The `key`, `captioner` and `caption` of a few, and of a chosen one its `final` text.
    examples: list[dict[str, str | None]] = field(repr=False)
    worked: bool  # whether this run resized, captioned or scored any image
    unfinished: int  # the images and captions that it left pending or failed
    failures: list[str]  # a line for each cause
    usage_error: bool  # a failure is in the call or the config, so a retry cannot help


@dataclass(frozen=True, kw_only=True)
class RedoResult(Readable):
    """`captioner` and `run` are None if no image met the condition."""

    images: int  # that met the condition
    captioner: str | None  # the name of the one that was added
    run: RunSummary | None


@dataclass(frozen=True, kw_only=True)
class EditResult(Readable):
    """How many images the rows changed in each way."""

    corrected: int = 0
    excluded: int = 0
    unchanged: int = 0
    taken_back: int = 0


@dataclass(frozen=True, kw_only=True)
class ExportResult(Readable):
    """What an export holds, and what it lacks."""

    folder: Path
    format: str
    exported: int
    chosen_from: dict[str, int]  # the exported images, by captioner, `edit` or `source_text`
    left_out: dict[str, int]  # by reason
    missing: int  # of those left out, the images whose files have changed or gone
    notes: list[str]  # on what is left out, and on how to train from it
    variants: dict[str, int] = field(
        default_factory=dict
    )  # the captions of each, the leading first
    splits: dict[str, int] = field(default_factory=dict)  # the images of each
    sidecars: dict[str, int] = field(default_factory=dict)  # in place: written, unchanged, removed


@dataclass(frozen=True, kw_only=True)
class ReportResult(Readable):
    """Where the report is, and what it covers."""

    page: Path
    images: int
    final_captions: int
    cards: int  # the images that it shows


@dataclass(frozen=True, kw_only=True)
class SearchHit(Readable):
    """An image that a search found."""

    score: float  # the cosine of its embedding and the text's
    image_id: str
    source: str
    key: str
    label: str | None
    caption: str | None  # its final caption


@dataclass(frozen=True, kw_only=True)
class TrialCaption(Readable):
    """What one model said of one image."""

    key: str
    prompt: str | None  # with its placeholders filled in
    status: str  # ok, failed, pending behind an answer that failed, or skipped if it was not asked
    caption: str | None
    score: float | None
    flags: list[str]
    error: str | None
    answer: dict[str, Any] | None  # the reply's fields, with a schema
    pruned: str | None = None  # the caption without its doubted sentences, if it has lost any


@dataclass(frozen=True, kw_only=True)
class TrialColumn(Readable):
    """One model with one prompt. The figures are means over the images that it was asked about."""

    captioner: str
    prompt: str
    variant: str | None  # that it competes in
    asked: int
    score: float | None
    words: float
    flagged: float  # the share of captions that are flagged or failed
    captions: list[TrialCaption] = field(repr=False)  # the same images in each column


@dataclass(frozen=True, kw_only=True)
class TrialImage(Readable):
    """What became of one image of the sample."""

    key: str
    source_text: str | None
    dropped_by: list[str]  # the filter's conditions that it fails
    final: dict[str, str | None]  # its final caption, by variant


@dataclass(frozen=True, kw_only=True)
class TrialResult(Readable):
    """A recipe, or several prompts and models, on one sample."""

    page: Path | None
    images: int
    columns: list[TrialColumn]
    sample: list[TrialImage] = field(repr=False)  # in the order of each column's captions
    evaluation: Evaluation | None = None  # if the sample has references or boxes


@dataclass(frozen=True, kw_only=True)
class GcItem(Readable):
    """Files of the store that the configuration does not reach."""

    kind: str
    name: str
    description: str
    bytes: int
    files: int
    deleted: bool


@dataclass(frozen=True, kw_only=True)
class GcResult(Readable):
    """All that is out of use, whether it was deleted or not."""

    items: list[GcItem]
    bytes: int  # that the call freed, or would free with `delete`
