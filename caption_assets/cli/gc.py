"""`gc`."""

import contextlib
import json
from typing import Annotated

import typer

from caption_assets.cli import options
from caption_assets.cli.output import err, out, table

_KINDS = {"resized": "pixels", "removed": "pixels", "captions": "captions", "leftovers": "files"}


def gc(
    project: options.ProjectFolder = None,
    delete: Annotated[
        bool, typer.Option(help="Delete unused pixels and leftovers, and what is named below.")
    ] = False,
    captions: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Also these old captions, as the list names them."),
    ] = None,
    removed: Annotated[
        bool, typer.Option(help="Also the pixels of images that were removed or changed.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """List what the configuration no longer reaches. Deletes nothing without --delete."""
    from rich.filesize import decimal

    from caption_assets.api import gc as stage
    from caption_assets.project import Project, project_folder
    from caption_assets.steps.workspace import Workspace

    workspace = Workspace(Project.open(project_folder(project)))
    with stage.undisturbed(workspace, err) if delete else contextlib.nullcontext():
        found = stage.find_garbage(workspace)
        chosen = stage.choose(found, captions or [], removed)
        if delete:
            stage.delete(workspace, chosen)
    if as_json:
        entries = [
            {**vars(item), "files": len(item.files), "deleted": delete and item in chosen}
            for item in found
        ]
        print(json.dumps(entries, indent=2))
        return
    if not found:
        out("The store holds nothing that the configuration does not reach.")
        return

    def fate(item: stage.Garbage) -> str:
        flag = {"captions": f" --captions {item.name}", "removed": " --removed"}.get(item.kind, "")
        return "deleted" if delete and item in chosen else f"--delete{flag}"

    table(
        ["what", "name", "size", "goes with", "about"],
        ([_KINDS[g.kind], g.name, decimal(g.bytes), fate(g), g.description] for g in found),
    )
    size = decimal(sum(item.bytes for item in chosen))
    out(f"\nFreed {size}." if delete else f"\nNothing was deleted. --delete would free {size}.")
