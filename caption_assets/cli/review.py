"""`report`, `search`, `edit` and `redo`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from caption_assets.cli import options
from caption_assets.cli.output import err, table
from caption_assets.cli.output import out as say

if TYPE_CHECKING:
    from caption_assets.steps.workspace import Workspace


def report(
    project: options.ProjectFolder = None,
    out: Annotated[Path, Option(metavar="FILE")] = Path("report.html"),
) -> None:
    """Write one offline page: charts, the worst captions, and a form for corrections."""
    from caption_assets.api.report import write_report

    write_report(_current(project), out)
    say(f"The report is in {out}")


def search(
    text: Annotated[str, Argument(help="Such as: a red bus")],
    project: options.ProjectFolder = None,
    limit: Annotated[int, Option(metavar="N", min=1)] = 10,
    as_json: options.Json = False,
) -> None:
    """Find the images that look most like a text."""
    from caption_assets.api import search as searching

    found = searching.search(_workspace(project), text, limit)
    if as_json:
        print(json.dumps(found, indent=2))
    else:
        table(
            ["score", "key", "caption"],
            ([round(r["score"], 3), r["key"], r["caption"]] for r in found),
        )


def edit(
    file: Annotated[Path, Argument(help="A CSV with key or image_id, and caption or exclude.")],
    project: options.ProjectFolder = None,
) -> None:
    """Import corrections and exclusions. A blank cell takes an earlier one back."""
    from caption_assets.api.edits import import_edits
    from caption_assets.cli.progress import TerminalProgress

    with TerminalProgress() as progress:
        counts = import_edits(_workspace(project), file, progress)
    say(", ".join(f"{count:,} {effect}" for effect, count in counts.items()) or "It has no rows.")


def redo(
    where: Annotated[
        str,
        Option(
            metavar="SQL",
            help='On the columns of captions and images, such as "len(flags) > 0". '
            '"chosen_from is null" picks the images with no final caption.',
        ),
    ],
    project: options.ProjectFolder = None,
    model: Annotated[str | None, Option(metavar="NAME", help="A preset, Hub id or folder.")] = None,
    name: Annotated[str | None, Option(help="Of the new captioner.")] = None,
    prompt: options.Prompt = None,
    system_prompt: options.SystemPrompt = None,
    max_new_tokens: options.MaxNewTokens = None,
    first_sentence: options.FirstSentence = None,
    temperature: options.Temperature = None,
    seed: options.Seed = None,
    repetition_penalty: options.RepetitionPenalty = None,
    tiling: options.Tiling = None,
    check: options.Check = None,
    endpoint: options.Endpoint = None,
    extra_body: options.ExtraBody = None,
    api_key_env: options.ApiKeyEnv = None,
) -> None:
    """Add a captioner for just the images that meet a condition now, and run it alone.

    What no flag sets is as in the first captioner.
    """
    given = {key: value for key, value in locals().items() if key not in ("where", "project")}
    from caption_assets.api.redo import add_redo
    from caption_assets.cli.run import run_project

    before = _current(project).project
    if (after := add_redo(before, where, given, err)) is not before:
        run_project(
            after, allow_removals=False, captions=True, about=after.config.captioners[-1].name
        )


def _workspace(folder: Path | None) -> "Workspace":
    from caption_assets.project import Project, project_folder
    from caption_assets.steps.workspace import Workspace

    return Workspace(Project.open(project_folder(folder)))


def _current(folder: Path | None) -> "Workspace":
    from caption_assets.cli.progress import TerminalProgress
    from caption_assets.tables.build import require_current_tables

    with TerminalProgress() as progress:
        require_current_tables(workspace := _workspace(folder), progress)
    return workspace
