"""Exports a project into a folder or in place, and sums the export up."""

from pathlib import Path

from caption_assets.api.results import ExportResult
from caption_assets.errors import UsageError
from caption_assets.export import export as writing
from caption_assets.export.base import Options
from caption_assets.export.choice import Choice
from caption_assets.steps.progress import Progress
from caption_assets.steps.workspace import Workspace


def export(
    workspace: Workspace,
    out: Path | None,
    format: str | None,
    choice: Choice,
    options: Options,
    in_place: bool,
    overwrite: bool,
    progress: Progress,
) -> ExportResult:
    if in_place:
        _refuse_what_needs_a_folder(out, format, choice, options)
        format, done = "sidecar", writing.export_in_place(workspace, choice, overwrite, progress)
    elif out is None:
        raise UsageError("Give --out DIR, or --in-place for a .txt beside each original.")
    elif overwrite:
        raise UsageError("--overwrite is for --in-place. Give --out a new or empty folder.")
    else:
        format = "parquet" if format is None else format
        done = writing.export(workspace, format, out, choice, options, progress)
    counts, (leading, *others) = done.counts, done.variants
    return ExportResult(
        folder=done.folder,
        format=format,
        exported=counts.exported.total(),
        chosen_from=dict(counts.exported.most_common()),
        left_out=dict((+counts.left_out).most_common()),
        missing=counts.unread,
        notes=[*counts.advice, *done.notes],
        variants={leading: counts.exported.total()} | {n: counts.others[n].total() for n in others},
        splits=dict(counts.splits),
        sidecars=dict(done.sidecars),
    )


def _refuse_what_needs_a_folder(
    out: Path | None, format: str | None, choice: Choice, options: Options
) -> None:
    given = {
        "--out": out is not None,
        f"--format {format}": format not in (None, "sidecar"),
        "--resized": choice.resized,
        "--no-images": not choice.images,
        "--split": options.splits,
        "--shuffle": options.shuffle,
        "--seed": options.seed,
        "--samples-per-file": options.samples_per_file,
        "--pack-tokens": options.pack_tokens,
    }
    if flag := next((flag for flag, is_given in given.items() if is_given), None):
        raise UsageError(f"--in-place only writes a .txt beside each original. Drop it, or {flag}.")
