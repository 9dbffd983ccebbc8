"""`export`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Option

from caption_assets.cli import options
from caption_assets.cli.output import out as say
from caption_assets.export.formats import FORMATS

if TYPE_CHECKING:
    Format = str
else:
    Format = Literal[tuple(FORMATS)]


def export(
    out: Annotated[Path, Option(metavar="DIR", help="A new or empty folder.")],
    format: Annotated[Format, Option()] = "parquet",
    project: options.ProjectFolder = None,
    where: Annotated[
        str | None, Option(metavar="SQL", help="On the columns of final_captions and images.")
    ] = None,
    captioner: Annotated[
        str | None, Option(metavar="NAME", help="Only its captions, and your edits.")
    ] = None,
    keep_flagged: Annotated[bool, Option(help="Where an image has no other caption.")] = False,
    dedupe: Annotated[bool, Option(help="One of each group of exact and near duplicates.")] = False,
    resized: Annotated[bool, Option(help="The stored pictures, not the originals.")] = False,
    images: Annotated[bool, Option(help="parquet, jsonl and csv can do without.")] = True,
    shuffle: Annotated[
        bool | None,
        Option(help="Default: for webdataset, parquet and conversations, which trainers stream."),
    ] = None,
    seed: Annotated[int, Option(metavar="N", help="Seeds the shuffle.")] = 0,
    samples_per_file: Annotated[
        int, Option(metavar="N", min=0, help="In each tar or Parquet file; 0 chooses.")
    ] = 0,
    instruction: Annotated[
        str, Option(metavar="TEXT", help="The user's turn in conversations and llava.")
    ] = "Describe this image.",
    pack_tokens: Annotated[
        int, Option(metavar="N", min=0, help="Pack conversations into rows of so many tokens.")
    ] = 0,
    pack_images: Annotated[int, Option(metavar="N", min=1, help="And so many images.")] = 3,
    image_tokens: Annotated[int, Option(metavar="N", min=0, help="What an image costs.")] = 64,
    tokenizer: Annotated[
        Path | None, Option(metavar="FILE", help="The trainer's tokenizer.json, for exact counts.")
    ] = None,
) -> None:
    """Write the final captions and their images as a trainer reads them, with a dataset card."""
    from caption_assets.cli.progress import TerminalProgress
    from caption_assets.export import export as exporting
    from caption_assets.export.base import Options
    from caption_assets.export.samples import Choice
    from caption_assets.project import Project, project_folder
    from caption_assets.steps.workspace import Workspace

    workspace = Workspace(Project.open(project_folder(project)))
    choice = Choice(where, captioner, keep_flagged, dedupe, resized, images)
    settings = Options(
        instruction,
        pack_tokens,
        pack_images,
        image_tokens,
        tokenizer,
        shuffle,
        seed,
        samples_per_file,
    )
    with TerminalProgress() as progress:
        tally, notes = exporting.export(workspace, format, out, choice, settings, progress)
    say(f"Exported {tally.exported.total():,} images to {out}")
    for reason, count in (+tally.left_out).most_common():
        say(f"  left out {count:,} {reason}")
    for note in (*tally.flag_advice, *notes):
        say(note)
    if tally.unread:
        say("Bring the project up to date with `caption-assets run`, or export with --resized.")
        raise typer.Exit(1)
