"""From a captioner's settings to a sequence's, and from its tokens to a result."""

import functools
from collections.abc import Callable, Collection

from caption_assets.backends.base import Result
from caption_assets.config.schema import CaptionerSettings
from caption_assets.engine.sampling import (
    BannedAfterFirst,
    Completion,
    FinishReason,
    LogitsProcessor,
    RepetitionPenalty,
    SamplingParams,
)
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
    ) -> None:
        """`repetition_penalty` is the checkpoint's."""
        self._text = text
        self._end_ids = frozenset(end_ids)
        self._banned = [BannedAfterFirst(frozenset(banned_ids))] if banned_ids else []
        self._penalty = repetition_penalty
        self._may_close = functools.cache(lambda token: not _CLOSERS.isdisjoint(text([token])))

    def params(self, settings: CaptionerSettings, room: int) -> SamplingParams:
        """`room` is how many more tokens the model takes after the prompt."""
        processors: list[LogitsProcessor] = [*self._banned]
        if (penalty := settings.repetition_penalty or self._penalty) != 1:
            processors.append(RepetitionPenalty(penalty))
        return SamplingParams(
            min(settings.max_new_tokens, room),
            self._end_ids,
            settings.temperature,
            settings.top_p,
            tuple(processors),
            functools.partial(self._stop, settings),
        )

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
        reply = self._text(output).strip()
        return Result(id, reply, completion.finish_reason, *counts, tuple(output))

    def _stop(self, settings: CaptionerSettings, tokens: list[int]) -> FinishReason | None:
        """Looks at the tokens first, which spares decoding the text at every step."""
        if (
            settings.first_sentence
            and any(map(self._may_close, tokens[-2:]))
            and is_complete(self._text(tokens), one_sentence=True)
        ):
            return "stop"
        if (
            settings.stop_loops
            and len(tokens) % _LOOP_CHECK_EVERY == 0
            and ends_in_a_loop(tokens)
            and is_repetitive(self._text(tokens))
        ):
            return "length"  # cut off, as the limit would have cut it
        return None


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
