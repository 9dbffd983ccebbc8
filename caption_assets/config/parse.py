"""Turns the text of `captions.toml` into a `Config`, or into an error that says what to fix."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Any

import tomlkit
from pydantic import ValidationError
from tomlkit.exceptions import TOMLKitError

from caption_assets.config.schema import (
    CaptionerSettings,
    Checks,
    Compute,
    Config,
    Filter,
    Final,
    Flags,
    Resize,
    Schedule,
    Score,
    Section,
    Select,
    SourceSettings,
    SourceText,
    Variant,
)
from caption_assets.errors import UsageError

_SECTIONS: dict[str, tuple[str, type[Section]]] = {
    "": ("the top of the file, before any [section]", Config),
    "sources": ("[[sources]]", SourceSettings),
    "select": ("[select]", Select),
    "resize": ("[resize]", Resize),
    "filter": ("[filter]", Filter),
    "captioners": ("[[captioners]]", CaptionerSettings),
    "source_text": ("[source_text]", SourceText),
    "variants": ("[variants.NAME]", Variant),
    "compute": ("[compute]", Compute),
    "schedule": ("[schedule]", Schedule),
    "checks": ("[checks]", Checks),
    "score": ("[score]", Score),
    "flags": ("[flags]", Flags),
    "final": ("[final]", Final),
}
_PATTERNS = {"^[A-Za-z0-9_]+$": "use only letters, digits and _", r"\S": "must not be empty"}


def parse_document(text: str, origin: str) -> tomlkit.TOMLDocument:
    try:
        return tomlkit.parse(text)
    except TOMLKitError as error:
        lines = text.split("\n")
        line = lines[min(getattr(error, "line", 1), len(lines)) - 1]
        hint = ""
        if any(quote in line for quote in "\u201c\u201d\u2018\u2019"):
            hint = ' Use straight quotes ("), not curly ones.'
        elif "\\" in line:
            hint = " Put text that holds backslashes in 'single quotes'."
        raise UsageError(f"{origin} is not valid TOML: {error}.{hint}") from None


def validate(document: tomlkit.TOMLDocument, origin: str) -> Config:
    return _validate(document.unwrap(), origin)


def with_captioners(config: Config, captioners: Iterable[CaptionerSettings], origin: str) -> Config:
    """Checked as a file would be."""
    listed = [captioner.model_dump(exclude_unset=True) for captioner in captioners]
    return _validate(config.model_dump(exclude_unset=True) | {"captioners": listed}, origin)


def _validate(values: Mapping[str, Any], origin: str) -> Config:
    try:
        return Config.model_validate(values)
    except ValidationError as error:
        lines = dict.fromkeys(map(_explain, error.errors()))
        problems = "".join(f"\n  {line}" for line in lines)
        raise UsageError(f"Fix {origin}:{problems}") from None


def lone_captioner(model: str, flags: Mapping[str, Any]) -> CaptionerSettings:
    """One that is in no project, from flags. A value of None was not given."""
    given = {key: value for key, value in flags.items() if value is not None}
    document = tomlkit.document()
    document["captioners"] = [{"name": "lone", "model": model, **given}]
    return validate(document, "the flags").captioners[0]


def _explain(problem: Mapping[str, Any]) -> str:
    path = problem["loc"]
    is_key = path[-1:] == ("[key]",)
    if is_schema := path[:1] == ("captioners",) and path[2:3] == ("schema",):
        path = path[:3]  # without the name of the type that it is not
    if is_verifier := "verify_with" in path[1:3] and problem["type"] != "extra_forbidden":
        path = path[: path.index("verify_with") + 1]
    parts = path[:-1] if is_key and not is_schema else path
    where = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in parts)[1:]
    if is_schema:
        return f"{where}: give a JSON Schema's file, or the schema as a table"
    if is_verifier:
        return f'{where}: give a model, or a table such as {{ model = "…", endpoint = "…" }}'
    if problem["type"] == "extra_forbidden":
        return f"{where}: unknown key. {_suggest(path[0] if len(path) > 1 else '', path[-1])}"
    if problem["type"] == "missing":
        return f"{where}: this key is required"
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "string_pattern_mismatch":
        pattern = problem["ctx"]["pattern"]
        message = _PATTERNS.get(pattern, f"must match {pattern}")
    elif problem["type"] == "tuple_type":
        message = 'give a list, such as ["a", "b"]'
    elif problem["type"] in ("model_type", "dict_type") and (shape := _shape(path)):
        return f"{where}: {shape}"
    elif problem["type"] == "list_type" and where in _SECTIONS:
        return f"{where}: start each entry with {_SECTIONS[where][0]}"
    elif (path and path[-1] in ("endpoint", "api_key_env")) or (
        where and isinstance(problem["input"], dict)
    ):  # the value may hold a key
        return f"{where}: {message}"
    return f"{where} = {problem['input']!r}: {message}" if where else message


def _shape(path: tuple[str | int, ...]) -> str | None:
    """How to write a table, where a plain value stands in its place."""
    match path:
        case ("filter",):
            return 'write it as [filter], and under that where = "sharpness > 20"'
        case ("similarity",):
            return 'write it as [similarity], and under that blurry = "a blurry photo"'
        case ("variants",) | ("variants", _):
            return "write each variant's keys under its name, as in [variants.main]"
        case ("variants", _, "replace"):
            return 'give a table, such as { "a dog" = "the dog" }'
    return None


def _suggest(section: str, key: str) -> str:
    known = list(_SECTIONS[section][1].model_fields)
    spelling = key.lower().replace("-", "_")
    homes = [title for title, schema in _SECTIONS.values() if spelling in schema.model_fields]
    if homes and spelling not in known:
        near = difflib.get_close_matches(spelling, known, n=1, cutoff=0.8)
        here = f" Or did you mean {near[0]!r}?" if near else ""
        return f"It belongs under {' or '.join(homes)}.{here}"
    if close := difflib.get_close_matches(spelling, known, n=1):
        return f"Did you mean {close[0]!r}?"
    return f"The keys here are {', '.join(known)}."
