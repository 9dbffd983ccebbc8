"""Writes an export whole, or not at all. A new format is a writer and a line in `FORMATS`."""

import contextlib
import dataclasses
import pkgutil
from collections import Counter
from pathlib import Path

import duckdb

from caption_assets.errors import UsageError
from caption_assets.export.base import Options, Writer
from caption_assets.export.card import dataset_card
from caption_assets.export.choice import Choice, choose, chosen_variants
from caption_assets.export.destination import filling, require_free
from caption_assets.export.formats import FORMATS
from caption_assets.export.in_place import YOURS, write_in_place
from caption_assets.export.left_out import REASONS, Counts
from caption_assets.export.names import assign_names
from caption_assets.export.samples import samples
from caption_assets.export.shuffle import fullest, shuffled
from caption_assets.export.splits import assign_splits
from caption_assets.steps.progress import Progress
from caption_assets.steps.workspace import Workspace
from caption_assets.tables.build import require_current_tables
from caption_assets.tables.query import connect

_EXPLAINED = ("flagged", "filter", "unasked", "elsewhere")  # reasons with advice of their own


@dataclasses.dataclass
class Exported:
    folder: Path
    counts: Counts
    variants: list[str]
    notes: list[str]  # for the user
    sidecars: Counter[str] = dataclasses.field(default_factory=Counter)  # of an export in place


def export(
    workspace: Workspace,
    format: str,
    out: Path,
    choice: Choice,
    options: Options,
    progress: Progress,
) -> Exported:
    """Writes the dataset and its card into the folder `out`."""
    if format not in FORMATS:
        raise UsageError(f"There is no format {format!r}. Choose from {', '.join(FORMATS)}.")
    folder, counts = out.resolve(), Counts()
    if options.shuffle is None:
        options = dataclasses.replace(options, shuffle=FORMATS[format].streamed)
    _check(workspace, format, folder, choice, options)
    require_current_tables(workspace, progress)
    with connect(workspace.project) as database:
        variants = chosen_variants(database, workspace.config, choice)
        if len(variants) > 1 and not FORMATS[format].several_captions:
            raise UsageError(
                f"{format} has one caption for each image, so export once for each --variant of "
                f"{', '.join(variants)}."
            )
        extras = choose(workspace.project, database, choice, variants, counts)
        options = dataclasses.replace(options, extras=extras)
        if not len(database.table("chosen")):
            raise _nothing(counts)
        sizes, notes = _split(workspace, database, options)
        if options.original_names:
            assign_names(workspace, database, FORMATS[format], variants, choice.resized)
        write: Writer = pkgutil.resolve_name(f"{__package__}.{FORMATS[format].writer}")
        with filling(folder) as draft, contextlib.ExitStack() as stack:
            for split, total in sizes.items():  # each is laid out as a whole export is
                (place := draft / (split or "")).mkdir(exist_ok=True)
                progress.begin(f"Exporting {split}" if split else "Exporting", total)
                stream = samples(workspace, database, choice, extras, split, counts, progress)
                if options.shuffle:
                    first = fullest(database, extras, split)
                    mixed = shuffled(stream, options.seed, first, place, progress)
                    stream = stack.enter_context(contextlib.closing(mixed))
                said = write(stream, place, dataclasses.replace(options, total=total)) or []
                notes += [f"In {split}/: {note}" for note in said] if split else said
            if not counts.exported:
                raise _nothing(counts)
            if empty := [split for split in sizes if split and not counts.splits[split]]:
                raise UsageError(
                    f"Each image of the split {empty[0]} has changed or gone since it was "
                    "captioned. Run `caption-assets run`, or export with --resized."
                )
            card = dataset_card(workspace, format, choice, options, counts, notes)
            (draft / "README.md").write_text(card, encoding="utf-8")
    return Exported(out, counts, variants, notes + _unexported(workspace, choice, variants))


def export_in_place(
    workspace: Workspace, choice: Choice, overwrite: bool, progress: Progress
) -> Exported:
    """Writes a sidecar beside each original."""
    counts = Counts()
    require_current_tables(workspace, progress)
    with connect(workspace.project) as database:
        variants = chosen_variants(database, workspace.config, choice)
        if len(variants) > 1:
            raise UsageError(
                "--in-place writes one .txt for each image, so give one --variant of "
                f"{', '.join(variants)}. `--format sidecar --out DIR` holds several."
            )
        choose(workspace.project, database, choice, variants, counts)
        if not len(database.table("chosen")):
            raise _nothing(counts)
        done = write_in_place(workspace, database, counts, overwrite, progress)
    if not (counts.exported or done.files["removed"]):
        counts.advice += done.notes
        raise _nothing(counts)
    return Exported(done.folder, counts, variants, done.notes, done.files)


def _split(
    workspace: Workspace, database: duckdb.DuckDBPyConnection, options: Options
) -> tuple[dict[str | None, int], list[str]]:
    """Gives `chosen` the column `split`, which is null in an export that has none."""
    if options.splits:
        sizes, notes = assign_splits(workspace, database, options.splits, options.seed)
        return dict(sizes.items()), notes
    database.execute("alter table chosen add column split varchar")
    return {None: len(database.table("chosen"))}, []


def _unexported(workspace: Workspace, choice: Choice, variants: list[str]) -> list[str]:
    """A note on the variants that a plain export lacks."""
    others = [name for name in workspace.config.variant_names if name not in variants]
    if choice.variants or choice.captioner or not others:
        return []
    return [f"This is the variant main. `--variant all` adds {', '.join(others)}."]


def _check(workspace: Workspace, format: str, out: Path, choice: Choice, options: Options) -> None:
    if not choice.images and FORMATS[format].needs_images:
        others = ", ".join(name for name, each in FORMATS.items() if not each.needs_images)
        raise UsageError(f"{format} needs its images. --no-images is for {others}.")
    if options.pack_tokens and format != "conversations":
        raise UsageError(
            "Only conversations can be packed. Drop --pack-tokens, or change --format."
        )
    if options.samples_per_file and not FORMATS[format].streamed:
        others = ", ".join(name for name, each in FORMATS.items() if each.streamed)
        raise UsageError(f"{format} is not cut into files. --samples-per-file is for {others}.")
    if options.seed and not (options.shuffle or options.splits.shares):
        raise UsageError("--seed seeds the shuffle, which is off. Add --shuffle, or drop --seed.")
    if options.original_names and not choice.images:
        raise UsageError("--names names the images' files. Drop it, or drop --no-images.")
    require_free(out)
    project = workspace.project
    for source in workspace.sources.values():
        root = Path(project.locate(source.path))
        scanned = not (
            out.is_relative_to(project.folder)
            and project.folder.is_relative_to(root)
            and project.folder != root
        )
        if out.is_relative_to(root) and scanned:
            raise UsageError(
                f"{out} lies in the source {source.name}, and would be scanned. Give another."
            )


def _nothing(counts: Counts) -> UsageError:
    reasons = ", ".join(f"{count:,} {why}" for why, count in counts.left_out.most_common() if count)
    lines = [f"There is nothing to export. Left out: {reasons or 'nothing'}.", *counts.advice]
    if (
        set(+counts.left_out) - {REASONS[why] for why in _EXPLAINED} - {YOURS}
        or not +counts.left_out
    ):
        lines[0] += " Run `caption-assets run`, or widen --where."
    return UsageError("\n".join(lines))
