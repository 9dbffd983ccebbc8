"""Creates or edits a project's `captions.toml`. A wrong call changes nothing."""

import dataclasses
import functools
import itertools
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import tomlkit

from caption_assets.api.recipes import is_new_recipe, set_trigger, write_recipe
from caption_assets.config import roles
from caption_assets.config.changes import differences
from caption_assets.config.edit import apply_flags, template
from caption_assets.config.overrides import PATH_KEYS, REMOVE, Overrides, Values
from caption_assets.config.parse import lone_captioner, parse_document, validate
from caption_assets.config.schema import Compute, Config
from caption_assets.errors import UsageError, describe
from caption_assets.execution.devices import visible_gpus
from caption_assets.execution.preflight import gpu_problem, require_runnable
from caption_assets.models.catalog import ENDPOINT
from caption_assets.models.locate import PLUGIN_PREFIX, ModelName
from caption_assets.project import CONFIG_NAME, Project, locate, read_config_text
from caption_assets.sources import hub
from caption_assets.steps.models import stored_pin
from caption_assets.steps.scan.changes import preview, remember_preview
from caption_assets.steps.workspace import Workspace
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
    notes: Sequence[str] = ()  # on what was asked for, and left as it was


def default_model(*, use_gpus: bool = True) -> str:
    gpus = visible_gpus() if use_gpus else []
    roomy = gpus and all(g.memory_mib >= _LARGE_MODEL_MIB * (1 if g.has_bf16 else 2) for g in gpus)
    return "smolvlm2-2.2b" if roomy else "smolvlm2-500m"


def draft(folder: Path, flags: Overrides, *, saved: bool = True, to_all: bool = False) -> Draft:
    """Applies the flags to a copy of the configuration. Their paths start at the current folder.

    In one that will not be `saved`, a recipe takes the place of any captioners. With `to_all`,
    captioners' flags go to each of them even if their jobs differ.
    """
    before = None
    has_source = flags.source is not None or flags.named_sources
    if (text := read_config_text(folder)) is not None or not has_source:
        before = Project.open(folder)
    document = parse_document(template() if text is None else text, CONFIG_NAME)
    if saved and flags.captioner and not (flags.models or flags.section("captioners")):
        raise UsageError(
            "--captioner says whom flags such as --prompt and --model are for, so give one of "
            "those. A run always does what any captioner lacks."
        )
    old, notes = before.config if before else Config(), list[str]()
    names_verifier = flags.section("captioners").get("verify_with") not in (None, "")
    verifies = flags.section("captioners").get("verify") in ("flag", "prune")
    new_recipe = is_new_recipe(old, flags)
    flags = dataclasses.replace(flags, models=_models(flags, Config() if new_recipe else old))
    flags = _with_absolute_paths(flags, before)
    if new_recipe:
        default = functools.partial(_default, flags, old)
        flags, notes = write_recipe(document, before, flags, default, saved=saved)
    elif not flags.models and not flags.named_captioners and not old.captioners:
        flags = dataclasses.replace(flags, models=[_default(flags, old)])

    def identify(model: str) -> str:
        return ModelName.parse(model, folder).name

    current = validate(document, "the flags")
    if not to_all:
        flags = roles.assign(current, flags, identify)
    elif flags.models:  # they replace the captioners, so what rests on those goes too
        document.pop("variants", None)
        chained = {captioner.name: None for captioner in current.captioners if captioner.quoted}
        flags = dataclasses.replace(flags, named_captioners={**chained, **flags.named_captioners})
    apply_flags(document, flags, locate=lambda path: locate(path, folder), identify=identify)
    if flags.trigger is not None:
        notes += set_trigger(document, validate(document, "the flags"), flags.trigger)
    if before is None or new_recipe:
        _stop_loops(document, Project(folder, validate(document, "the flags")))
    # From the text, which is what later runs will read.
    config = validate(parse_document(text := tomlkit.dumps(document), "the flags"), "the flags")
    if names_verifier and all(each.verify_with is None for each in config.verified.values()):
        raise UsageError("--verify-with names the model to ask. Add --verify flag, or prune.")
    if verifies and not flags.captioner:
        notes += roles.verify_gaps(config)
    return Draft(Project(folder, config), text, before, notes)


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


def unsaved_project(folder: Path, flags: Overrides, *, to_all: bool = False) -> Project:
    """The project as the flags would leave it, with only their source if they give one."""
    project = draft(folder, flags, saved=False, to_all=to_all).project
    return project.only(flags.source and source_url(flags.source, Path.cwd()))


def _models(flags: Overrides, old: Config) -> list[str]:
    """The models that were given, or else the one that a given endpoint serves."""
    if flags.models or flags.named_captioners or not flags.section("captioners").get("endpoint"):
        return flags.models
    return _served_model(flags, old)


def _default(flags: Overrides, old: Config) -> str:
    device = flags.section("compute").get("device") or old.compute.device
    return default_model(use_gpus=device not in ("cpu", "mps") and not gpu_problem(Compute()))


def _with_absolute_paths(flags: Overrides, before: Project | None) -> Overrides:
    """A relative path in the file would start at the project, not at the current folder."""
    here = Path.cwd()
    given = [] if flags.source is None else [flags.source, *flags.more_sources]
    if "" in given or any(not model.strip() for model in flags.models):
        raise UsageError("SOURCE and --model must not be empty.")

    def is_served(name: str, values: Values) -> bool:
        old = [c.endpoint for c in before.config.captioners if c.name == name] if before else []
        endpoint = values.get("endpoint", flags.section("captioners").get("endpoint", any(old)))
        return endpoint is not REMOVE and bool(endpoint)

    sources = _gather([source_url(path, here) for path in given])
    served = flags.section("captioners").get("endpoint")
    return dataclasses.replace(
        flags,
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


def absolute(values: Values, served: object = False) -> Values:
    """One section's values, with each path made absolute. A `served` model's name is no path."""
    found = dict(values)
    for key, value in values.items():
        if key == "verify_with" and isinstance(value, dict):
            found[key] = absolute(value, value.get("endpoint"))
        if not isinstance(value, str) or not value:
            continue
        if key in (*PATH_KEYS, "store", "schema"):
            found[key] = locate(value, Path.cwd())
        elif key == "path":
            found[key] = source_url(value, Path.cwd())
        elif key == "verify_with" or (key == "model" and not served):
            found[key] = _absolute_model(value)
    return found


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


def _served_model(flags: Overrides, old: Config) -> list[str]:
    """For --endpoint with no --model: none if served captioners only move, else the server's."""
    from caption_assets.backends.chat_client import ChatClient

    captioners = roles.model_users(old, flags) if roles.swaps_model(old, flags) else old.captioners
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


def require_valid(workspace: Workspace) -> None:
    """Refuses a cycle, an unknown name, and a condition, schema or variant that cannot work."""
    # Not above, as `bench` runs without DuckDB.
    from caption_assets.pipeline.graph import Graph
    from caption_assets.tables.variants import require_usable_variants

    Graph(workspace)
    require_usable_variants(workspace.project)
    for captioner in workspace.config.captioners:
        workspace.answer_schema(captioner)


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
    require_valid(workspace)
    added = [s for s in project.config.sources if before is None or s not in before.config.sources]
    with announcing_waits(waiting or note):
        for source in added:
            preview(workspace, source, waiting or note)
    captioners = [c for c in project.config.captioners if pin_models and only in (None, c.name)]
    # A captioner that verifies itself is checked as a captioner.
    verified = project.config.verified.items() if pin_models else ()
    others = [n for n, each in verified if each.verify_with and only in (None, n)]
    asked = [*captioners, *map(workspace.verifiers.__getitem__, others)]
    used = [*asked, workspace.scorer] if pin_models and not only else asked
    known = [*before.config.captioners, *before.config.verifiers.values()] if before else []
    for captioner in asked:
        if captioner not in known:
            require_runnable(captioner, workspace.model(captioner), project.config.compute)
    # A missing folder stops only a run that has work for it, unless it has never been pinned.
    models = {
        model
        for captioner in filter(None, used)
        if not ((model := workspace.model(captioner)).is_missing() and workspace.pinned(captioner))
    }
    pins = {m.pin_key(): stored_pin(workspace.store, m) or m.resolve(note) for m in models}

    try:
        if before is None or before.config.model_dump_json() != project.config.model_dump_json():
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
    for line in new.notes:
        note(line)
    return project
