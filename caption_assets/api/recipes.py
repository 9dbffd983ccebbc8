"""Writes a recipe into a project's configuration, and its trigger word."""

import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import tomlkit

from caption_assets.config.edit import add_recipe, set_variants
from caption_assets.config.overrides import Overrides
from caption_assets.config.recipes import NEEDS_TRIGGER, read_recipe
from caption_assets.config.schema import CaptionerSettings, Config, Variant
from caption_assets.errors import UsageError
from caption_assets.models.catalog import PRESETS, preset_of
from caption_assets.project import CONFIG_NAME, Project
from caption_assets.steps.workspace import Workspace


def is_new_recipe(old: Config, flags: Overrides) -> bool:
    """Once a recipe is written, its blocks are the user's."""
    return flags.recipe is not None and (flags.recipe != old.recipe or not old.captioners)


def write_recipe(
    document: tomlkit.TOMLDocument,
    before: Project | None,
    flags: Overrides,
    default_model: Callable[[], str],
    *,
    saved: bool,
) -> tuple[Overrides, list[str]]:
    """Returns the flags that are yet to be applied, and a note on each of its keys that is not."""
    recipe = read_recipe(name := str(flags.recipe))
    old = before.config if before else Config()
    removed = {c.name for c in old.captioners if flags.named_captioners.get(c.name, {}) is None}
    others = [captioner for captioner in old.captioners if captioner.name not in removed]
    unused = before is not None and _only_prepared(before)
    if saved and others and not unused:
        raise UsageError(
            f"The project has the captioners {', '.join(c.name for c in others)} already, and the "
            f"recipe {name} brings its own. Give it another --project, or delete their "
            f"[[captioners]] blocks from {CONFIG_NAME}; their stored captions stay."
        )
    if saved and name == NEEDS_TRIGGER and flags.trigger is None:
        raise UsageError(
            f"The recipe {name} starts each caption with a trigger word. Give it, as in --trigger "
            '"ohwx dog", or give --trigger "" for none.'
        )
    if not saved:  # they belong to the captioners that make way
        document.pop("variants", None)
        if old.recipe:
            document.get("filter", {}).pop("where", None)

    given = [] if flags.captioner else flags.models
    model = given[0] if given else others[0].model if unused and others else default_model()
    is_served = bool(given and flags.section("captioners").get("endpoint"))
    for captioner in recipe["captioners"].value:
        if captioner.get("image", True) or is_served:  # a server takes the text-only steps too
            captioner["model"] = model
        # Any other model may need a request, or a look at the picture, for each claim.
        if "verify" in captioner and (
            is_served or not (model.lower() in PRESETS or preset_of(model))
        ):
            captioner["verify"] = "off"
    notes = [
        f"{CONFIG_NAME} keeps its {key}. The recipe's is {value!r}."
        for key, value in _clashes(document.unwrap(), recipe.unwrap())
        if key != "captioners"
    ]
    add_recipe(document, name, recipe)
    named = {name: v for name, v in flags.named_captioners.items() if name not in removed}
    return dataclasses.replace(flags, named_captioners=named), notes


def _only_prepared(project: Project) -> bool:
    """Whether its one captioner is as `prepare` writes it, and has never run."""
    if len(project.config.captioners) != 1 or project.config.recipe:
        return False
    [captioner] = project.config.captioners
    plain = CaptionerSettings(**captioner.model_dump(include={"name", "model", "stop_loops"}))
    return plain.model_dump() == captioner.model_dump() and not Workspace(project).store.specs(
        "captions"
    )


def _clashes(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[tuple[str, object]]:
    """The dotted keys that both set, and differently, each with its value in `new`."""
    for key, value in new.items():
        if isinstance(value, Mapping):
            yield from ((f"{key}.{k}", v) for k, v in _clashes(old.get(key, {}), value))
        elif value != "" and old.get(key, value) != value:
            yield key, value


def set_trigger(document: tomlkit.TOMLDocument, config: Config, trigger: str) -> list[str]:
    """Makes it each variant's prefix. One that holds it among other words stays, with a note."""
    word, notes = trigger.strip().rstrip(", "), []
    prefix = word and f"{word}, "
    for name in dict.fromkeys(filter(None, (c.competes_in for c in config.captioners))):
        if (old := config.variants.get(name, Variant()).prefix) == prefix:
            continue
        if word and re.search(rf"(?<!\w){re.escape(word)}(?!\w)", old):
            notes.append(
                f"The prefix {old!r} holds the trigger word already, so it stays. "
                f"It is under [variants.{name}] in {CONFIG_NAME}."
            )
        else:
            set_variants(document, {name: {"prefix": prefix}})
    return notes
