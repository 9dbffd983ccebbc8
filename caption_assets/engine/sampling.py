"""Picks each sequence's next token by its own settings. Draws never depend on the batch."""

import random
from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

OVERFLOW = -1  # in place of a token, for logits that are not numbers
OVERFLOW_ERROR = "the model's numbers overflowed; use --dtype bfloat16 or float32"
FinishReason = Literal["stop", "length"]


class LogitsProcessor(Protocol):
    """Equal processors are called once for all their sequences, so each must be hashable."""

    def __call__(self, logits: Tensor, completions: list["Completion"]) -> None:
        """Changes float32 [completions, vocabulary] in place. A step may be repeated."""


class Rewind(NamedTuple):
    """In place of a token: the reply goes back to this many, and on from there."""

    tokens: int


class Guide(Protocol):
    """Follows one reply, and holds what its logits processor needs to know of it."""

    def take(self, output: list[int], token: int) -> int | Rewind:
        """What is to follow `output`: this token, or another. Called once for each."""


@dataclass(frozen=True)
class SamplingParams:
    max_new_tokens: int
    end_ids: frozenset[int]
    temperature: float = 0.0  # 0 is greedy
    top_p: float = 1.0
    processors: tuple[LogitsProcessor, ...] = ()
    # Is given the reply's tokens after each one, and says if it ends early, and as what.
    stop: Callable[[list[int]], FinishReason | None] = lambda _: None
    opening: tuple[int, ...] = ()  # the reply's first tokens, whatever is sampled
    guide: Guide | None = None


class Completion:
    """One reply, while it is written and afterwards."""

    def __init__(self, prompt_ids: list[int], params: SamplingParams, seed: int = 0) -> None:
        self.params = params
        self.token_ids = array("q", prompt_ids)  # and the reply's
        self.length = len(prompt_ids)  # of both. Attributes, as each step reads them for each row
        self.finished = False
        self.output: list[int] = []
        self.finish_reason: FinishReason | None = None
        self.error: str | None = None
        self._random = random.Random(seed) if params.temperature else None
        # In (0, 1]. It is kept until a token comes of it, so a repeated step picks the same.
        self.draw = 1 - self._random.random() if self._random else 1.0

    def append(self, token: int) -> None:
        """The params' opening or guide may put another in its place."""
        params, output = self.params, self.output
        if len(output) < len(params.opening):
            token = params.opening[len(output)]
        if token == OVERFLOW:
            self.fail(OVERFLOW_ERROR)
            return
        if self._random and len(output) >= len(params.opening):
            self.draw = 1 - self._random.random()
        if params.guide:
            if isinstance(taken := params.guide.take(output, token), Rewind):
                self.length -= len(output) - taken.tokens
                del output[taken.tokens :], self.token_ids[self.length :]
                return  # the next step writes over the cache's later keys
            token = taken
        output.append(token)
        self.token_ids.append(token)
        self.length += 1
        if len(output) <= len(params.opening):  # which is shorter than the limit
            return
        reason: FinishReason | None = "stop" if token in params.end_ids else params.stop(output)
        if reason or len(output) >= params.max_new_tokens:
            self.finish_reason, self.finished = reason or "length", True

    def fail(self, error: str) -> None:
        self.error, self.finished = error, True


@dataclass(frozen=True)
class RepetitionPenalty:
    """Makes each token of the prompt and the reply less likely."""

    penalty: float

    def __call__(self, logits: Tensor, completions: list[Completion]) -> None:
        seen = np.empty((len(completions), max(c.length for c in completions)), np.int64)
        for row, completion in zip(seen, completions, strict=True):
            count = completion.length
            row[:count], row[count:] = completion.token_ids, completion.token_ids[0]
        tokens = torch.from_numpy(seen).to(logits.device)
        scores = logits.gather(1, tokens)
        lowered = torch.where(scores < 0, scores * self.penalty, scores / self.penalty)
        logits.scatter_(1, tokens, lowered)


@dataclass(frozen=True)
class BannedAfterFirst:
    """Tokens that may open a reply, and stand nowhere else in it."""

    token_ids: frozenset[int]

    def __call__(self, logits: Tensor, completions: list[Completion]) -> None:
        rows = [row for row, completion in enumerate(completions) if completion.output]
        for token in self.token_ids:
            logits[slice(None) if len(rows) == len(logits) else rows, token] = -torch.inf


def sample(logits: Tensor, completions: Sequence[Completion]) -> list[int]:
    """The next token for each row of [completions, vocabulary]. Changes neither argument."""
    return pick(logits, completions).tolist()


def pick(logits: Tensor, completions: Sequence[Completion]) -> Tensor:
    """`sample`, left on the device."""
    groups: dict[tuple, list[int]] = defaultdict(list)
    for row, completion in enumerate(completions):
        params = completion.params
        groups[params.temperature, params.top_p, params.processors].append(row)
    if len(groups) == 1:
        return _sample_alike(logits, list(completions))
    tokens = logits.new_empty(len(logits), dtype=torch.long)
    for rows in groups.values():
        index = torch.tensor(rows, device=logits.device)
        tokens[index] = _sample_alike(logits[index], [completions[row] for row in rows])
    return tokens


def _sample_alike(logits: Tensor, completions: list[Completion]) -> Tensor:
    params = completions[0].params
    if params.processors:
        logits = logits.to(torch.float32, copy=True)
        for processor in params.processors:
            processor(logits, completions)
    best, tokens = logits.max(-1)
    if params.temperature > 0:
        weights = ((logits.float() - best[:, None]) / params.temperature).softmax(-1)
        if params.top_p < 1:
            ranked = weights.sort(-1, descending=True).values
            kept = ((ranked.cumsum(-1) - ranked) < params.top_p).sum(-1, keepdim=True)
            weights = weights * (weights >= ranked.gather(-1, (kept - 1).clamp(min=0)))
        totals = weights.cumsum(-1)
        draws = totals.new_tensor([[completion.draw] for completion in completions])
        tokens = torch.searchsorted(totals, draws * totals[:, -1:])[:, 0]
        tokens = tokens.clamp(max=logits.shape[-1] - 1)
    return tokens.masked_fill(~best.isfinite(), OVERFLOW)
