"""Adds a captioner that takes over another's job for the images that meet a condition."""

from collections.abc import Callable

import tomlkit

from caption_assets.api.configure import Draft, absolute, save
from caption_assets.config import roles
from caption_assets.config.edit import add_redo_block
from caption_assets.config.overrides import Values, require_text, section_values
from caption_assets.config.parse import parse_document, validate
from caption_assets.config.schema import MAIN, CaptionerSettings
from caption_assets.errors import UsageError
from caption_assets.project import CONFIG_NAME, Project, read_config_text
from caption_assets.sql import read_sql
from caption_assets.steps.workspace import Workspace
from caption_assets.store.edits import save_subset
from caption_assets.tables.query import connect, narrowed


def add_redo(
    project: Project, where: str, given: Values, note: Callable[[str], None]
) -> tuple[Project, int]:
    """Returns the project and the count of images. If that is 0, nothing is added.

    In `given`, `captioner` or `variant` says whose job it is. The rest are the keys that differ.
    """
    given = {key: value for key, value in given.items() if value is not None}
    name, variant = (
        require_text(key, given.pop(key)) if key in given else None
        for key in ("captioner", "variant")
    )
    settings = section_values("captioners", given)
    if "only" in settings:
        raise UsageError("A redo sets `only` itself, from its condition. Leave it out.")
    base = roles.redone(project.config, name, variant)
    if not (images := _images(project, where, base, alone=name is not None)):
        note("No image meets the condition, so nothing was added.")
        return project, 0
    if not settings.keys() - {"name"}:
        raise UsageError(
            "The same settings would give the same captions. Give another --model, --prompt, "
            "--max-new-tokens or --temperature."
        )
    return add_captioner(project, base, settings, images, where, note), len(images)


def add_captioner(
    project: Project,
    base: CaptionerSettings,
    settings: Values,
    images: dict[str, str],
    where: str,
    note: Callable[[str], None],
) -> Project:
    """Writes the redo of `images`, given as content hashes by id. `where` goes into its comment."""
    settings = {
        **absolute(settings, served="endpoint" in settings),
        "only": save_subset(Workspace(project).store, images),
    }
    if "schema" in settings and base.competes_in:  # or it would be in no variant
        settings["variant"] = base.competes_in
    document = parse_document(read_config_text(project.folder) or "", CONFIG_NAME)
    comment = f"{len(images):,} images where {ascii(where)[1:-1]}"
    add_redo_block(
        document, base.name, settings, comment, has_roles=roles.has_roles(project.config)
    )
    changed = Project(project.folder, validate(document, "the flags"))
    note(f"{len(images):,} images meet the condition.")
    new = Draft(changed, tomlkit.dumps(document), project)
    return save(new, note, pin_models=True, only=changed.config.captioners[-1].name)


def _images(project: Project, where: str, base: CaptionerSettings, alone: bool) -> dict[str, str]:
    """Content hashes by id. The condition sees the rows of `base`'s variant, or its own `alone`."""
    rivals = [c for c in project.config.captioners if c.competes_in == base.competes_in]
    names = [base.name] if alone else [captioner.name for captioner in rivals]
    with connect(project) as database:
        database.execute("set variable captioners = ?", [names])
        database.execute("set variable variant = ?", [base.competes_in or MAIN])
        rows = narrowed(database.sql(read_sql("api/redo")), where)
        return dict(rows.select("image_id, content_hash").distinct().fetchall())
