"""Applies command-line flags to `captions.toml`, keeping its comments."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, MutableMapping
from dataclasses import dataclass, field
from importlib import resources
from typing import Any, Self

import tomlkit
from tomlkit.items import AoT, Comment, Table

from caption_assets.config.schema import (
    CaptionerSettings,
    Compute,
    Config,
    Resize,
    Schedule,
    Section,
    Select,
    SourceSettings,
)

# What the user asks of a model, as opposed to how one model is run. A new captioner takes these
# from the first one, so that models are compared on the same task.
_TASK_KEYS = ("prompt", "fallback_prompt", "system_prompt", "max_new_tokens", "first_sentence")
_RUNNING_KEYS = (
    *("dtype", "engine", "batch_size", "loader_workers", "decode_on_device", "check"),
    *("api_key_env", "concurrency", "timeout"),
)
_PLAIN_SECTIONS = ("select", "resize", "compute", "schedule", "score")
_REMOVABLE = (  # by an empty flag
    *("labels", "subset", "split", "image_root", "annotations", "encoding", "cron"),
    *("endpoint", "system_prompt", "extra_body"),
)
_NOTES = {
    "model": "a preset, a Hub id or a folder",
    "prompt": "may use {label}, {source_text} and {metadata.NAME}",
    "path": "may be changed when the images move; the name above must stay",
}


@dataclass(frozen=True)
class Overrides:
    """What a command line sets. A value of None was not given."""

    source: str | None = None
    models: list[str] = field(default_factory=list)
    top: Mapping[str, Any] = field(default_factory=dict)
    source_keys: Mapping[str, Any] = field(default_factory=dict)
    resize: Mapping[str, Any] = field(default_factory=dict)
    captioner: Mapping[str, Any] = field(default_factory=dict)
    compute: Mapping[str, Any] = field(default_factory=dict)
    select: Mapping[str, Any] = field(default_factory=dict)
    more_sources: list[str] = field(default_factory=list)
    schedule: Mapping[str, Any] = field(default_factory=dict)
    score: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def pick(cls, arguments: Mapping[str, Any]) -> Self:
        """From a command's arguments, each of which is named as the key that it sets."""

        def given(keys: Iterable[str]) -> dict[str, Any]:
            return {key: arguments[key] for key in keys if key in arguments}

        # --seed is the captioners' and --revision the source's, though two sections have each key.
        select = given(Select.model_fields) | {"seed": arguments.get("sample_seed")}
        sources = arguments.get("sources") or [arguments.get("source")]
        return cls(
            source=sources[0],
            more_sources=sources[1:],
            select=select,
            models=list(arguments.get("models") or []),
            top=given(["shard_size"]),
            source_keys=given(SourceSettings.model_fields),
            resize=given(Resize.model_fields),
            captioner=given(key for key in CaptionerSettings.model_fields if key != "revision"),
            compute=given(Compute.model_fields),
            score={"enabled": arguments.get("score")},
            schedule=given(Schedule.model_fields),
        )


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
    _update(document, flags.top)
    for section in _PLAIN_SECTIONS:
        if any(value is not None for value in getattr(flags, section).values()):
            _update(document.setdefault(section, tomlkit.table()), getattr(flags, section))

    sources = list(document.get("sources", []))
    if flags.source is not None:
        entries, paths = _entries(document, "sources"), [flags.source, *flags.more_sources]
        sources = [_find_or_add_source(entries, path, flags.source_keys, locate) for path in paths]
    for source in sources:
        _update(source, flags.source_keys)

    if flags.models:
        _replace_captioners(_entries(document, "captioners"), flags.models, identify)
    for captioner in document.get("captioners", []):
        values = flags.captioner
        if "only" in captioner:  # a redo keeps what it was made to ask
            open_ = (*_RUNNING_KEYS, *{"endpoint"}.intersection(captioner))
            values = {key: value for key, value in values.items() if key in open_}
        _update(captioner, values)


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
    lines = _changed("", old, new, skip=("sources", "captioners", *_PLAIN_SECTIONS))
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
    """Sets each given value."""
    for key, value in values.items():
        if value == "" and (key in _REMOVABLE or key.endswith("_column")):
            table.pop(key, None)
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


def _replace_captioners(entries: AoT, models: list[str], identify: Callable[[str], str]) -> None:
    first = entries[0].unwrap() if entries else {}
    task = {
        key: CaptionerSettings.model_fields[key].default for key in ("prompt", "max_new_tokens")
    }
    task |= {key: first[key] for key in _TASK_KEYS if key in first}

    wanted = {identify(model) for model in models}
    orphaned_comments: list[Comment] = []
    for index in reversed(range(len(entries))):
        if identify(entries[index]["model"]) not in wanted and "only" not in entries[index]:
            body = entries[index].value.body
            orphaned_comments[:0] = [item for _, item in body if isinstance(item, Comment)]
            del entries[index]

    unmatched = [identify(entry["model"]) for entry in entries if "only" not in entry]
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
