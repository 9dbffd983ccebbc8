"""Runs a recipe, or several prompts and models, on one sample. Saves nothing in the project."""

import dataclasses
import json
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from caption_assets import prompts
from caption_assets.api.configure import require_valid
from caption_assets.api.dry_run import drawn_id, dry_run
from caption_assets.api.evaluate import evaluate_trial, truth_of_sample
from caption_assets.api.marks import Piece, mark, read_claims
from caption_assets.api.report import require_writable, thumbnail, write_page
from caption_assets.api.results import TrialCaption, TrialColumn, TrialImage, TrialResult
from caption_assets.config import roles
from caption_assets.config.parse import with_captioners
from caption_assets.config.schema import CaptionerSettings, Config
from caption_assets.evaluation.display import display
from caption_assets.evaluation.sample import Choice
from caption_assets.evaluation.truth import Image, TruthFiles
from caption_assets.pipeline.graph import Graph
from caption_assets.project import Project
from caption_assets.sources.base import printable
from caption_assets.steps.filter import Filter
from caption_assets.steps.progress import Progress
from caption_assets.steps.scan.sample import Drawn, draw
from caption_assets.steps.workspace import Workspace
from caption_assets.store.parquet import tuples
from caption_assets.system.hub_retries import announcing_waits
from caption_assets.tables.query import records

_NOT_ASKED = {"status": "skipped"}


class _Take(NamedTuple):
    """A captioner with one prompt."""

    name: str  # in the project
    settings: CaptionerSettings  # under a name of its own, from its second prompt on


def trial(
    workspace: Workspace,
    templates: list[str],
    meant: Sequence[str],
    count: int,
    seed: int,
    out: Path | None,
    files: TruthFiles,
    progress: Progress,
) -> TrialResult:
    """Gives each prompt template to the captioners that are `meant`, or with none named to all."""
    if out:
        require_writable(out)
    takes = list(_takes(workspace.config, templates, meant))
    captioners = [take.settings for take in takes]
    _require_runnable(workspace, captioners, progress)
    for sentence in prompts.misspellings(" ".join(templates)):
        progress.note(sentence)
    progress.begin("Drawing the sample")
    with announcing_waits(progress.note):
        sample = list(draw(workspace, count, seed, progress.note))
    named = [Image(drawn_id(each), each[0], printable(each[1].key)) for each in sample]
    truth = truth_of_sample(workspace, files, named)
    with dry_run(workspace, sample, captioners, progress, is_trial=True) as staged:
        rows = records(staged.workspace.project, "from captions")
        images = _images(staged, sample)
        claims = read_claims(staged.workspace.project, [each.image_id for each in named])
        choice = Choice(len(sample), seed)
        evaluation = evaluate_trial(workspace, staged.workspace, truth, choice, progress)
    if evaluation:
        renamed = [
            f"{take.settings.name} is {take.name} with the prompt {take.settings.prompt[:200]!r}."
            for take in takes
            if take.settings.name != take.name
        ]
        evaluation = dataclasses.replace(evaluation, notes=[*renamed, *evaluation.notes])
    results = {(row["captioner"], row["image_id"]): row for row in rows}
    columns = [
        _column(
            take,
            [
                (image.key, results.get((take.settings.name, drawn_id(drawn)), _NOT_ASKED))
                for drawn, image in zip(sample, images, strict=True)
            ],
        )
        for take in takes
    ]
    result = TrialResult(
        page=out, images=len(sample), columns=columns, sample=images, evaluation=evaluation
    )
    if out:
        pictures = [thumbnail(row["image"]["bytes"]) for _, _, row in sample]
        shown = evaluation and display(evaluation)

        def pieces(column: int, image: int) -> list[Piece]:
            own = claims[named[image].image_id, takes[column].settings.name]
            row = columns[column].captions[image]
            return mark(row.caption or "", own, row.pruned, workspace.config.flags)

        write_page(
            out,
            "trial.html",
            trial=result,
            pictures=pictures,
            evaluation=shown,
            pieces=pieces,
            verified=any(each.verify != "off" for each in captioners),
        )
    return result


def _takes(config: Config, templates: list[str], meant: Sequence[str]) -> Iterator[_Take]:
    """In a chain, later captioners read the answers to the first template."""
    captioners = roles.without_redos(config)
    if templates and not meant and roles.has_roles(config):
        raise roles.which("Which captioner is --prompt for?", captioners)
    names = {captioner.name.lower() for captioner in captioners}
    for captioner in captioners:
        is_meant = templates and (not meant or captioner.name in meant)
        for number, text in enumerate(templates if is_meant else [captioner.prompt], 1):
            name = captioner.name if number == 1 else f"{captioner.name[:80]}_{number}"
            while number > 1 and name.lower() in names:
                name += "_"
            names.add(name.lower())
            own = {"name": name, "prompt": text or captioner.prompt}
            yield _Take(captioner.name, captioner.model_copy(update=own))


def _require_runnable(
    workspace: Workspace, captioners: list[CaptionerSettings], progress: Progress
) -> None:
    """So that a wrong prompt, condition or model is refused before the sources are listed."""
    project = workspace.project
    config = with_captioners(project.config, captioners, "the flags")
    require_valid(Workspace(Project(project.folder, config), read_only=True))
    for captioner in captioners:
        workspace.pin(captioner, progress.note)


def _images(staged: Graph, sample: Sequence[Drawn]) -> list[TrialImage]:
    workspace = staged.workspace
    finals: dict[str, dict[str, str]] = defaultdict(dict)
    for row in records(workspace.project, "select image_id, variant, caption from final_variants"):
        finals[row["image_id"]][row["variant"]] = row["caption"]
    fails = {
        id: [part for part, true in zip(step.parts, holds, strict=True) if not true]
        for step in staged
        if isinstance(step, Filter)
        for shard in workspace.shards()
        for id, _, *holds in tuples(step.verdicts(shard))
    }
    competing = {captioner.competes_in for captioner in workspace.config.captioners}
    variants = [name for name in workspace.config.variant_names if name in competing]
    return [
        TrialImage(
            key=printable(drawn[1].key),
            source_text=drawn[1].source_text,
            dropped_by=fails.get(drawn_id(drawn), []),
            final={name: finals[drawn_id(drawn)].get(name) for name in variants},
        )
        for drawn in sample
    ]


def _column(take: _Take, rows: list[tuple[str, dict[str, Any]]]) -> TrialColumn:
    """`rows` has each image's key, and its row of the table `captions`."""
    shown, is_json = (
        ("prompt", "caption", "score", "error", "pruned"),
        take.settings.schema is not None,
    )
    captions = [
        TrialCaption(
            key=key,
            status=row["status"],
            flags=row.get("flags") or [],
            answer=json.loads(row["caption"]) if is_json and row["status"] == "ok" else None,
            **{name: row.get(name) for name in shown},
        )
        for key, row in rows
    ]
    asked = [each for each in captions if each.status in ("ok", "failed")]
    scores = [each.score for each in asked if each.score is not None]
    return TrialColumn(
        captioner=take.name,
        prompt=take.settings.prompt,
        variant=take.settings.competes_in,
        asked=len(asked),
        score=statistics.fmean(scores) if scores else None,
        words=sum(len((each.caption or "").split()) for each in asked) / max(1, len(asked)),
        flagged=sum(_is_flagged(each, take.settings) for each in asked) / max(1, len(asked)),
        captions=captions,
    )


def _is_flagged(row: TrialCaption, captioner: CaptionerSettings) -> bool:
    """As in `flagged_rate`, what pruning removes counts only if nothing is left."""
    mended = {"invented"} if captioner.verify == "prune" else set()
    return bool(row.error or row.pruned == "" or set(row.flags) - mended)
