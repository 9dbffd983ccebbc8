"""From a captioner's settings to a sequence's, and from its tokens to a result."""

import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from caption_assets.backends.answer_guide import AnswerGuide, Grammar
from caption_assets.backends.banned_words import BannedWords, WordGuide
from caption_assets.backends.base import Result
from caption_assets.backends.vocabulary import Vocabulary
from caption_assets.config.schema import CaptionerSettings
from caption_assets.engine.sampling import (
    BannedAfterFirst,
    Completion,
    FinishReason,
    LogitsProcessor,
    RepetitionPenalty,
    SamplingParams,
)
from caption_assets.errors import UsageError
from caption_assets.replies import is_complete

_CLOSERS = frozenset(".!?\"')]\u201d\u2019\u3002\uff01\uff1f\ufffd")
_LOOP_CHECK_EVERY = 8  # tokens
_LOOP_TOKENS = 32  # the fewest that must repeat earlier ones
_LOOP_REPEATS = 2  # after the first time. A model often says a sentence twice and goes on


class Decoding:
    """For one loaded model, in either local backend."""

    def __init__(
        self,
        text: Callable[[list[int]], str],
        end_ids: Collection[int],
        banned_ids: Collection[int] = (),
        repetition_penalty: float = 1.0,
        vocabulary: Vocabulary | None = None,
        may_rewind: bool = False,
    ) -> None:
        """`repetition_penalty` is the checkpoint's. With `may_rewind`, tokens can be taken back."""
        self._may_rewind = may_rewind
        self._text = text
        self._end_ids = frozenset(end_ids)
        self._banned = [BannedAfterFirst(frozenset(banned_ids))] if banned_ids else []
        self._penalty = repetition_penalty
        self._vocabulary = vocabulary or Vocabulary(lambda: None, end_ids)
        self._may_close = functools.cache(lambda token: not _CLOSERS.isdisjoint(text([token])))
        self._grammar = functools.cache(self._make_grammar)
        self._banned_words = functools.cache(self._make_banned_words)
        self._opening = functools.cache(self._tokenize_opening)

    def require_settings(self, settings: CaptionerSettings) -> None:
        """Raises `UsageError` for those that it cannot hold. Prepares the others, once."""
        least, what = 0, ""
        if settings.schema is not None:
            least, what = self._grammar(settings).least_tokens, "an answer of its schema"
        if settings.banned_words:
            self._banned_words(settings.banned_words)
        if settings.start_with:
            if self._text([]):
                raise UsageError(
                    f"{settings.name} opens each reply with reasoning, so remove start_with."
                )
            spellings = (settings.start_with, f" {settings.start_with}")
            least = 1 + max(len(self._vocabulary.encode(text.rstrip(" "))) for text in spellings)
            what = "its start_with"
        if settings.max_new_tokens < least:
            raise UsageError(
                f"{settings.name} has max_new_tokens = {settings.max_new_tokens}, which leaves no "
                f"room for {what}. Raise it to well over {least}."
            )

    def params(
        self, settings: CaptionerSettings, room: int, last_token: int | None = None
    ) -> SamplingParams:
        """For one reply. The model takes `room` more tokens after the prompt's `last_token`."""
        limit = min(settings.max_new_tokens, room)
        processors: list[LogitsProcessor] = [*self._banned]
        if (penalty := settings.repetition_penalty or self._penalty) != 1:
            processors.append(RepetitionPenalty(penalty))
        params = SamplingParams(limit, self._end_ids, settings.temperature, settings.top_p)
        if settings.schema is not None:
            grammar = self._grammar(settings)
            answer = AnswerGuide(grammar, limit, _is_looping if settings.stop_loops else None)
            return replace(
                params,
                end_ids=frozenset(),  # it ends with its last brace
                processors=(*processors, grammar),
                stop=lambda _: "stop" if answer.matcher.is_stopped() else None,
                guide=answer,
            )
        opening, words = self._opening(settings.start_with, last_token), None
        if settings.start_with and settings.start_with.endswith(" "):
            processors.append(_SpaceAfter(len(opening), self._vocabulary))
        if settings.banned_words:
            processors.append(banned := self._banned_words(settings.banned_words))
            words = WordGuide(banned, limit, len(opening), self._may_rewind)

        def stop(tokens: list[int]) -> FinishReason | None:
            reason = self._stop(settings, tokens)
            return None if reason and words and words.must_go_on else reason

        return replace(
            params, processors=tuple(processors), stop=stop, opening=opening, guide=words
        )

    def _make_grammar(self, settings: CaptionerSettings) -> Grammar:
        assert isinstance(settings.schema, dict)  # the workspace has read any file
        vocabulary = self._vocabulary
        return Grammar(settings.schema, settings.name, vocabulary.tokenizer, vocabulary.executor)

    def _make_banned_words(self, words: tuple[str, ...]) -> BannedWords:
        return BannedWords(words, self._vocabulary.texts(self._text))

    def _tokenize_opening(self, text: str | None, last_token: int | None) -> tuple[int, ...]:
        """As the model would write it: after "Assistant:", with a space first.

        A space at its end belongs to the next token.
        """
        if not text:
            return ()
        vocabulary = self._vocabulary
        follows_text = last_token is not None and vocabulary.ends_with_text(last_token)
        return tuple(vocabulary.encode(" " * follows_text + text.strip(" ")))

    def until(self, enough: Callable[[str], bool], limit: int) -> SamplingParams:
        """For one greedy reply, which ends when its text is `enough`."""
        return SamplingParams(
            limit,
            self._end_ids,
            processors=tuple(self._banned),
            stop=lambda tokens: "stop" if enough(self._text(tokens)) else None,
        )

    def result(self, id: int, completion: Completion) -> Result:
        if completion.error:
            return Result(id, error=completion.error)
        output = completion.output
        counts = completion.length - len(output), len(output)
        if not isinstance(answer := completion.params.guide, AnswerGuide):
            reply = self._text(output).strip()
            return Result(id, reply, completion.finish_reason, *counts, tuple(output))
        if error := answer.matcher.get_error():
            gist = error.partition("\n")[0]
            return Result(id, error=f"the grammar failed ({gist}); simplify the schema")
        reason = "length" if answer.shortened else completion.finish_reason
        return Result(
            id, answer.text.decode(errors="replace").strip(), reason, *counts, tuple(output)
        )

    def _stop(self, settings: CaptionerSettings, tokens: list[int]) -> FinishReason | None:
        """Looks at the tokens first, which spares decoding the text at every step."""
        if (
            settings.first_sentence
            and any(map(self._may_close, tokens[-2:]))
            and is_complete(self._text(tokens), one_sentence=True)
        ):
            return "stop"
        if settings.stop_loops and _is_looping(tokens) and is_repetitive(self._text(tokens)):
            return "length"  # cut off, as the limit would have cut it
        return None


@dataclass(frozen=True)
class _SpaceAfter:
    """A `LogitsProcessor` that lets only a space follow the opening, so "a " cannot become "an"."""

    opening_tokens: int
    vocabulary: Vocabulary

    def __call__(self, logits: Tensor, completions: list[Completion]) -> None:
        rows = [row for row, c in enumerate(completions) if len(c.output) == self.opening_tokens]
        if rows:
            spaced = self.vocabulary.starting_with_space
            bias = torch.full(logits.shape[1:], -torch.inf)
            bias[spaced[spaced < len(bias)]] = 0
            logits[rows] += bias.to(logits.device)


def _is_looping(tokens: list[int]) -> bool:
    return len(tokens) % _LOOP_CHECK_EVERY == 0 and ends_in_a_loop(tokens)


def ends_in_a_loop(tokens: list[int]) -> bool:
    """Whether they end with one run of tokens, said again and again."""
    for period in range(1, len(tokens) // (_LOOP_REPEATS + 1) + 1):
        if tokens[-1] == tokens[-1 - period]:
            span = max(_LOOP_TOKENS, _LOOP_REPEATS * period)
            if span + period <= len(tokens) and tokens[-span:] == tokens[-span - period : -period]:
                return True
    return False


def is_repetitive(text: str) -> bool:
    """Only for text that flags.sql flags as `repetition`, so no stopped reply goes unflagged."""
    text = text.replace("\n", " ").replace(",", " ").lower().strip()
    words = [word for word in text.split(" ") if word] if " " in text else list(text)
    runs = list(zip(words, words[1:], words[2:], words[3:], strict=False))
    return (
        len(text) > 30 and len(set(words)) < 0.8 * len(words) and len(runs) - len(set(runs)) >= 16
    )
