"""Several prompts and models on one sample, side by side."""

import statistics
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from caption_assets import prompts
from caption_assets.api.dry_run import Sample, dry_run
from caption_assets.api.pages import require_writable, thumbnail, write_page
from caption_assets.sources.base import printable
from caption_assets.steps.progress import Progress
from caption_assets.steps.scan.sample import draw, prompt_values
from caption_assets.steps.workspace import Workspace
from caption_assets.system.hub_retries import announcing_waits
from caption_assets.tables.query import records


@dataclass
class Column:
    """One model with one prompt."""

    captioner: str
    prompt: str
    rows: list[dict[str, Any]] = field(default_factory=list)  # of `captions`, by image

    @property
    def score(self) -> float | None:
        scores = [row["score"] for row in self.rows if row["score"] is not None]
        return statistics.fmean(scores) if scores else None

    @property
    def words(self) -> float:
        return statistics.fmean(len((row["caption"] or "").split()) for row in self.rows)

    @property
    def flagged(self) -> float:
        return statistics.fmean(bool(row["flags"] or row["error"]) for row in self.rows)


def try_out(
    workspace: Workspace, templates: list[str], count: int, seed: int, out: Path, progress: Progress
) -> list[Column]:
    """With no `templates`, each captioner gets its own prompt."""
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
        for variant in variants
        for _, member, row in sample
    ]
    with dry_run(workspace, takes, progress) as staged:
        results = {(r["captioner"], r["key"]): r for r in records(staged.project, "from captions")}
    columns = [
        Column(
            c.name,
            variant[c.name],
            [results[c.name, f"{n * len(sample) + i}.jpg"] for i in range(len(sample))],
        )
        for c in captioners
        for n, variant in enumerate(variants)
    ]
    pictures = [(printable(m.key), thumbnail(row["image"]["bytes"])) for _, m, row in sample]
    write_page(out, "trial.html", columns=columns, pictures=pictures)
    return columns
