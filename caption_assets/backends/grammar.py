"""A schema as llguidance's grammar, and how an answer can be ended. Imports no torch."""

import copy
import json
import re
from typing import NamedTuple

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from caption_assets.answers import Schema, subschemas
from caption_assets.errors import UsageError

# As json.dumps writes it. Where white space is free, a model may write nothing else.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_COMBINERS = {"$ref", "allOf", "anyOf", "oneOf"}
_LONGEST_ENDING = 1 << 14  # bytes
# The bytes that end an answer soonest come first.
_OUTSIDE_STRINGS = bytes(dict.fromkeys([*b'}],n0f"[{', *range(256)]))
_INSIDE_STRINGS = bytes(dict.fromkeys([*b'"@:/-.0aA', *range(32, 256)]))


def compile_grammar(schema: Schema, captioner: str) -> str:
    """Raises `UsageError` for a schema that decoding cannot hold a reply to."""
    text = json.dumps(_closed(schema) | {"type": "object", "x-guidance": _LAYOUT})
    grammar = f'start: " "? answer\nanswer: %json {text}'  # after "Assistant:" comes a space
    if error := LLMatcher.validate_grammar(grammar):
        raise UsageError(
            f"A local model cannot be held to the schema of {captioner} ({_gist(error)}). "
            + ("Use anyOf in place of oneOf." if "oneOf con" in error else "Remove or change that.")
        )
    return grammar


def _gist(error: str) -> str:
    """Without the place in our grammar, and the lines that quote it."""
    if regex := re.search(r"regex parse error:.*?^error: ([^\n]*)", error, re.M | re.S):
        return f"in a pattern, {regex[1]}"
    return error.partition("\n")[0].rpartition("JSON schema: ")[2].partition(". Enable ")[0]


def _closed(schema: Schema) -> Schema:
    """With no properties but those that it names, as others would have no column."""
    schema = copy.deepcopy(schema)
    parts = list(subschemas(schema))
    # Where an object is made of several, closing one would shut out the others' properties.
    if not any(
        len(each.get("allOf", ())) > 1 or ("properties" in each and _COMBINERS & each.keys())
        for each in parts
    ):
        for each in parts:
            named = each.get("properties", {}).keys()
            if named and named >= set(each.get("required", ())) and "minProperties" not in each:
                each.setdefault("additionalProperties", False)
    return schema


class Ending(NamedTuple):
    text: bytes  # a short way to end the answer
    choices: int  # how many of its values stand in for ones that the model is to choose
    plain: int  # how many of its first bytes say nothing: they are forced, close or are null


class _Bytes:
    """A tokenizer with a token for each byte."""

    tokens = (*(bytes([byte]) for byte in range(256)), b"<end>")
    eos_token_id, bos_token_id, special_token_ids = 256, None, (256,)

    def __call__(self, text: bytes) -> list[int]:
        return list(text)


def byte_matcher(grammar: str) -> LLMatcher:
    """Its masks take microseconds, where those over a model's tokens take far longer."""
    return LLMatcher(LLTokenizer(TokenizerWrapper(_Bytes()), slices=[]), grammar, log_level=0)


class Endings:
    """Finds endings for one answer while it grows, by walking its grammar byte by byte."""

    def __init__(self, matcher: LLMatcher) -> None:
        """`matcher` is a `byte_matcher`, and is left as it is."""
        self._matcher = matcher.deep_copy()
        self._read = 0  # bytes

    def after(self, answer: bytes, token: bytes = b"") -> Ending | None:
        """Of the answer so far and a token that may follow. None if none is found."""
        self._matcher.consume_tokens(list(answer[self._read :]))
        self._read = len(answer)
        matcher, start = self._matcher.deep_copy(), answer + token
        matcher.consume_tokens(list(token))
        text, plain = bytearray(start), _LONGEST_ENDING
        choices = set[int]()  # each by the count of quotes before it
        while not matcher.is_stopped() and len(text) < len(start) + _LONGEST_ENDING:
            if not (more := matcher.compute_ff_bytes()):
                allowed, inside = matcher.compute_logit_bias(), in_string(text)
                order = _INSIDE_STRINGS if inside else _OUTSIDE_STRINGS
                more = bytes([next((byte for byte in order if allowed[byte]), 0)])
                if more not in (b'"' if inside else b"}],{"):
                    choices.add(text.count(b'"'))
                    if inside or more != b"n":
                        plain = min(plain, len(text) - len(start))
            matcher.consume_tokens(list(more))
            text += more
        if matcher.is_error() or not matcher.is_stopped():
            return None
        return Ending(bytes(text[len(start) :]), len(choices), plain)


def in_string(text: bytes | bytearray) -> bool:
    """Whether the start of a JSON text ends inside a string."""
    return text.replace(b"\\\\", b"").replace(b'\\"', b"").count(b'"') % 2 == 1
