"""`ui`."""

from typing import Annotated

import typer

from caption_assets.cli import options
from caption_assets.cli.output import out


def ui(
    project: options.ProjectFolder = None,
    port: Annotated[int, typer.Option(metavar="N", min=1, max=65535)] = 3000,
) -> None:
    """Serve the Dagster UI and daemon for the project, on 127.0.0.1."""
    from caption_assets.defs.serve import serve
    from caption_assets.project import Project, project_folder

    raise typer.Exit(1 if serve(Project.open(project_folder(project)), port, out) else 0)
