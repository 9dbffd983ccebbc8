"""Creates or edits a project from command-line flags. A wrong call changes nothing."""

import dataclasses
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import tomlkit

from caption_assets.config.edit import Overrides, apply_flags, differences, template
from caption_assets.config.parse import lone_captioner, parse_document, validate
from caption_assets.config.schema import Compute
from caption_assets.errors import UsageError, describe
from caption_assets.execution.devices import visible_gpus
from caption_assets.execution.preflight import gpu_problem, require_runnable
from caption_assets.models.locate import ModelName
from caption_assets.project import CONFIG_NAME, Project, locate, read_config_text
from caption_assets.sources import hub
from caption_assets.steps.scan.changes import preview, remember_preview
from caption_assets.steps.workspace import Workspace
from caption_assets.system.atomic import replacing
from caption_assets.system.hub_retries import announcing_waits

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
    """Paths in the flags start at the current folder."""
    before = None
    if (text := read_config_text(folder)) is not None or flags.source is None:
        before = Project.open(folder)
    document = parse_document(template() if text is None else text, CONFIG_NAME)

    here = Path.cwd()
    models, served = flags.models, bool(flags.captioner.get("endpoint"))
    if served and not models:
        models = _served_model(flags, before)
    elif not models and not (before and before.config.captioners):
        device = flags.compute.get("device") or (before and before.config.compute.device)
        use_gpus = device not in ("cpu", "mps") and not gpu_problem(Compute())
        models = [default_model(use_gpus=use_gpus)]
    given = [] if flags.source is None else [flags.source, *flags.more_sources]
    if "" in given or any(not model.strip() for model in models):
        raise UsageError("SOURCE and --model must not be empty.")
    sources = _gather([source_url(path, here) for path in given])
    paths = {key: flags.source_keys.get(key) for key in ("labels", "image_root", "annotations")}
    flags = dataclasses.replace(
        flags,
        source=next(iter(sources), None),
        more_sources=sources[1:],
        source_keys={**flags.source_keys, **{k: v and locate(v, here) for k, v in paths.items()}},
        models=[
            parsed.name if parsed.kind == "folder" and not served else model
            for model in models
            for parsed in [ModelName.parse(model, here)]
        ],
    )
    apply_flags(
        document,
        flags,
        locate=lambda path: locate(path, folder),
        identify=lambda model: ModelName.parse(model, folder).name,
    )
    return Draft(Project(folder, validate(document, "the flags")), tomlkit.dumps(document), before)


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
    settings = lone_captioner("unknown", flags.captioner)
    if len(listed := ChatClient(settings).models()) != 1:
        choices = f"lists {', '.join(listed[:20])}" if listed else "gives no list of models"
        raise UsageError(f"{settings.endpoint} {choices}. Name one with --model.")
    return listed


def configure(
    folder: Path, flags: Overrides, note: Callable[[str], None], *, pin_models: bool
) -> Project:
    return save(draft(folder, flags), note, pin_models=pin_models)


def save(
    new: Draft, note: Callable[[str], None], *, pin_models: bool, only: str | None = None
) -> Project:
    """Says what changed. With `only`, no model but that captioner's is looked up."""
    project, before, folder = new.project, new.before, new.project.folder
    workspace = Workspace(project)
    added = [s for s in project.config.sources if before is None or s not in before.config.sources]
    with announcing_waits(note):
        for source in added:
            preview(workspace, source)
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
    pins = {m.pin_key(): m.resolve(note) for m in models if not workspace.store.pinned(m.pin_key())}

    try:
        if before is None or before.config != project.config:
            encoded = new.text.encode()
            with replacing(project.config_file.resolve()) as file:
                file.write_bytes(encoded)
        for key, pin in pins.items():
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
