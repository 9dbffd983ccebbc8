"""Picks the next token. An image's draws depend on its seed alone, never on its batch."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

OVERFLOW = -1  # in place of a token, for logits that are not numbers
OVERFLOW_ERROR = "the model's numbers overflowed; use --dtype bfloat16 or float32"


@dataclass(frozen=True)
class Sampler:
    temperature: float = 0.0  # 0 is greedy
    top_p: float = 1.0
    repetition_penalty: float = 1.0

    def penalize(self, logits: Tensor, seen: Tensor) -> Tensor:
        """`seen` is [rows, any length]: each row's prompt and reply so far, with any repeats."""
        logits, penalty = logits.to(torch.float32, copy=True), self.repetition_penalty
        scores = logits.gather(1, seen)
        return logits.scatter_(1, seen, torch.where(scores < 0, scores * penalty, scores / penalty))

    def __call__(self, logits: Tensor, streams: Sequence[random.Random]) -> list[int]:
        """One token for each row of [rows, vocabulary], drawn from that row's stream."""
        best, tokens = logits.max(-1)
        if self.temperature > 0:
            tokens = self._draw(logits.float() - best[:, None], streams)
        return tokens.masked_fill(~best.isfinite(), OVERFLOW).tolist()

    def _draw(self, logits: Tensor, streams: Sequence[random.Random]) -> Tensor:
        weights = (logits / self.temperature).softmax(-1)
        if self.top_p < 1:
            ranked = weights.sort(-1, descending=True).values
            kept = ((ranked.cumsum(-1) - ranked) < self.top_p).sum(-1, keepdim=True)
            weights = weights * (weights >= ranked.gather(-1, (kept - 1).clamp(min=0)))
        totals = weights.cumsum(-1)
        draws = totals.new_tensor([[1 - stream.random()] for stream in streams])  # in (0, 1]
        tokens = torch.searchsorted(totals, draws * totals[:, -1:])
        return tokens[:, 0].clamp(max=logits.shape[-1] - 1)
