"""Adds a captioner for just the images that a condition picks."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import tomlkit

from caption_assets.api.configure import Draft, save
from caption_assets.config.edit import add_captioner
from caption_assets.config.parse import parse_document, validate
from caption_assets.errors import UsageError
from caption_assets.models.locate import ModelName
from caption_assets.project import CONFIG_NAME, Project, read_config_text
from caption_assets.sql import read_sql
from caption_assets.steps.workspace import Workspace
from caption_assets.store.edits import save_subset
from caption_assets.tables.query import connect, narrowed


def add_redo(
    project: Project, where: str, given: Mapping[str, Any], note: Callable[[str], None]
) -> Project:
    """`given` has the captioner's keys that differ from the first captioner's."""
    with connect(project) as database:
        chosen = (
            narrowed(database.sql(read_sql("api/redo")), where)
            .select("image_id, content_hash")
            .distinct()
        )
        images = dict(chosen.fetchall())
    if not images:
        note("No image meets the condition, so nothing was added.")
        return project
    settings = {key: value for key, value in given.items() if value is not None}
    if not settings.keys() - {"name"}:
        raise UsageError(
            "The same settings would give the same captions. Give another --model, --prompt, "
            "--max-new-tokens or --temperature."
        )
    if "model" in settings and "endpoint" not in settings:
        model = ModelName.parse(settings["model"], Path.cwd())
        settings["model"] = model.name if model.kind == "folder" else settings["model"]
    settings["only"] = save_subset(Workspace(project).store, images)
    document = parse_document(read_config_text(project.folder) or "", CONFIG_NAME)
    add_captioner(document, settings, f"{len(images):,} images where {ascii(where)[1:-1]}")
    changed = Project(project.folder, validate(document, "the flags"))
    note(f"{len(images):,} images meet the condition.")
    new, name = Draft(changed, tomlkit.dumps(document), project), changed.config.captioners[-1].name
    return save(new, note, pin_models=True, only=name)
