"""Finds the JSON in a reply of any backend, and fails a reply that does not fit its schema."""

import json
import re
from dataclasses import replace
from typing import Any

from jsonschema.exceptions import best_match

from caption_assets import answers
from caption_assets.backends.base import Result, valid_text
from caption_assets.replies import clean_reply

_OBJECT_START = re.compile(r'\{\s*["}]')
_STAND_IN = re.compile(r"\0(\d+)\0")
_LONGEST_REASON = 200  # characters. jsonschema's messages quote the value


class AnswerCheck:
    def __init__(self, schema: answers.Schema) -> None:
        self._validator = answers.validator(schema)

    def __call__(self, result: Result) -> Result:
        """With the bare JSON as its caption. One that does not fit keeps its reply, and fails."""
        if result.caption is None:
            return result
        try:
            text = _json_in(result.caption)
            error = self._misfit(text) if text else "the reply is not one JSON object"
        except RecursionError:
            text, error = "", "the reply is nested too deeply"
        if not error:
            return replace(result, caption=text)
        if not text and result.finish_reason == "length":
            error = "the reply ran out of tokens before its JSON ended; raise max_new_tokens"
        elif not text:
            error += "; check that the model or its server follows a schema"
        return replace(result, error=error)

    def _misfit(self, text: str) -> str | None:
        try:
            value = answers.loads(text)
            if error := best_match(self._validator.iter_errors(value)):
                reason = valid_text(f"at {error.json_path}, {error.message}")
                return f"the reply does not fit the schema: {reason[:_LONGEST_REASON]}"
            _require_storable(value)
        except ValueError as problem:
            return f"the reply holds a value that no column can: {problem}"
        return None


def _require_storable(value: Any) -> None:
    if isinstance(value, dict | list):
        for each in [*value, *value.values()] if isinstance(value, dict) else value:
            _require_storable(each)
    elif isinstance(value, str):
        value.encode()  # half of a surrogate pair
    elif isinstance(value, int | float) and not -(2**63) <= value < 2**63:
        raise ValueError("a number has over 18 digits; give it a maximum in the schema")


def _json_in(reply: str) -> str:
    """The one object that is left when fences and reasoning are gone, or "".

    Each object is taken out before the rest is cleaned, so no rule for prose can alter it.
    """
    objects, rest, end = list[str](), "", 0
    for start in (match.start() for match in _OBJECT_START.finditer(reply)):
        if start >= end:
            try:
                stop = json.JSONDecoder().raw_decode(reply, start)[1]
            except ValueError:
                continue
            rest += reply[end:start].replace("\0", "") + f"\0{len(objects)}\0"
            objects.append(reply[start : (end := stop)])
    rest = clean_reply(rest + reply[end:].replace("\0", ""))
    found = _STAND_IN.findall(rest)
    # A bracket that is left belongs to a list around it, or to an object that is broken off.
    return objects[int(found[0])] if len(found) == 1 and not re.search(r"[{\[]", rest) else ""
