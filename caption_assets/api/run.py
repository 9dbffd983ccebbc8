"""Runs a project through Dagster, from this process or from its UI, and sums a run up."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import duckdb

from caption_assets.api.configure import configure, draft, save
from caption_assets.api.progress import TerminalProgress
from caption_assets.api.redo import add_redo
from caption_assets.api.results import CaptionerSummary, RedoResult, RunSummary
from caption_assets.api.skipped import count_skipped
from caption_assets.config.overrides import Overrides, Values
from caption_assets.config.schema import MAIN
from caption_assets.export.left_out import REASONS, left_out
from caption_assets.pipeline.graph import Graph
from caption_assets.project import Project
from caption_assets.sql import read_sql
from caption_assets.steps.workspace import Workspace
from caption_assets.tables.build import require_current_tables
from caption_assets.tables.final import create_final
from caption_assets.tables.query import connect, records

_QUALITY = "select captioner as name, ok, failed, pending, flagged_rate, mean_score from quality"


def run(
    folder: Path,
    flags: Overrides,
    progress: TerminalProgress,
    *,
    captions: bool,
    allow_removals: bool,
) -> RunSummary:
    """Saves the flags, and does whatever is missing. Shards that fail are in the summary.

    Without `captions` it resizes and filters, and embeds if the flags turn scoring on.
    """
    project = configure(folder, flags, progress.note, pin_models=captions)
    embed = bool(flags.section("score").get("enabled"))
    _execute(project, progress, captions=captions, embed=embed, allow_removals=allow_removals)
    return summarize(project, progress, captions)


def redo(folder: Path, where: str, settings: Values, progress: TerminalProgress) -> RedoResult:
    """Adds a captioner for the images that meet a condition, and runs it alone."""
    require_current_tables(workspace := Workspace(Project.open(folder)), progress)
    progress.end()
    project, images = add_redo(workspace.project, where, settings, progress.note)
    if not images:
        return RedoResult(images=0, captioner=None, run=None)
    name = project.config.captioners[-1].name
    return RedoResult(images=images, captioner=name, run=run_captioner(project, name, progress))


def run_captioner(project: Project, name: str, progress: TerminalProgress) -> RunSummary:
    _execute(project, progress, captioner=name)
    return summarize(project, progress, True, name)


def _execute(project: Project, progress: TerminalProgress, **options: Any) -> None:
    from caption_assets.defs.execute import execute  # late, so that a wrong call fails quickly

    # Under a running event loop, as in a notebook, Dagster skips a clean-up that we do not need.
    never_awaited = "coroutine 'BaseEventLoop.shutdown_asyncgens'"
    warnings.filterwarnings("ignore", never_awaited, RuntimeWarning, "dagster")
    execute(project, progress, **options)


def serve(
    folder: Path, flags: Overrides, port: int, note: Callable[[str], None], allow_removals: bool
) -> tuple[str, int]:
    """Saves the flags, and serves Dagster until interrupted. Returns its URL and its exit code."""
    with TerminalProgress() as progress:
        from caption_assets.defs import automation
        from caption_assets.defs import serve as dagster_ui

        new = draft(folder, flags)
        automation.build_schedules(new.project)  # refuses a wrong cron expression in the file
        project = save(new, progress.note, pin_models=False)
    code = dagster_ui.serve(project, port, note, TerminalProgress, allow_removals)
    return f"http://{dagster_ui.HOST}:{port}", code


def _lacking(
    database: duckdb.DuckDBPyConnection, project: Project, variant: str
) -> tuple[dict[str, int], list[str]]:
    """Counts the ok images that have no final caption in a variant, by reason, with advice."""
    found, advice = left_out(database, project.config, variant)
    not_ok = (REASONS["rejected"], REASONS["pending"])
    return {why: count for why, count in found.most_common() if why not in not_ok}, advice


def summarize(
    project: Project, progress: TerminalProgress, captions: bool, only: str | None = None
) -> RunSummary:
    """Reads the tables after a run.

    If `only` one captioner ran, the examples are of its images, and only its work is unfinished.
    """
    progress.end()
    captioners: list[CaptionerSummary] = []
    final, reasons, advice, examples = None, dict[str, int](), list[str](), []
    with connect(project) as database:
        counts = dict(database.sql("select status, count(*) from images group by 1").fetchall())
        if captions:
            captioners = [CaptionerSummary(**row) for row in records(project, _QUALITY)]
            examples = records(project, read_sql("tables/examples"), about=only)
            final = len(database.table("final_captions"))
            ok, variants = counts.get("ok", 0), project.config.variant_names
            if final < ok or variants != [MAIN]:
                create_final(database, project, variants)
                reasons, advice = _lacking(database, project, MAIN)
                for name in variants[1:]:
                    why, lines = _lacking(database, project, name)
                    have = ok - sum(why.values())
                    advice.append(f"{have:,} of the {ok:,} have one in the variant {name}")
                    advice += [f"  {count:,} {reason}" for reason, count in why.items()]
                    advice += [line for line in lines if line not in advice]
    images = {status: counts.get(status, 0) for status in ("ok", "rejected", "pending")}
    uncaptioned = sum(c.failed + c.pending for c in captioners if only in (None, c.name))
    skipped = count_skipped(Graph(Workspace(project)))
    return RunSummary(
        images={"found": sum(counts.values()), **images},
        skipped=skipped.counts,
        skip_reasons=skipped.reasons,
        captioners=captioners,
        final_captions=final,
        left_out=reasons,
        advice=advice,
        examples=examples,
        worked=progress.worked,
        unfinished=uncaptioned + (0 if only else images["pending"]),
        failures=progress.causes(),
        usage_error=progress.wrong_call,
    )
