"""Queues each decode step before the host has read the tokens of the one before.

A GPU then computes while the host appends tokens, ends replies and hands them out. Only the
forward pass runs ahead, so sampling still sees each reply as it stands.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from caption_assets.engine.kernels.config import KernelConfig
from caption_assets.engine.model_runner import ModelRunner
from caption_assets.engine.sampling import pick
from caption_assets.engine.scheduler import Scheduler
from caption_assets.engine.sequence import Sequence
from caption_assets.engine.stats import Stats


class _Queued(NamedTuple):
    """A step's logits, and for each row the sequence, length and latest token that it assumed."""

    logits: Tensor
    batch: list[Sequence]
    lengths: list[int]
    tokens: list[int]


class Lookahead:
    def __init__(
        self, runner: ModelRunner, scheduler: Scheduler, kernels: KernelConfig, stats: Stats
    ) -> None:
        self._runner, self._scheduler = runner, scheduler
        self._kernels, self._stats = kernels, stats
        self._queued: _Queued | None = None

    def clear(self) -> None:
        self._queued = None

    def decode(self) -> tuple[list[Sequence], list[int]]:
        """One step's sequences, and the token for each. It may be repeated after an error."""
        batch, logits = self._take()
        if logits is None:
            batch = self._scheduler.schedule_decode()
            logits = self._runner.decode(batch)
        picked = pick(logits, batch)
        if not (following := self._scheduler.schedule_after(batch)):
            return batch, picked.tolist()
        copy, copied = picked.to("cpu", non_blocking=True), None
        if picked.is_cuda:
            (copied := torch.cuda.Event()).record()
        logits = self._runner.decode(following, picked)
        if copied:
            copied.synchronize()
        tokens, others = copy.tolist(), following[len(batch) :]
        lengths = [each.length + 1 for each in batch] + [each.length for each in others]
        latest = tokens + [each.token_ids[-1] for each in others]
        self._queued = _Queued(logits, following, lengths, latest)
        return batch, tokens

    def _take(self) -> tuple[list[Sequence], Tensor | None]:
        """The queued rows, less those that have ended or that a guide gave another token."""
        queued, self._queued = self._queued, None
        if queued is None:
            return [], None
        assumed = zip(queued.batch, queued.lengths, queued.tokens, strict=True)
        rows = [
            row
            for row, (each, length, token) in enumerate(assumed)
            if not each.finished and each.length == length and each.token_ids[-1] == token
        ]
        self._stats.idle_rows += len(queued.batch) - len(rows)
        if len(rows) == len(queued.batch):
            return queued.batch, queued.logits
        logits = queued.logits[self._kernels.integers(rows)] if rows else None
        return [queued.batch[row] for row in rows], logits
