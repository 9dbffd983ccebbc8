"""Picks the next token. An image's draws depend on its seed alone, never on its batch."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Sampler:
    temperature: float = 0.0  # 0 is greedy
    top_p: float = 1.0

    def __call__(self, logits: Tensor, streams: Sequence[random.Random]) -> list[int]:
        """One token for each row of [rows, vocabulary], drawn from that row's stream."""
        if self.temperature == 0:
            return logits.argmax(-1).tolist()
        logits = logits.float()
        weights = ((logits - logits.amax(-1, keepdim=True)) / self.temperature).softmax(-1)
        if self.top_p < 1:
            ranked = weights.sort(-1, descending=True).values
            kept = ((ranked.cumsum(-1) - ranked) < self.top_p).sum(-1, keepdim=True)
            weights = weights * (weights >= ranked.gather(-1, kept - 1))
        totals = weights.cumsum(-1)
        draws = totals.new_tensor([[1 - stream.random()] for stream in streams])  # in (0, 1]
        tokens = torch.searchsorted(totals, draws * totals[:, -1:])
        return tokens[:, 0].clamp(max=logits.shape[-1] - 1).tolist()
