"""`ui`."""

import inspect
from pathlib import Path
from typing import Annotated, Any

import typer

from caption_assets.cli.output import err, out
from caption_assets.cli.run import run


def ui(
    *,
    project: Path | None,
    allow_removals: bool,
    port: Annotated[int, typer.Option(metavar="N", min=1, max=65535)] = 3000,
    cron: Annotated[
        str | None, typer.Option(metavar="EXPRESSION", help="When to caption what is missing.")
    ] = None,
    watch: Annotated[
        bool | None, typer.Option("--watch/--no-watch", help="Caption files as they arrive.")
    ] = None,
    **settings: Any,
) -> None:
    """Scan, then serve the Dagster UI and daemon for the project, on 127.0.0.1.

    It takes the flags of `run`, and saves them in captions.toml. "Materialize all" does the work.
    """
    from caption_assets.api.configure import draft, save
    from caption_assets.cli.progress import TerminalProgress
    from caption_assets.config.edit import Overrides
    from caption_assets.defs.automation import build_schedules
    from caption_assets.defs.serve import serve
    from caption_assets.project import project_folder

    new = draft(project_folder(project), Overrides.pick({**settings, "cron": cron, "watch": watch}))
    build_schedules(new.project)  # only Dagster can refuse a cron expression
    saved = save(new, err, pin_models=False)
    raise typer.Exit(1 if serve(saved, port, out, TerminalProgress, allow_removals) else 0)


def _add_flags_of_run() -> None:
    """Typer reads a command's flags from its signature."""
    shared = inspect.signature(run).parameters
    own = inspect.signature(ui).parameters.values()
    flags = [p for p in own if p.kind == p.KEYWORD_ONLY and p.name not in shared]
    flags += [p.replace(kind=p.KEYWORD_ONLY) for p in shared.values()]
    ui.__signature__ = inspect.Signature(flags)  # type: ignore[attr-defined]
    ui.__annotations__ = {flag.name: flag.annotation for flag in flags}


_add_flags_of_run()
