"""Evaluates a project's captioners: for `evaluate`, for the report and for `try`."""

import dataclasses
from collections.abc import Sequence

from caption_assets.errors import UsageError
from caption_assets.evaluation.measure import measure
from caption_assets.evaluation.results import Evaluation
from caption_assets.evaluation.sample import Choice, NothingToEvaluate, chosen_captioners, lookup_in
from caption_assets.evaluation.truth import Image, NoMatch, Truth, TruthFiles, read_truth
from caption_assets.steps.progress import Progress
from caption_assets.steps.workspace import Workspace
from caption_assets.tables.build import require_current_tables
from caption_assets.tables.query import connect

_REPORT_IMAGES = 300  # CIDEr takes milliseconds for each caption, and the report should not wait


def evaluate(
    workspace: Workspace, files: TruthFiles, choice: Choice, progress: Progress
) -> Evaluation:
    chosen_captioners(workspace.config, choice)  # a wrong name is refused before any work
    require_current_tables(workspace, progress)
    progress.begin("Evaluating")
    with connect(workspace.project) as database:
        truth = read_truth(workspace, files, lookup_in(database))
        return measure(workspace, workspace.config, database, truth, choice)


def evaluate_for_report(
    workspace: Workspace, files: TruthFiles, progress: Progress
) -> Evaluation | None:
    """None if no file is given, and the source's own references give nothing to evaluate."""
    try:
        return evaluate(workspace, files, Choice(_REPORT_IMAGES), progress)
    except NothingToEvaluate:
        if files != TruthFiles():
            raise
        return None


def truth_of_sample(workspace: Workspace, files: TruthFiles, sample: Sequence[Image]) -> Truth:
    """For a trial, before any model is loaded. Rows for the source's other images are no fault."""
    try:
        truth = read_truth(workspace, files, lambda _: sample)
    except NoMatch as error:
        raise UsageError(
            f"{error} Only the sample was searched, with images such as {sample[0].key}. If few "
            "images have them, raise --images."
        ) from None
    truth.references_from, truth.boxes_from = (
        each and dataclasses.replace(each, unmatched=0)
        for each in (truth.references_from, truth.boxes_from)
    )
    return truth


def evaluate_trial(
    workspace: Workspace, staged: Workspace, truth: Truth, choice: Choice, progress: Progress
) -> Evaluation | None:
    """`staged` holds the trial's results. The project's own workspace knows where its lists lie."""
    try:
        with connect(staged.project) as database:
            return measure(workspace, staged.config, database, truth, choice)
    except NothingToEvaluate as error:
        if truth.references or truth.objects:
            progress.note(f"Not evaluated: {error}")
        return None
