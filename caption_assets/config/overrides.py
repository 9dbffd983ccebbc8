"""The changes to a configuration that one call asks for, from flags or from Python keywords."""

import difflib
import json
import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from caption_assets.config.schema import CaptionerSettings, Config, Section, SourceSettings, Variant
from caption_assets.errors import UsageError

Values = Mapping[str, Any]
REMOVE = object()  # as a value, it takes the key out of the file, so that its default holds

PLAIN_SECTIONS: dict[str, type[Section]] = {
    name: type(info.default)
    for name, info in Config.model_fields.items()
    if isinstance(info.default, Section)
}
_LISTS: dict[str, type[Section]] = {"sources": SourceSettings, "captioners": CaptionerSettings}
SECTIONS = PLAIN_SECTIONS | _LISTS
PATH_KEYS = ("labels", "image_root", "annotations")  # of a source, beside its `path`
_BY_NAME = ("variants", "similarity")  # tables whose keys the user chooses
_CHOICES = ("recipe", "trigger", "captioner")  # keywords that are more than one key's value
_LIST_KEYS = ("banned_words", "flags")


def _keywords() -> dict[str, tuple[str, str]]:
    """The section and key that each flag or plain keyword sets. The top level is section ""."""
    homes, no_keyword = defaultdict(list), ("path", "only", "enabled")
    for section, schema in (SECTIONS | {"": Config}).items():
        for key in schema.model_fields.keys() - {*SECTIONS, *_BY_NAME, *_CHOICES, *no_keyword}:
            homes[key].append(section)
    unambiguous = {key: (found[0], key) for key, found in homes.items() if len(found) == 1}
    return unambiguous | {
        "seed": ("captioners", "seed"),
        "batch_size": ("captioners", "batch_size"),
        "revision": ("sources", "revision"),
        "sample_seed": ("select", "seed"),
        "score": ("score", "enabled"),
        "filter": ("filter", "where"),
        **{key: ("captioners", key) for key in ("where", "verify", "verify_with")},
    }


KEYWORDS = _keywords()
SETTINGS = frozenset({*KEYWORDS, *SECTIONS, *_BY_NAME, *_CHOICES})  # all that a call may name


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
    variants: Mapping[str, Values | None] = field(default_factory=dict)
    similarity: Mapping[str, str | None] = field(default_factory=dict)
    recipe: str | None = None
    trigger: str | None = None  # the word that every final caption starts with
    captioner: tuple[str, ...] = ()  # the names of those that `models` and "captioners" are for

    @classmethod
    def pick(cls, arguments: Values) -> Self:
        """From a command's arguments. Those that name no setting are the command's own."""
        sources = arguments.get("sources") or [arguments.get("source")]
        settings = {k: v for k, v in arguments.items() if k in SETTINGS and k != "sources"}
        return cls.parse([s for s in sources if s is not None], arguments.get("models"), settings)

    @classmethod
    def parse(cls, sources: Iterable[object], models: Any, settings: Values) -> Self:
        """From the arguments of `CaptionProject.configure`. A keyword that is None is not given."""
        sections: dict[str, dict[str, Any]] = defaultdict(dict)
        named: dict[str, dict[str, Values | None]] = {section: {} for section in _LISTS}
        others: dict[str, Any] = {}

        def put(section: str, key: str, value: object) -> None:
            if sections[section].setdefault(key, value) != value:
                raise UsageError(f"{section}.{key} is given twice, with two values. Give it once.")

        for keyword, value in settings.items():
            if keyword not in SETTINGS:
                raise _unknown(keyword, ["models", *SETTINGS])
            if value is None:
                continue
            if keyword in _LISTS:
                named[keyword] = _entries(keyword, value)
            elif keyword == "variants":
                others[keyword] = _entries(keyword, value)
            elif keyword == "similarity":
                others[keyword] = _phrases(value)
            elif keyword == "captioner":
                names = value if isinstance(value, list | tuple) else [value]
                others[keyword] = tuple(require_text("Each captioner", name) for name in names)
            elif keyword in _CHOICES:
                others[keyword] = require_text(keyword, value)
            elif keyword in SECTIONS and (isinstance(value, Mapping) or keyword not in KEYWORDS):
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
            **others,
        )

    def section(self, name: str) -> Values:
        return self.sections.get(name, {})


def section_values(section: str, given: object) -> dict[str, Any]:
    """Checks a dict of one section's keys, and makes its values fit for TOML. None is `REMOVE`."""
    known, values = (SECTIONS | {"variants": Variant})[section].model_fields, {}
    for key, value in _mapping(section, given, '{"key": value}').items():
        if key not in known:
            raise _unknown(key, known, f"{section}.")
        values[key] = REMOVE if value is None else _toml_value(key, value)
    return values


def _entries(section: str, given: object) -> dict[str, Values | None]:
    entries = _mapping(section, given, '{"name": {"key": value}}')
    return {name: None if v is None else section_values(section, v) for name, v in entries.items()}


def _phrases(given: object) -> dict[str, str | None]:
    """From a dict, or from the flag's `NAME=PHRASE` texts. No phrase removes the name."""
    if isinstance(given, str | list | tuple):
        texts = [given] if isinstance(given, str) else given
        pairs = [require_text("Each similarity", text).partition("=") for text in texts]
        if not all(equals for _, equals, _ in pairs):
            raise UsageError('Give similarity a name and a phrase, as in blurry="a blurry photo".')
        given = {name.strip(): phrase for name, _, phrase in pairs}
    return {
        name: require_text(f"similarity.{name}", phrase) if phrase not in (None, "") else None
        for name, phrase in _mapping("similarity", given, '{"blurry": "a blurry photo"}').items()
    }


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
    if key == "schema" and (isinstance(value, Mapping) or str(value).lstrip().startswith("{")):
        return _inline_schema(value)
    if key == "verify_with" and (isinstance(value, Mapping) or str(value).lstrip().startswith("{")):
        return _verifier_keys(value)
    if key in _LIST_KEYS:
        return _words(key, value)
    is_text = key in (*PATH_KEYS, "path", "schema", "store", "model", "name")
    if isinstance(value, Mapping) and not is_text:
        inner = _mapping(key, value, '{"key": value}')
        return {name: _toml_value(f"{key}.{name}", each) for name, each in inner.items()}
    if isinstance(value, int | float) and not is_text:
        return value
    if not is_text and not isinstance(value, str | os.PathLike):
        raise UsageError(f"{key} must be a str, a number or a bool, not {value!r}.")
    return require_text(key, value)


def _inline_schema(given: object) -> object:
    """From a dict, or from its JSON text."""
    try:
        schema = json.loads(given if isinstance(given, str) else json.dumps(given, default=dict))
    except (TypeError, ValueError) as error:
        raise UsageError(f"schema is not JSON: {error}. Give a JSON Schema or its file.") from None
    if _has_null(schema):
        raise UsageError("TOML has no null, so save this schema as a file, and give its path.")
    return schema


def _verifier_keys(given: object) -> object:
    """From a dict, or from its JSON text."""
    try:
        keys = json.loads(given) if isinstance(given, str) else given
    except ValueError as error:
        raise UsageError(f"verify_with is not JSON: {error}. Give a model, or its keys.") from None
    keys = _mapping("verify_with", keys, '{"model": "smolvlm2-2.2b"}')
    return {key: _toml_value(key, value) for key, value in keys.items() if value is not None}


def _has_null(value: object) -> bool:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return value is None or any(map(_has_null, inner))


def _words(key: str, given: object) -> object:
    """From a list, or from a flag's text, which has commas between them. "" removes the key."""
    if isinstance(given, str):
        return [word.strip() for word in given.split(",") if word.strip()] or REMOVE
    if not isinstance(given, list | tuple):
        raise UsageError(f'{key} takes a list, such as ["a", "b"], not {given!r}.')
    return [require_text(f"Each of {key}", word) for word in given]
