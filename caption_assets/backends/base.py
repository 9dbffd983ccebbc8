"""The interface of a captioner. Imports no torch."""

import dataclasses
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, Protocol, runtime_checkable

from caption_assets.claims import Claim
from caption_assets.config.schema import CaptionerSettings


@dataclass(frozen=True)
class Request:
    id: int
    image: bytes  # a JPEG
    prompt: str
    seed: int = 0
    failed_before: bool = False  # so another failure says nothing about the captioner
    settings: CaptionerSettings | None = None  # None: those that the captioner was built with
    yes_no: bool = False  # the prompt is such a question, so `Result.support` is of use
    verify: bool = False  # a model that keeps its look at the picture may give `Result.claims`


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
    support: float | None = None  # P(Yes) / (P(Yes) + P(No)). None: the caption is the answer
    claims: tuple[Claim, ...] | None = None  # the caption's, each with its support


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


# The keys in which the requests to one loaded model may differ. The rest are settled at load.
PER_REQUEST = frozenset(
    {"name", "only", "prompt", "fallback_prompt", "max_prompt_chars", "system_prompt", "image"}
    | {"mode", "max_new_tokens", "first_sentence", "stop_loops", "repetition_penalty"}
    | {"temperature", "top_p", "seed", "schema", "start_with", "banned_words"}
    | {"where", "variant", "output", "verify", "verify_with"}
)


@runtime_checkable
class SharedCaptioner(Captioner, Protocol):
    """A loaded model that serves several captioners, as it reads `Request.settings`.

    The requests for one picture should come side by side, so that it can look at it once.
    """

    def require_settings(self, settings: CaptionerSettings) -> None:
        """Raises `UsageError` if this model cannot answer requests with these settings."""


def valid_text(text: str) -> str:
    """With U+FFFD for each lone surrogate, which UTF-8 cannot hold."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def token_count(count: object) -> int | None:
    """None for what the store's int32 columns cannot hold."""
    return int(count) if isinstance(count, numbers.Integral) and 0 <= int(count) < 2**31 else None


def checked(result: Result) -> Result:
    """A plug-in's slip fails that image, and not the chunk that it would spoil."""
    counts = (result.prompt_tokens, result.output_tokens)
    if result.error is not None:
        return Result(result.id, error=valid_text(str(result.error) or repr(result.error)))
    if result.caption is None and result.support is not None:  # it needs no words
        result = dataclasses.replace(result, caption="")
    if not isinstance(result.caption, str):
        fault = f"a caption of type {type(result.caption).__name__}, not str"
    elif result.finish_reason not in (None, "stop", "length"):
        fault = f'the finish_reason {result.finish_reason!r}, not "stop" or "length"'
    elif not all(count is None or isinstance(count, numbers.Integral) for count in counts):
        fault = "a count of tokens that is no integer"
    elif result.support is not None and not (
        isinstance(result.support, numbers.Real) and 0 <= float(result.support) <= 1
    ):
        fault = f"the support {result.support!r}, which is no probability"
    else:
        reply, finish = valid_text(result.caption), result.finish_reason
        support = None if result.support is None else float(result.support)
        prompt, output = map(token_count, counts)
        return Result(result.id, reply, finish, prompt, output, (), None, support, result.claims)
    return Result(result.id, error=f"the captioner gave {fault}")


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
