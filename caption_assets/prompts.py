"""Fills a prompt's placeholders. Any other brace is text."""

import difflib
import json
import re
from collections.abc import Mapping
from typing import Any

_PLACEHOLDER = re.compile(r"\{(label|source_text|(?:metadata|captions)\.[^{}\n]+)\}")
_GROUPS = ("metadata", "captions")  # a name follows each


def placeholders(template: str) -> set[str]:
    """The names that a template asks for, such as `label` or `metadata.city`."""
    return set(_PLACEHOLDER.findall(template))


def quoted_answers(template: str) -> list[tuple[str, str | None]]:
    """The captioner and the field of each `{captions.NAME}` and `{captions.NAME.FIELD}`."""
    paths = (name.split(".", 2) for name in _PLACEHOLDER.findall(template))
    return [(path[1], path[2] if path[2:] else None) for path in paths if path[0] == "captions"]


def misspellings(template: str) -> list[str]:
    """A sentence for each text in braces that is nearly a placeholder."""
    sentences = []
    for word in re.findall(r"\{([\w .-]{1,40})\}", _PLACEHOLDER.sub("", template)):
        head, _, rest = word.strip().partition(".")
        if close := difflib.get_close_matches(
            head.lower(), ["label", "source_text", *_GROUPS], 1, 0.7
        ):
            meant = close[0] + (f".{rest or 'NAME'}" if close[0] in _GROUPS else "")
            if close[0] == "captions" and not rest:
                continue  # {caption} is a usual way to show a reply's form
            sentences.append(f"The prompt's {{{word}}} is sent as text. Did you mean {{{meant}}}?")
    return sentences


def render(template: str, fallback: str, image: Mapping[str, Any]) -> str:
    """The prompt for one row of `images`, which has earlier replies under `captions`.

    It is `fallback` if a value is missing. What that lacks itself is left empty.
    """
    template, values = _chosen(template, fallback, image)
    # One pass, so that a value which spells a placeholder stays as it is.
    return _PLACEHOLDER.sub(lambda match: values[match[1]], template)


def has_a_value(template: str, fallback: str, image: Mapping[str, Any]) -> bool:
    """False if `render` would leave all of its prompt's placeholders empty."""
    _, values = _chosen(template, fallback, image)
    return not values or any(values.values())


def _chosen(template: str, fallback: str, image: Mapping[str, Any]) -> tuple[str, dict[str, str]]:
    """The template that is used for the image, and the values of its placeholders."""
    values = {name: _value(name, image) for name in placeholders(template)}
    if all(values.values()):
        return template, values
    return fallback, {name: _value(name, image) for name in placeholders(fallback)}


def prompt_over_limit(length: int, limit: int) -> str:
    return f"the prompt has {length:,} characters; shorten it, or raise max_prompt_chars ({limit})"


def _value(name: str, image: Mapping[str, Any]) -> str:
    if name.startswith("metadata."):
        values, key = json.loads(image.get("metadata") or "{}"), name.removeprefix("metadata.")
        value = values.get(key, values.get(key.lower()))  # a CSV's headers are kept in lower case
    elif name.startswith("captions."):
        _, captioner, *field = name.split(".", 2)
        value = image.get("captions", {}).get(captioner)
        if value and field:
            value = json.loads(value).get(field[0])
    else:
        value = image.get(name)
    if value is None:
        return ""
    return value.strip() if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
