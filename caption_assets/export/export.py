"""Writes an export whole, or not at all. A new format is a writer and a line in `FORMATS`."""

import contextlib
import dataclasses
import pkgutil
from pathlib import Path

from caption_assets.errors import UsageError
from caption_assets.export.base import Options, Writer
from caption_assets.export.card import dataset_card
from caption_assets.export.destination import filling, require_free
from caption_assets.export.formats import FORMATS
from caption_assets.export.left_out import REASONS
from caption_assets.export.samples import Choice, Counts, choose, fullest, samples
from caption_assets.export.shuffle import shuffled
from caption_assets.stages.progress import Progress
from caption_assets.stages.recipe import Recipe
from caption_assets.stages.tables.build import require_current_tables
from caption_assets.stages.tables.query import connect


def export(
    recipe: Recipe, format: str, out: Path, choice: Choice, options: Options, progress: Progress
) -> tuple[Counts, list[str]]:
    """Returns the counts, and what else the user should know."""
    out, counts = out.resolve(), Counts()
    if options.shuffle is None:
        options = dataclasses.replace(options, shuffle=FORMATS[format].streamed)
    _check(recipe, format, out, choice, options)
    require_current_tables(recipe, progress)
    with connect(recipe.project) as database, contextlib.ExitStack() as stack:
        if not (total := choose(recipe, database, choice, counts)):
            raise _nothing(counts)
        draft = stack.enter_context(filling(out))
        progress.begin("Exporting", total)
        stream = samples(recipe, database, choice, counts, progress)
        if options.shuffle:
            mixed = shuffled(stream, options.seed, fullest(database), draft, progress)
            stream = stack.enter_context(contextlib.closing(mixed))
        write: Writer = pkgutil.resolve_name(f"{__package__}.{FORMATS[format].writer}")
        notes = write(stream, draft, dataclasses.replace(options, total=total)) or []
        if not counts.exported:
            raise _nothing(counts)
        card = dataset_card(recipe, format, choice, counts, notes)
        (draft / "README.md").write_text(card, encoding="utf-8")
    return counts, notes


def _check(recipe: Recipe, format: str, out: Path, choice: Choice, options: Options) -> None:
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
    if options.seed and not options.shuffle:
        raise UsageError("--seed seeds the shuffle, which is off. Add --shuffle, or drop --seed.")
    require_free(out)
    project = recipe.project
    for source in recipe.sources.values():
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
    lines = [f"There is nothing to export. Left out: {reasons or 'nothing'}.", *counts.flag_advice]
    if set(+counts.left_out) != {REASONS["flagged"]}:
        lines[0] += " Run `caption-assets run`, or widen --where."
    return UsageError("\n".join(lines))
