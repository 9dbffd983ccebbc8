"""Stops a local model at the end of its caption's first sentence."""

import functools
from collections.abc import Callable

from caption_assets.replies import is_complete

_CLOSERS = frozenset(".!?\"')]\u201d\u2019\u3002\uff01\uff1f\ufffd")


class Replies:
    """Turns generated tokens into a reply, and knows when to stop early."""

    def __init__(self, decode: Callable[[list[int]], str], one_sentence: bool) -> None:
        self._decode = decode
        self._one_sentence = one_sentence
        self._may_close = functools.cache(lambda token: not _CLOSERS.isdisjoint(decode([token])))

    def should_stop(self, tokens: list[int]) -> bool:
        return (
            self._one_sentence
            and any(map(self._may_close, tokens[-2:]))  # spares decoding the text at every step
            and is_complete(self._decode(tokens), one_sentence=True)
        )

    def text(self, tokens: list[int]) -> str:
        return self._decode(tokens).strip()
