"""Compares prompts and models on one sample. Saves nothing in the project."""

import statistics
from pathlib import Path
from typing import Any

from caption_assets import prompts
from caption_assets.api.dry_run import Sample, dry_run, sample_key
from caption_assets.api.report import require_writable, thumbnail, write_page
from caption_assets.api.results import TrialCaption, TrialColumn, TrialResult
from caption_assets.sources.base import printable
from caption_assets.steps.progress import Progress
from caption_assets.steps.scan.sample import draw, prompt_values
from caption_assets.steps.workspace import Workspace
from caption_assets.system.hub_retries import announcing_waits
from caption_assets.tables.query import records


def trial(
    workspace: Workspace,
    templates: list[str],
    count: int,
    seed: int,
    out: Path | None,
    progress: Progress,
) -> TrialResult:
    """Runs each captioner with each prompt template, or with its own if there are none."""
    if out:
        require_writable(out)
    captioners = [captioner for captioner in workspace.config.captioners if not captioner.only]
    for captioner in captioners:
        workspace.pin(captioner, progress.note)  # so that a wrong name is refused at once
    for sentence in prompts.misspellings(" ".join(templates)):
        progress.note(sentence)
    progress.begin("Drawing the sample")
    with announcing_waits(progress.note):
        sample = list(draw(workspace, count, seed, progress.note))
    variants = [{c.name: text or c.prompt for c in captioners} for text in templates or [""]]
    takes = [
        Sample(
            row["image"]["bytes"],
            {
                c.name: prompts.render(variant[c.name], c.fallback_prompt, prompt_values(member))
                for c in captioners
            },
        )
        for _, member, row in sample
        for variant in variants  # side by side, so that the model looks at the picture once
    ]
    with dry_run(workspace, takes, progress) as staged:
        results = {(r["captioner"], r["key"]): r for r in records(staged.project, "from captions")}
    keys = [printable(member.key) for _, member, _ in sample]
    columns = [
        _column(
            c.name,
            variant[c.name],
            [
                (key, results[c.name, sample_key(i * len(variants) + n)])
                for i, key in enumerate(keys)
            ],
        )
        for c in captioners
        for n, variant in enumerate(variants)
    ]
    if out:
        thumbnails = (thumbnail(row["image"]["bytes"]) for _, _, row in sample)
        pictures = list(zip(keys, thumbnails, strict=True))
        write_page(out, "trial.html", columns=columns, pictures=pictures)
    return TrialResult(page=out, images=len(keys), columns=columns)


def _column(captioner: str, prompt: str, rows: list[tuple[str, dict[str, Any]]]) -> TrialColumn:
    """`rows` has each image's key in its source, and its row of the table `captions`."""
    shown = ("prompt", "status", "caption", "score", "error")
    captions = [
        TrialCaption(key=key, flags=row["flags"] or [], **{name: row[name] for name in shown})
        for key, row in rows
    ]
    scores = [each.score for each in captions if each.score is not None]
    return TrialColumn(
        captioner=captioner,
        prompt=prompt,
        score=statistics.fmean(scores) if scores else None,
        words=statistics.fmean(len((each.caption or "").split()) for each in captions),
        flagged=statistics.fmean(bool(each.flags or each.error) for each in captions),
        captions=captions,
    )
