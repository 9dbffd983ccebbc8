"""The interface of a captioner. Imports no torch."""

import functools
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, Protocol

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


@dataclass(frozen=True)
class Request:
    id: int
    image: bytes  # a JPEG
    prompt: str
    seed: int = 0
    failed_before: bool = False  # so another failure says nothing about the captioner


@dataclass(frozen=True)
class Result:
    """The model's reply as it is, or with `error` the reason why this one image has none."""

    id: int
    caption: str | None = None
    finish_reason: Literal["stop", "length"] | None = None
    prompt_tokens: int | None = None
    output_tokens: int | None = None  # the end token included
    token_ids: tuple[int, ...] = ()  # not stored; engines are compared by them
    error: str | None = None


@dataclass(frozen=True)
class Placement:
    """Where one captioner runs."""

    device: str = "auto"
    rank: int = 0  # on this machine
    threads: int = 1  # its share of the cores
    sharing: int = 1  # ranks that use the same device's memory
    warn: Callable[[str], None] = print  # tells the user
    alive: Callable[[], None] = lambda: None  # tells the watchdog that a long wait is no stall


class Captioner(Protocol):
    """Built as `Captioner(model, settings, placement)`."""

    @property
    def provenance(self) -> Mapping[str, str]:
        """How it runs: kept beside its captions, but no part of their fingerprint."""

    def caption(self, requests: Iterable[Request]) -> Iterator[Result]:
        """One result for each request, in any order."""


def valid_text(text: str) -> str:
    """With U+FFFD for each lone surrogate, which UTF-8 cannot hold."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def token_count(count: object) -> int | None:
    """None for what the store's int32 columns cannot hold."""
    return int(count) if isinstance(count, numbers.Integral) and 0 <= int(count) < 2**31 else None


def prompt_too_long(tokens: int, most: int) -> str:
    return f"the prompt and image have {tokens} tokens and the model takes {most}; shorten them"


@dataclass(frozen=True)
class ToScore:
    id: int
    image: bytes  # a JPEG
    embedding: bytes | None  # the picture's, if that is known
    texts: list[str]


@dataclass(frozen=True)
class Scored:
    id: int
    embedding: bytes  # float16, of length 1
    scores: list[float]  # one for each text


class Scorer(Protocol):
    """Built as a captioner is."""

    @property
    def provenance(self) -> Mapping[str, str]: ...

    def score(self, requests: Iterable[ToScore]) -> Iterator[Scored]:
        """One result for each request, in any order."""
