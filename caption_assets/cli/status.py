"""`status`."""

import dataclasses
import json
from typing import Annotated

import typer

from caption_assets.cli import options
from caption_assets.cli.output import out, table


def status(
    project: options.ProjectFolder = None,
    as_json: options.Json = False,
    scan: Annotated[
        bool | None,
        typer.Option(
            "--scan/--no-scan",
            help="Look for changes in the sources. Default: in projects of up to 50,000 images.",
        ),
    ] = None,
) -> None:
    """Show what is done, and what the next run would do and why."""
    from caption_assets.api import status as stage
    from caption_assets.project import Project, project_folder
    from caption_assets.steps.workspace import Workspace

    found = stage.status(Workspace(Project.open(project_folder(project))), scan)
    if as_json:
        print(json.dumps(dataclasses.asdict(found), indent=2))
    else:
        counts = ", ".join(f"{count:,} {name}" for name, count in found.images.items())
        out(f"Images: {counts}. Shards: {found.shards:,}.\n")
        columns = ["model", "ok", "failed", "pending"]
        rows = ([name, *map(row.get, columns)] for name, row in found.captioners.items())
        table(["captioner", *columns], rows)
        if found.sources:
            out()
            titles = list(next(iter(found.sources.values())))
            table(
                ["source", *titles], ([name, *row.values()] for name, row in found.sources.items())
            )
        for note in found.notes:
            out(note)
        out("\nThe next run would:" if found.next_run else "\nNothing is left to do.")
        for step in found.next_run:
            out(f"  - {step}")
        if not found.sources and not found.next_run:
            out("The sources were not listed; --scan looks for changes in them.")
    raise typer.Exit(1 if found.next_run else 0)
