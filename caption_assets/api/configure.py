"""Creates or edits a project's `captions.toml`. A wrong call changes nothing."""

import dataclasses
import itertools
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import tomlkit

from caption_assets.config.edit import (
    PATH_KEYS,
    REMOVE,
    Overrides,
    Values,
    add_captioner,
    apply_flags,
    differences,
    section_values,
    template,
)
from caption_assets.config.parse import lone_captioner, parse_document, validate
from caption_assets.config.schema import Compute
from caption_assets.errors import UsageError, describe
from caption_assets.execution.devices import visible_gpus
from caption_assets.execution.preflight import gpu_problem, require_runnable
from caption_assets.models.catalog import ENDPOINT
from caption_assets.models.locate import PLUGIN_PREFIX, ModelName
from caption_assets.project import CONFIG_NAME, Project, locate, read_config_text
from caption_assets.sources import hub
from caption_assets.sql import read_sql
from caption_assets.steps.models import stored_pin
from caption_assets.steps.scan.changes import preview, remember_preview
from caption_assets.steps.workspace import Workspace
from caption_assets.store.edits import save_subset
from caption_assets.system.atomic import replacing
from caption_assets.system.hub_retries import announcing_waits
from caption_assets.tables.variants import require_usable_variants

_LARGE_MODEL_MIB = 7_500  # the 2.2B's 4.5 GB of weights, and room to batch; twice that in float32


@dataclass(frozen=True)
class Draft:
    """A project as the flags would leave it."""

    project: Project
    text: str
    before: Project | None  # None for a new project


def default_model(*, use_gpus: bool = True) -> str:
    gpus = visible_gpus() if use_gpus else []
    roomy = gpus and all(g.memory_mib >= _LARGE_MODEL_MIB * (1 if g.has_bf16 else 2) for g in gpus)
    return "smolvlm2-2.2b" if roomy else "smolvlm2-500m"


def draft(folder: Path, flags: Overrides) -> Draft:
    """Applies the flags to a copy of the configuration. Their paths start at the current folder."""
    before = None
    has_source = flags.source is not None or flags.named_sources
    if (text := read_config_text(folder)) is not None or not has_source:
        before = Project.open(folder)
    document = parse_document(template() if text is None else text, CONFIG_NAME)
    flags = dataclasses.replace(flags, models=_models(flags, before))
    apply_flags(
        document,
        _with_absolute_paths(flags, before),
        locate=lambda path: locate(path, folder),
        identify=lambda model: ModelName.parse(model, folder).name,
    )
    if before is None:
        _stop_loops(document, Project(folder, validate(document, "the flags")))
    return Draft(Project(folder, validate(document, "the flags")), tomlkit.dumps(document), before)


def _stop_loops(document: tomlkit.TOMLDocument, new: Project) -> None:
    """Turns it on for a new project's local models, unless its store has captions made without."""
    local = [ModelName.of(c, new.folder).kind in ("hub", "folder") for c in new.config.captioners]
    entries = list(itertools.compress(document.get("captioners", []), local))
    specs = Workspace(new).store.specs("captions").values() if entries else []
    elsewhere = (PLUGIN_PREFIX, f"{ENDPOINT}:")
    if all(
        spec and (spec.get("stop_loops") or "only" in spec or spec["model"].startswith(elsewhere))
        for spec in specs
    ):
        for entry in entries:
            entry.setdefault("stop_loops", True)


def unsaved_project(folder: Path, flags: Overrides) -> Project:
    """The project as the flags would leave it, with only their source if they give one."""
    return draft(folder, flags).project.only(flags.source and source_url(flags.source, Path.cwd()))


def _models(flags: Overrides, before: Project | None) -> list[str]:
    """The models that were given, or else a default where the project needs one."""
    if flags.models or flags.named_captioners:
        return flags.models
    if flags.section("captioners").get("endpoint"):
        return _served_model(flags, before)
    if before and before.config.captioners:
        return []
    device = flags.section("compute").get("device") or (before and before.config.compute.device)
    return [default_model(use_gpus=device not in ("cpu", "mps") and not gpu_problem(Compute()))]


def _with_absolute_paths(flags: Overrides, before: Project | None) -> Overrides:
    """A relative path in the file would start at the project, not at the current folder."""
    here = Path.cwd()
    given = [] if flags.source is None else [flags.source, *flags.more_sources]
    if "" in given or any(not model.strip() for model in flags.models):
        raise UsageError("SOURCE and --model must not be empty.")

    def absolute(values: Values, served: object = False) -> Values:
        found = dict(values)
        for key, value in values.items():
            if value is REMOVE or not value:
                continue
            if key in (*PATH_KEYS, "store"):
                found[key] = locate(value, here)
            elif key == "path":
                found[key] = source_url(value, here)
            elif key == "model" and not served:
                found[key] = _absolute_model(value)
        return found

    def is_served(name: str, values: Values) -> bool:
        old = [c.endpoint for c in before.config.captioners if c.name == name] if before else []
        endpoint = values.get("endpoint", flags.section("captioners").get("endpoint", any(old)))
        return endpoint is not REMOVE and bool(endpoint)

    sources = _gather([source_url(path, here) for path in given])
    served = flags.section("captioners").get("endpoint")
    return Overrides(
        source=next(iter(sources), None),
        more_sources=sources[1:],
        models=flags.models if served else list(map(_absolute_model, flags.models)),
        sections={name: absolute(values) for name, values in flags.sections.items()},
        named_sources={name: v and absolute(v) for name, v in flags.named_sources.items()},
        named_captioners={
            name: values and absolute(values, is_served(name, values))
            for name, values in flags.named_captioners.items()
        },
    )


def _absolute_model(model: str) -> str:
    parsed = ModelName.parse(model, Path.cwd())
    return parsed.name if parsed.kind == "folder" else model


def source_url(path: str, here: Path) -> str:
    """`owner/name` is a dataset on the Hub, unless a folder called `owner` is here."""
    url = f"{hub.PREFIX}{path}"
    remote = hub.dataset_id(url) and path[0] != "." and not (here / path.partition("/")[0]).exists()
    return url.rstrip("/") if remote else locate(path, here)


def _gather(paths: list[str]) -> list[str]:
    """Files of one folder, as a shell makes of a glob, are one source."""
    folders, names = {os.path.dirname(p) for p in paths}, [os.path.basename(p) for p in paths]
    plain = not any(re.search(r"[{},\\]", name) for name in names)
    if len(paths) > 1 and len(folders) == 1 and plain and all(map(os.path.isfile, paths)):
        return [os.path.join(folders.pop(), f"{{{','.join(names)}}}")]
    return paths


def _served_model(flags: Overrides, before: Project | None) -> list[str]:
    """For --endpoint with no --model: none if served captioners only move, else the server's."""
    from caption_assets.backends.chat_client import ChatClient

    captioners = before.config.captioners if before else []
    if captioners and all(captioner.endpoint for captioner in captioners):
        return []
    settings = lone_captioner("unknown", flags.section("captioners"))
    if len(listed := ChatClient(settings).models()) != 1:
        choices = f"lists {', '.join(listed[:20])}" if listed else "gives no list of models"
        raise UsageError(f"{settings.endpoint} {choices}. Name one with --model.")
    return listed


def configure(
    folder: Path,
    flags: Overrides,
    note: Callable[[str], None],
    *,
    pin_models: bool,
    waiting: Callable[[str], None] | None = None,
) -> Project:
    return save(draft(folder, flags), note, pin_models=pin_models, waiting=waiting)


def add_redo(
    project: Project, where: str, given: Values, note: Callable[[str], None]
) -> tuple[Project, int]:
    """Adds a captioner for the images that meet a condition, and counts them. With none, it is not.

    `given` has the captioner's keys that differ from the first captioner's.
    """
    from caption_assets.tables.query import connect, narrowed  # `bench` runs without DuckDB

    settings = section_values("captioners", {k: v for k, v in given.items() if v is not None})
    if "only" in settings:
        raise UsageError("A redo sets `only` itself, from its condition. Leave it out.")
    with connect(project) as database:
        rows = narrowed(database.sql(read_sql("api/redo")), where)
        images = dict(rows.select("image_id, content_hash").distinct().fetchall())
    if not images:
        note("No image meets the condition, so nothing was added.")
        return project, 0
    if not settings.keys() - {"name"}:
        raise UsageError(
            "The same settings would give the same captions. Give another --model, --prompt, "
            "--max-new-tokens or --temperature."
        )
    if "model" in settings and "endpoint" not in settings:
        settings["model"] = _absolute_model(settings["model"])
    settings["only"] = save_subset(Workspace(project).store, images)
    document = parse_document(read_config_text(project.folder) or "", CONFIG_NAME)
    add_captioner(document, settings, f"{len(images):,} images where {ascii(where)[1:-1]}")
    changed = Project(project.folder, validate(document, "the flags"))
    note(f"{len(images):,} images meet the condition.")
    new, name = Draft(changed, tomlkit.dumps(document), project), changed.config.captioners[-1].name
    return save(new, note, pin_models=True, only=name), len(images)


def save(
    new: Draft,
    note: Callable[[str], None],
    *,
    pin_models: bool,
    only: str | None = None,
    waiting: Callable[[str], None] | None = None,
) -> Project:
    """Checks a draft's new sources and models, writes it, and tells `note` what changed.

    With `only`, no model but that captioner's is looked up. What takes long is told to `waiting`,
    or else to `note` too.
    """
    project, before, folder = new.project, new.before, new.project.folder
    if project.config.schedule.cron not in (None, before and before.config.schedule.cron):
        from caption_assets.defs.automation import build_schedules

        build_schedules(project)  # only Dagster can refuse a cron expression
    require_usable_variants(project)
    workspace = Workspace(project)
    added = [s for s in project.config.sources if before is None or s not in before.config.sources]
    with announcing_waits(waiting or note):
        for source in added:
            preview(workspace, source, waiting or note)
    captioners = [c for c in project.config.captioners if pin_models and only in (None, c.name)]
    used = [*captioners, workspace.scorer] if pin_models and not only else captioners
    for captioner in captioners:
        if before is None or captioner not in before.config.captioners:
            require_runnable(captioner, workspace.model(captioner), project.config.compute)
    # A missing folder stops only a run that has work for it, unless it has never been pinned.
    models = {
        model
        for captioner in filter(None, used)
        if not ((model := workspace.model(captioner)).is_missing() and workspace.pinned(captioner))
    }
    pins = {m.pin_key(): stored_pin(workspace.store, m) or m.resolve(note) for m in models}

    try:
        if before is None or before.config != project.config:
            encoded = new.text.encode()
            with replacing(project.config_file.resolve()) as file:
                file.write_bytes(encoded)
        for key, pin in pins.items():
            if not workspace.store.pinned(key):
                workspace.store.pin(key, pin)
        for source in added:
            remember_preview(workspace, source)
    except UnicodeEncodeError:
        raise UsageError("A path or prompt is not valid UTF-8. Rename or retype it.") from None
    except OSError as error:
        raise UsageError(
            f"Cannot write the project in {folder}: {describe(error)}. "
            "Choose another folder with --project."
        ) from None
    if before is None:
        note(f"Created {project.config_file}")
    else:
        for line in differences(before.config, project.config):
            note(f"{CONFIG_NAME}: {line}")
    return project
