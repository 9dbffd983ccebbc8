"""Applies flags and Python keywords to `captions.toml`, keeping its comments."""

import difflib
import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, MutableMapping
from dataclasses import dataclass, field
from importlib import resources
from typing import Any, Self

import tomlkit
from tomlkit.items import AoT, Comment, Table

from caption_assets.config.schema import CaptionerSettings, Config, Section, SourceSettings
from caption_assets.errors import UsageError

Values = Mapping[str, Any]
REMOVE = object()  # as a value, it takes the key out of the file, so that its default holds

_PLAIN_SECTIONS: dict[str, type[Section]] = {
    name: type(info.default)
    for name, info in Config.model_fields.items()
    if isinstance(info.default, Section)
}
_LISTS: dict[str, type[Section]] = {"sources": SourceSettings, "captioners": CaptionerSettings}
_SECTIONS = _PLAIN_SECTIONS | _LISTS
PATH_KEYS = ("labels", "image_root", "annotations")  # of a source, beside its `path`

# What the user asks of a model, as opposed to how one model is run. A new captioner takes these
# from the first one, so that models are compared on the same task.
_TASK_KEYS = (
    *("prompt", "fallback_prompt", "system_prompt"),
    *("max_new_tokens", "first_sentence", "stop_loops"),
)
_RUNNING_KEYS = (
    *("dtype", "engine", "batch_size", "loader_workers", "decode_on_device", "check"),
    *("api_key_env", "concurrency", "timeout"),
)
_REMOVABLE = (  # by an empty flag
    *("labels", "subset", "split", "image_root", "annotations", "encoding", "cron"),
    *("endpoint", "system_prompt", "extra_body"),
)
_NOTES = {
    "model": "a preset, a Hub id or a folder",
    "prompt": "may use {label}, {source_text} and {metadata.NAME}",
    "path": "may be changed when the images move; the name above must stay",
}


def _keywords() -> dict[str, tuple[str, str]]:
    """The section and key that each flag or plain keyword sets. The top level is section ""."""
    homes = defaultdict(list)
    for section, schema in (_SECTIONS | {"": Config}).items():
        for key in schema.model_fields.keys() - {*_SECTIONS, "path", "only", "enabled"}:
            homes[key].append(section)
    unambiguous = {key: (found[0], key) for key, found in homes.items() if len(found) == 1}
    return unambiguous | {
        "seed": ("captioners", "seed"),
        "batch_size": ("captioners", "batch_size"),
        "revision": ("sources", "revision"),
        "sample_seed": ("select", "seed"),
        "score": ("score", "enabled"),
    }


KEYWORDS = _keywords()


@dataclass(frozen=True)
class Overrides:
    """The changes to a configuration that one call asks for."""

    source: str | None = None
    models: list[str] = field(default_factory=list)
    more_sources: list[str] = field(default_factory=list)
    # By section. Those of "captioners" apply to each one, and those of "sources" to the sources
    # above, or else to each one.
    sections: Mapping[str, Values] = field(default_factory=dict)
    # By name. None removes the entry.
    named_sources: Mapping[str, Values | None] = field(default_factory=dict)
    named_captioners: Mapping[str, Values | None] = field(default_factory=dict)

    @classmethod
    def pick(cls, arguments: Values) -> Self:
        """From a command's arguments. Those that name no setting are the command's own."""
        sources = arguments.get("sources") or [arguments.get("source")]
        settings = {key: value for key, value in arguments.items() if key in KEYWORDS}
        return cls.parse([s for s in sources if s is not None], arguments.get("models"), settings)

    @classmethod
    def parse(cls, sources: Iterable[object], models: Any, settings: Values) -> Self:
        """From the arguments of `CaptionProject.configure`. A keyword that is None is not given."""
        sections: dict[str, dict[str, Any]] = defaultdict(dict)
        named: dict[str, dict[str, Values | None]] = {section: {} for section in _LISTS}

        def put(section: str, key: str, value: object) -> None:
            if sections[section].setdefault(key, value) != value:
                raise UsageError(f"{section}.{key} is given twice, with two values. Give it once.")

        for keyword, value in settings.items():
            if keyword not in KEYWORDS and keyword not in _SECTIONS:
                raise _unknown(keyword, ["models", *_SECTIONS, *KEYWORDS])
            if value is None:
                continue
            if keyword in _LISTS:
                for name, entry in _mapping(keyword, value, '{"name": {"key": value}}').items():
                    named[keyword][name] = None if entry is None else section_values(keyword, entry)
            elif keyword in _SECTIONS and (isinstance(value, Mapping) or keyword not in KEYWORDS):
                for key, each in section_values(keyword, value).items():
                    put(keyword, key, each)
            else:
                put(*KEYWORDS[keyword], _toml_value(keyword, value))
        if models is not None and (isinstance(models, str) or not isinstance(models, Iterable)):
            models = [models]
        paths = [require_text("Each source", source) for source in sources]
        return cls(
            source=paths[0] if paths else None,
            more_sources=paths[1:],
            models=[] if models is None else [require_text("Each model", m) for m in models],
            sections=dict(sections),
            named_sources=named["sources"],
            named_captioners=named["captioners"],
        )

    def section(self, name: str) -> Values:
        return self.sections.get(name, {})


def section_values(section: str, given: object) -> dict[str, Any]:
    """Checks a dict of one section's keys, and makes its values fit for TOML. None is `REMOVE`."""
    known, values = _SECTIONS[section].model_fields, {}
    for key, value in _mapping(section, given, '{"key": value}').items():
        if key not in known:
            raise _unknown(key, known, f"{section}.")
        values[key] = REMOVE if value is None else _toml_value(key, value)
    return values


def require_text(what: str, value: object) -> str:
    if not isinstance(value, str | os.PathLike):
        raise UsageError(f"{what} must be a str or a path, not {value!r}.")
    return os.fspath(value)


def _mapping(what: str, value: object, example: str) -> Values:
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise UsageError(f"{what} takes a dict, such as {example}, not a {type(value).__name__}.")
    return value


def _unknown(key: str, known: Collection[str], prefix: str = "") -> UsageError:
    close = difflib.get_close_matches(key, known, n=1)
    hint = f"Did you mean {close[0]}? " if close else ""
    listed = ", ".join(sorted(set(known)))
    return UsageError(f"{prefix}{key} is no setting. {hint}They are {listed}.")


def _toml_value(key: str, value: Any) -> object:
    """The value as TOML can hold it. The schema's own checks follow."""
    if getattr(value, "ndim", None) == 0:  # a NumPy scalar
        value = value.item()
    if key == "extra_body" and isinstance(value, Mapping):
        try:
            return json.dumps(dict(value))  # as its flag takes it, since TOML has no null
        except (TypeError, ValueError) as error:
            raise UsageError(f"extra_body must hold only JSON values: {error}.") from None
    is_text = key in (*PATH_KEYS, "path", "store", "model", "name")
    if isinstance(value, Mapping) and not is_text:
        inner = _mapping(key, value, '{"key": value}')
        return {name: _toml_value(f"{key}.{name}", each) for name, each in inner.items()}
    if isinstance(value, int | float) and not is_text:
        return value
    if not is_text and not isinstance(value, str | os.PathLike):
        raise UsageError(f"{key} must be a str, a number or a bool, not {value!r}.")
    return require_text(key, value)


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
    for section in _PLAIN_SECTIONS:
        if values := flags.section(section):
            _update(document.setdefault(section, tomlkit.table()), values)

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
    for captioner in document.get("captioners", []):
        values = flags.section("captioners")
        if "only" in captioner:  # a redo keeps what it was made to ask
            allowed = (*_RUNNING_KEYS, *{"endpoint"}.intersection(captioner))
            values = {key: value for key, value in values.items() if key in allowed}
        _update(captioner, values)

    for entry, values in named:  # last, so that they win over what is set for all
        _update(entry, values)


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


def add_captioner(document: tomlkit.TOMLDocument, settings: Mapping[str, Any], note: str) -> None:
    """What `settings` lack is the first captioner's: all of it, or for another model its task."""
    entries = _entries(document, "captioners")
    first = entries[0].unwrap() if entries else {}
    if settings.get("model", first.get("model")) != first.get("model"):
        first = {key: first[key] for key in _TASK_KEYS if key in first}
    values = {key: value for key, value in {**first, **settings}.items() if value != ""}
    taken, slug = [entry["name"] for entry in entries], _unique_name(values.get("model", ""), [])
    values["name"] = settings.get("name") or _unique_name(f"{slug}_redo", taken)
    entries.append(_table({key: values[key] for key in ("name", *values)}))
    entries[-1]["only"] = tomlkit.item(values["only"]).comment(note)


def differences(old: Config, new: Config) -> list[str]:
    """One line for each setting that differs."""
    lines = _changed("", old, new, skip=_SECTIONS)
    for section in _PLAIN_SECTIONS:
        lines += _changed(f"{section}.", getattr(old, section), getattr(new, section))
    for section, noun in (("sources", "source"), ("captioners", "captioner")):
        before = {item.name: item for item in getattr(old, section)}
        after = {item.name: item for item in getattr(new, section)}
        lines += [f"removed {noun} {n} (its results stay)" for n in before if n not in after]
        for name, item in after.items():
            if name in before:
                lines += _changed(f"{name}.", before[name], item)
            elif isinstance(item, CaptionerSettings):
                lines.append(f"added {noun} {name} with the prompt {item.prompt!r}")
            else:
                lines.append(f"added {noun} {name} at {item.path}")
    return lines


def _changed(prefix: str, old: Section, new: Section, skip: Collection[str] = ()) -> list[str]:
    return [
        f"{prefix}{key}: {getattr(old, key)!r} -> {value!r}"
        for key, value in new
        if key not in skip and value != getattr(old, key)
    ]


def _update(table: MutableMapping[str, Any], values: Mapping[str, Any]) -> None:
    """Sets each value. A key that is there keeps its place and its comment."""
    for key, value in values.items():
        if value is REMOVE or (value == "" and (key in _REMOVABLE or key.endswith("_column"))):
            table.pop(key, None)
        elif isinstance(value, Mapping):
            if not isinstance(table.get(key), Mapping):
                table[key] = tomlkit.inline_table()
            _update(table[key], dict.fromkeys(table[key], REMOVE) | dict(value))
        elif value is not None and table.get(key) != value:
            table[key] = value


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
        item = tomlkit.item(value)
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
