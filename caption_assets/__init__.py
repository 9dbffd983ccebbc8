"""Caption image datasets with small vision-language models.

The names here are the public API. Each is imported when it is first used, since workers import
this package too and have neither Dagster nor DuckDB.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from caption_assets.api.estimate import Estimate as Estimate
    from caption_assets.api.estimate import StepEstimate as StepEstimate
    from caption_assets.api.project import CaptionProject as CaptionProject
    from caption_assets.api.results import CaptionerSummary as CaptionerSummary
    from caption_assets.api.results import EditResult as EditResult
    from caption_assets.api.results import ExportResult as ExportResult
    from caption_assets.api.results import GcItem as GcItem
    from caption_assets.api.results import GcResult as GcResult
    from caption_assets.api.results import RedoResult as RedoResult
    from caption_assets.api.results import ReportResult as ReportResult
    from caption_assets.api.results import RunSummary as RunSummary
    from caption_assets.api.results import SearchHit as SearchHit
    from caption_assets.api.results import SkipReason as SkipReason
    from caption_assets.api.results import TrialCaption as TrialCaption
    from caption_assets.api.results import TrialColumn as TrialColumn
    from caption_assets.api.results import TrialImage as TrialImage
    from caption_assets.api.results import TrialResult as TrialResult
    from caption_assets.api.review import Review as Review
    from caption_assets.api.status import Status as Status
    from caption_assets.backends.base import Captioner as Captioner
    from caption_assets.backends.base import Placement as Placement
    from caption_assets.backends.base import Request as Request
    from caption_assets.backends.base import Result as Result
    from caption_assets.bench.race import Race as Race
    from caption_assets.config.schema import CaptionerSettings as CaptionerSettings
    from caption_assets.errors import Conflict as Conflict
    from caption_assets.errors import DiskFull as DiskFull
    from caption_assets.errors import RunFailed as RunFailed
    from caption_assets.errors import Unavailable as Unavailable
    from caption_assets.errors import UnreadableImage as UnreadableImage
    from caption_assets.errors import UsageError as UsageError
    from caption_assets.evaluation.results import Evaluation as Evaluation
    from caption_assets.evaluation.results import EvaluationComparison as EvaluationComparison
    from caption_assets.evaluation.results import EvaluationDifference as EvaluationDifference
    from caption_assets.evaluation.results import EvaluationRow as EvaluationRow
    from caption_assets.evaluation.results import EvaluationTruth as EvaluationTruth
    from caption_assets.review.types import ReviewCard as ReviewCard
    from caption_assets.review.types import ReviewChange as ReviewChange
    from caption_assets.review.types import ReviewDraft as ReviewDraft
    from caption_assets.review.types import ReviewFilter as ReviewFilter
    from caption_assets.review.types import ReviewImage as ReviewImage
    from caption_assets.review.types import ReviewPage as ReviewPage
    from caption_assets.review.types import ReviewPreview as ReviewPreview
    from caption_assets.review.types import ReviewStatus as ReviewStatus
    from caption_assets.review.types import ReviewText as ReviewText
    from caption_assets.sources.plugin import ImageSource as ImageSource
    from caption_assets.sources.plugin import SourceImage as SourceImage
    from caption_assets.steps.base import Step as Step

__version__ = "0.1.0"

_HOMES = {
    "api.project": ["CaptionProject"],
    "api.estimate": ["Estimate", "StepEstimate"],
    "api.results": [
        "CaptionerSummary",
        "EditResult",
        "ExportResult",
        "GcItem",
        "GcResult",
        "RedoResult",
        "ReportResult",
        "RunSummary",
        "SearchHit",
        "SkipReason",
        "TrialCaption",
        "TrialColumn",
        "TrialImage",
        "TrialResult",
    ],
    "backends.base": ["Captioner", "Placement", "Request", "Result"],
    "bench.race": ["Race"],
    "config.schema": ["CaptionerSettings"],
    "errors": ["Conflict", "DiskFull", "RunFailed", "Unavailable", "UnreadableImage", "UsageError"],
    "evaluation.results": [
        "Evaluation",
        "EvaluationComparison",
        "EvaluationDifference",
        "EvaluationRow",
        "EvaluationTruth",
    ],
    "sources.plugin": ["ImageSource", "SourceImage"],
    "api.review": ["Review"],
    "review.types": [
        "ReviewCard",
        "ReviewChange",
        "ReviewDraft",
        "ReviewFilter",
        "ReviewImage",
        "ReviewPage",
        "ReviewPreview",
        "ReviewStatus",
        "ReviewText",
    ],
    "api.status": ["Status"],
    "steps.base": ["Step"],
}

if not TYPE_CHECKING:  # or a type checker would accept any name
    __all__ = sorted(name for names in _HOMES.values() for name in names)

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(f"{__name__}.{home}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
