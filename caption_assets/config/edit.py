"""Applies flags and Python keywords to `captions.toml`, keeping its comments."""

import json
import re
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from importlib import resources
from typing import Any

import tomlkit
from tomlkit.items import AoT, Comment, InlineTable, Table

from caption_assets.config.overrides import PLAIN_SECTIONS, REMOVE, Overrides, Values
from caption_assets.config.schema import CaptionerSettings
from caption_assets.errors import UsageError

VERIFY_KEYS = ("verify", "verify_with")
# What the user asks of a model, as opposed to how one model is run. A new captioner takes these
# from the first one, so that models are compared on the same task.
_TASK_KEYS = (
    *("prompt", "fallback_prompt", "system_prompt"),
    *("max_new_tokens", "first_sentence", "stop_loops"),
    *("schema", "start_with", "banned_words", "where", "variant", "output"),
    *VERIFY_KEYS,
)
RUNNING_KEYS = (
    *("dtype", "engine", "batch_size", "loader_workers", "decode_on_device", "check"),
    *("api_key_env", "concurrency", "timeout"),
)
_REMOVABLE = (  # by an empty flag
    *("labels", "subset", "split", "image_root", "annotations", "encoding", "cron"),
    *("endpoint", "system_prompt", "extra_body", "schema", "start_with", "where", "variant"),
    "verify_with",
)
_VERBATIM = ("schema", "replace")  # tables whose keys are no settings, and whose order is kept
_NOTES = {
    "model": "a preset, a Hub id or a folder",
    "prompt": "may use {label}, {source_text}, {metadata.NAME} and {captions.NAME}",
    "path": "may be changed when the images move; the name above must stay",
}


def template() -> str:
    return resources.files(__package__).joinpath("template.toml").read_text(encoding="utf-8")


def apply_flags(
    document: tomlkit.TOMLDocument,
    flags: Overrides,
    *,
    locate: Callable[[str], str],
    identify: Callable[[str], str],
) -> None:
    """Edits a valid document in place.

    `locate` and `identify` give one spelling to equal paths and to equal models.
    """
    _update(document, flags.section(""))
    for section in PLAIN_SECTIONS:
        if values := flags.section(section):
            _update(document.setdefault(section, tomlkit.table()), values)
    _set_phrases(document, flags.similarity)
    set_variants(document, flags.variants)

    named = _add_and_remove(document, "sources", flags.named_sources, required="path")
    sources, source_keys = list(document.get("sources", [])), flags.section("sources")
    if flags.source is not None:
        entries, paths = _entries(document, "sources"), [flags.source, *flags.more_sources]
        sources = [_find_or_add_source(entries, path, source_keys, locate) for path in paths]
    for source in sources:
        _update(source, source_keys)

    if flags.models:
        _replace_captioners(_entries(document, "captioners"), flags, identify)
    named += _add_and_remove(document, "captioners", flags.named_captioners, required="model")
    captioners, for_all = document.get("captioners", []), flags.section("captioners")
    verifiable = [
        _can_be_verified({**each, **for_all, **(flags.named_captioners.get(each["name"]) or {})})
        for each in captioners
    ]
    for captioner, can_be_verified in zip(captioners, verifiable, strict=True):
        values = for_all
        if "only" in captioner:  # a redo keeps what it was made to ask
            allowed = (*RUNNING_KEYS, *VERIFY_KEYS, *{"endpoint"}.intersection(captioner))
            values = {key: value for key, value in values.items() if key in allowed}
        if not can_be_verified and any(verifiable) and values.get("verify") != "off":
            values = {key: value for key, value in values.items() if key not in VERIFY_KEYS}
        _update(captioner, values)

    for entry, values in named:  # last, so that they win over what is set for all
        _update(entry, values)


def _can_be_verified(captioner: Values) -> bool:
    sees = captioner.get("image", True) or captioner.get("verify_with", "") not in ("", REMOVE)
    return bool(sees) and captioner.get("schema", "") in ("", REMOVE)


def _set_phrases(document: tomlkit.TOMLDocument, phrases: Mapping[str, str | None]) -> None:
    for name, phrase in phrases.items():
        if phrase is None:
            document.get("similarity", {}).pop(name, None)
        else:
            _update(document.setdefault("similarity", tomlkit.table()), {name: phrase})


def set_variants(document: tomlkit.TOMLDocument, variants: Mapping[str, Values | None]) -> None:
    """None removes a variant's rules."""
    for name, values in variants.items():
        if values is None:
            document.get("variants", {}).pop(name, None)
            continue
        if name not in document.setdefault("variants", tomlkit.table(is_super_table=True)):
            document["variants"][name] = {}
        _update(document["variants"][name], values)


def _add_and_remove(
    document: tomlkit.TOMLDocument, section: str, named: Mapping[str, Values | None], required: str
) -> list[tuple[Table, Values]]:
    """Adds the named entries that are new, and removes those that are None.

    Returns the others, each with the values that are yet to be set in it.
    """
    if not named:
        return []
    entries, noun = _entries(document, section), section.removesuffix("s")
    names = [entry["name"] for entry in entries]
    for name, values in named.items():
        if name in names:
            continue
        if values is None or values.get(required, REMOVE) is REMOVE:
            fix = "" if values is None else f" To add it, give its {required}."
            raise UsageError(
                f"There is no {noun} {name!r}. The project has {', '.join(names) or 'none'}.{fix}"
            )
        entries.append(_table({"name": name, required: values[required]}))
    if all(named.get(entry["name"], {}) is None for entry in entries):
        raise UsageError(f"A project needs a {noun}. Add another in the same call.")
    for comment in _remove(entries, lambda entry: named.get(entry["name"], {}) is None):
        entries[-1].add(comment)
    return [(entry, values) for entry in entries if (values := named.get(entry["name"]))]


def _remove(entries: AoT, unwanted: Callable[[Table], bool]) -> list[Comment]:
    """Deletes entries, and returns their comment lines, which may be about what follows them."""
    comments: list[Comment] = []
    for index in reversed(range(len(entries))):
        if unwanted(entries[index]):
            body = entries[index].value.body
            comments[:0] = [item for _, item in body if isinstance(item, Comment)]
            del entries[index]
    return comments


def add_recipe(document: tomlkit.TOMLDocument, name: str, recipe: tomlkit.TOMLDocument) -> None:
    """Puts its captioners in place of all others. Any other key that is set already stays."""
    document["recipe"] = tomlkit.item(name).comment("its blocks are below, and are yours to edit")
    _entries(document, "sources")  # so that they stand above the recipe
    document.pop("captioners", None)
    _add_missing(document, recipe)


def _add_missing(table: MutableMapping[str, Any], more: Mapping[str, Any]) -> None:
    for key, value in more.items():
        if key not in table:
            table[key] = value
        elif isinstance(value, Mapping):
            _add_missing(table[key], value)


def add_redo_block(
    document: tomlkit.TOMLDocument, base: str, settings: Values, note: str, *, has_roles: bool
) -> None:
    """What `settings` lack is the captioner `base`'s: all of it, or for another model its task.

    Where captioners have roles, it is named after `base`, and a text-only step stays one.
    """
    entries = _entries(document, "captioners")
    old = next(entry.unwrap() for entry in entries if entry["name"] == base)
    if settings.get("model", old["model"]) != old["model"]:
        task = (*_TASK_KEYS, "image") if has_roles else _TASK_KEYS
        old = {key: old[key] for key in task if key in old}
    values = {key: v for key, v in {**old, **settings}.items() if v not in ("", REMOVE)}
    slug = base if has_roles else _unique_name(values.get("model", ""), [])
    taken = [entry["name"] for entry in entries]
    values["name"] = settings.get("name") or _unique_name(f"{slug}_redo", taken)
    entries.append(_table({key: values[key] for key in ("name", *values)}))
    entries[-1]["only"] = tomlkit.item(values["only"]).comment(note)


def _update(table: MutableMapping[str, Any], values: Mapping[str, Any]) -> None:
    """Sets each value. A key that is there keeps its place and its comment."""
    for key, value in values.items():
        if value is REMOVE or (value == "" and (key in _REMOVABLE or key.endswith("_column"))):
            table.pop(key, None)
        elif isinstance(value, Mapping) and key in _VERBATIM:
            if key not in table or json.dumps(table[key].unwrap()) != json.dumps(value):
                table.pop(key, None)
                table[key] = _inline(value)
        elif isinstance(value, Mapping):
            if not isinstance(table.get(key), Mapping):
                table[key] = tomlkit.inline_table()
            _update(table[key], dict.fromkeys(table[key], REMOVE) | dict(value))
        elif value is not None and table.get(key) != value:
            table[key] = value


def _inline(values: Values) -> InlineTable:
    """In the order given. As sections, those that are tables would go last."""
    table = tomlkit.inline_table()
    for key, value in values.items():
        table[key] = _inline(value) if isinstance(value, Mapping) else value
    return table


def _entries(document: tomlkit.TOMLDocument, section: str) -> AoT:
    """The section as `[[section]]` tables, also where the user wrote an inline array."""
    if not isinstance(document.get(section), AoT):
        entries = tomlkit.aot()
        for inline in document.pop(section, []):
            entries.append(_table(inline.unwrap()))
        document[section] = entries
    return document[section]


def _table(values: Mapping[str, Any]) -> Table:
    table = tomlkit.table()
    table.trivia.indent = "\n"
    for key, value in values.items():
        item = _inline(value) if isinstance(value, Mapping) else tomlkit.item(value)
        table[key] = item.comment(_NOTES[key]) if key in _NOTES else item
    return table


def _find_or_add_source(
    sources: AoT, path: str, keys: Mapping[str, Any], locate: Callable[[str], str]
) -> Table:
    """Another split or subset of a dataset is another source."""
    for source in sources:
        parts = ((keys.get(key), source.get(key)) for key in ("subset", "split"))
        if locate(source["path"]) == locate(path) and all(a == b for a, b in parts if a and b):
            return source
    for source in sources:
        old, new = _listed(locate(source["path"])), _listed(locate(path))
        if old & new and len(old | new) > 1:  # a shell's expansions of one glob, at two times
            if len(new) > 1:
                source["path"] = path
            return source
    name = _unique_name(path, (source["name"] for source in sources))
    sources.append(_table({"name": name, "path": path}))
    return sources[-1]


def _listed(path: str) -> set[str]:
    """The files of `folder/{a.tar,b.tar}`, or else the path itself."""
    match = re.fullmatch(r"(.*/)\{([^{}/]+)\}", path)
    return {match[1] + name for name in match[2].split(",")} if match else {path}


def _replace_captioners(entries: AoT, flags: Overrides, identify: Callable[[str], str]) -> None:
    """Leaves a captioner for each of the models, the redos, and those that the call names."""
    models = flags.models
    first = entries[0].unwrap() if entries else {}
    task = {
        key: CaptionerSettings.model_fields[key].default for key in ("prompt", "max_new_tokens")
    }
    task |= {key: first[key] for key in _TASK_KEYS if key in first}

    wanted = {identify(model) for model in models}
    orphaned_comments = _remove(
        entries,
        lambda entry: (
            identify(entry["model"]) not in wanted
            and "only" not in entry
            and entry["name"] not in flags.named_captioners
        ),
    )

    unmatched = [
        identify(entry["model"])
        for entry in entries
        if "only" not in entry and flags.named_captioners.get(entry["name"], {}) is not None
    ]
    for model in models:
        if identify(model) in unmatched:
            unmatched.remove(identify(model))
        else:
            name = _unique_name(model, (entry["name"] for entry in entries))
            place = sum("only" not in entry for entry in entries)
            entries.insert(place, _table({"name": name, "model": model, **task}))
    for comment in orphaned_comments:
        entries[-1].add(comment)


def _unique_name(path: str, taken: Iterable[str]) -> str:
    """A slug of the path's last part that is no pattern, numbered on a clash."""
    parts = [part for part in re.split(r"[/:]", path) if part] or [""]
    last = next((part for part in reversed(parts) if not re.search(r"[*{]", part)), parts[-1])
    slug = re.sub(r"[^a-z0-9]+", "_", last.lower()).strip("_")[:80] or "images"
    used = set(taken)
    name, number = slug, 1
    while name in used:
        number += 1
        name = f"{slug}_{number}"
    return name
