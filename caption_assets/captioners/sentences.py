"""Finds where a reply's first sentence ends."""

import functools
import re
from collections.abc import Callable

# A full stop ends a sentence only if space follows it, which "3.5" and "example.com" lack.
_END = re.compile(r"""[.!?]+["')\]\u201d\u2019]*(?=\s)|[\u3002\uff01\uff1f](?=.)""", re.DOTALL)
_ABBREVIATION = re.compile(
    r"(?:\b(?:Mr|Mrs|Ms|Dr|Prof|St|Mt|Ft|Jr|Sr|No|vs|approx|[A-Z]|(?:[A-Za-z]\.)+[A-Za-z])"
    r"|^\s*\d+)$"
)
_CLOSERS = frozenset(".!?\"')]\u201d\u2019\u3002\uff01\uff1f\ufffd")


def first_sentence(text: str) -> str | None:
    """The first sentence, once something follows it."""
    for end in _END.finditer(text):
        if end[0] != "." or not _ABBREVIATION.search(text[: end.start()]):
            return text[: end.end()]
    return None


class Replies:
    """Turns generated tokens into a caption, and knows when to stop early."""

    def __init__(self, decode: Callable[[list[int]], str], one_sentence: bool) -> None:
        self._decode = decode
        self._one_sentence = one_sentence
        self._may_close = functools.cache(lambda token: not _CLOSERS.isdisjoint(decode([token])))

    def should_stop(self, tokens: list[int]) -> bool:
        return (
            self._one_sentence
            and any(map(self._may_close, tokens[-2:]))  # spares decoding the text at every step
            and first_sentence(self._decode(tokens)) is not None
        )

    def caption(self, tokens: list[int]) -> str:
        text = self._decode(tokens)
        return ((self._one_sentence and first_sentence(text)) or text).strip()
