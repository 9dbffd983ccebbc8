"""A project, from Python."""

import contextlib
import inspect
import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import duckdb
import numpy as np
import pyarrow as pa

from caption_assets.api.configure import configure
from caption_assets.api.status import Status, status
from caption_assets.cli.progress import TerminalProgress
from caption_assets.cli.run import run as run_command
from caption_assets.config.edit import Overrides
from caption_assets.errors import RunFailed, UsageError
from caption_assets.project import Project, project_folder
from caption_assets.steps.progress import Failures, Progress
from caption_assets.steps.workspace import Workspace
from caption_assets.system.platforms import require_unix
from caption_assets.tables.build import catch_up
from caption_assets.tables.query import connect

if TYPE_CHECKING:
    import dagster as dg

AnyPath = str | os.PathLike[str]
_SETTINGS = set(inspect.signature(run_command).parameters)
_SETTINGS -= {"sources", "models", "project", "allow_removals"}


class CaptionProject:
    """A project's folder, which need not exist until `configure`. Each call reads it anew.

    The default folder is the CLI's. A wrong call, config or source raises `UsageError`.
    """

    def __init__(self, folder: AnyPath | None = None) -> None:
        require_unix()
        self.folder = project_folder(None if folder is None else Path(folder))

    def __repr__(self) -> str:
        return f"CaptionProject({str(self.folder)!r})"

    def configure(
        self,
        *sources: AnyPath,
        models: Sequence[AnyPath] = (),
        **settings: AnyPath | int | float | bool | Mapping[str, Any],
    ) -> list[str]:
        """Creates or edits `captions.toml` as the flags of `run` do, and returns what changed."""
        if unknown := settings.keys() - _SETTINGS:
            known = ", ".join(sorted(_SETTINGS))
            raise UsageError(f"{min(unknown)} is no setting. They are models, {known}.")
        if isinstance(models, str | os.PathLike):
            models = [models]
        arguments: dict[str, object] = {key: _plain(key, value) for key, value in settings.items()}
        arguments["sources"] = [_path("Each source", source) for source in sources]
        arguments["models"] = [_path("Each model", model) for model in models or ()]
        changes: list[str] = []
        configure(self.folder, Overrides.pick(arguments), changes.append, pin_models=bool(models))
        return changes

    def run(self, *, allow_removals: bool = False, quiet: bool = False) -> Status:
        """Does whatever is missing. Raises `RunFailed`, with the tables built, if any is left."""
        return self._execute(True, allow_removals, quiet)

    def prepare(self, *, allow_removals: bool = False, quiet: bool = False) -> Status:
        """As `run`, but only scans and resizes."""
        return self._execute(False, allow_removals, quiet)

    def status(self, *, scan: bool | None = None) -> Status:
        return status(Workspace(Project.open(self.folder)), scan)

    def connect(self) -> duckdb.DuckDBPyConnection:
        """A read-only connection. It blocks no run, and goes on showing the tables as they were."""
        catch_up(project := Project.open(self.folder), Progress())
        return connect(project)

    def sql(self, query: str, parameters: Sequence[Any] | Mapping[str, Any] = ()) -> pa.Table:
        with self.connect() as database:
            try:
                rows = database.sql(query, params=parameters)
                return pa.table({}) if rows is None else rows.to_arrow_table()
            except duckdb.Error as error:
                raise UsageError(f'{error}\n"show all tables" lists their columns.') from error

    def table(self, name: str = "final_captions") -> pa.Table:
        names = self.sql("show tables")["name"].to_pylist()
        if name not in names:
            raise UsageError(f"There is no table {name!r}. They are {', '.join(names)}.")
        return self.sql("from query_table(?)", [name])

    def definitions(self, name: str = "captions") -> "dg.Definitions":
        """To merge into a Dagster code location. All names in them start with `name`."""
        from caption_assets.defs.definitions import build_definitions
        from caption_assets.defs.specs import Names

        if not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII):
            raise UsageError(
                f"{name!r} cannot start Dagster's names: use a letter, then letters, digits and _."
            )
        return build_definitions(Project.open(self.folder), names=Names(name))

    def _execute(self, captions: bool, allow_removals: bool, quiet: bool) -> Status:
        from caption_assets.defs.execute import execute

        with contextlib.nullcontext(Failures()) if quiet else TerminalProgress() as progress:
            project = configure(self.folder, Overrides(), progress.note, pin_models=captions)
            execute(project, progress, captions=captions, allow_removals=allow_removals)
        if causes := progress.causes():
            raise (UsageError if progress.wrong_call else RunFailed)("\n".join(causes))
        after = self.status(scan=False)
        if changed := after.images["pending"]:
            raise RunFailed(f"{changed:,} images changed while they were read. Run again.")
        return after


def _path(what: str, value: object) -> str:
    if not isinstance(value, str | os.PathLike):
        raise UsageError(f"{what} must be a str or a path, not {value!r}.")
    return os.fspath(value)


def _plain(key: str, value: object) -> object:
    """As TOML can hold it. The config's own checks follow."""
    value = value.item() if isinstance(value, np.generic) else value
    if key == "extra_body" and isinstance(value, Mapping):
        try:
            return json.dumps(dict(value))  # as its flag takes it
        except (TypeError, ValueError) as error:
            raise UsageError(f"extra_body must hold only JSON values: {error}.") from None
    if value is None or (isinstance(value, int | float) and key not in ("labels", "image_root")):
        return value
    return _path(key, value)
