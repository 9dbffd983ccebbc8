"""The sequences in flight, their cache, and the step that gives each a token."""

import random
from collections.abc import Callable

import torch
from torch import Tensor

from caption_assets.engine.decode import decode_step
from caption_assets.engine.kv_cache import KVCache
from caption_assets.engine.model import Model, Prompt
from caption_assets.engine.sampling import OVERFLOW, OVERFLOW_ERROR, Sampler
from caption_assets.engine.scheduler import Slots


class Sequence:
    def __init__(
        self,
        id: int,
        prompt: Prompt,
        max_new_tokens: int,
        seed: int = 0,
        failed_before: bool = False,
    ) -> None:
        self.failed_before = failed_before
        self.id = id
        self.prompt = prompt
        self.max_length = len(prompt.token_ids) + max_new_tokens
        self.tiles = len(prompt.pixels)
        self.last_position = int(prompt.positions[-1, 0])
        self._seed = seed
        self.restart()

    def restart(self) -> None:
        self.random = random.Random(self._seed)
        self.output: list[int] = []
        self.stopped = False  # by itself, as opposed to by the limit
        self.error: str | None = None

    @property
    def length(self) -> int:
        return len(self.prompt.token_ids) + len(self.output)


class Batch:
    def __init__(
        self,
        model: Model,
        cache: KVCache,
        sampler: Sampler,
        should_stop: Callable[[list[int]], bool],
    ) -> None:
        self.cache = cache
        self.slots: Slots[Sequence] = Slots(cache.slots)
        self.step = decode_step(model, cache)
        self._hardware = hardware = cache.hardware
        self._end_ids = model.end_ids
        self._banned = hardware.integers(sorted(model.banned_ids))
        self._sampler = sampler
        self._should_stop = should_stop
        self._seen = None  # each slot's tokens, filled up with its first one
        if sampler.repetition_penalty != 1:
            shape = (cache.slots, cache.capacity)
            self._seen = torch.zeros(shape, dtype=torch.long, device=hardware.device)

    def add(self, sequences: list[Sequence], logits: Tensor) -> list[Sequence]:
        """Takes sequences that were prefilled into the next slots. Returns those that end."""
        first = len(self.slots.running)
        if self._seen is not None:
            prompts = [sequence.prompt.token_ids for sequence in sequences]
            rows = [ids + ids[:1] * (self.cache.capacity - len(ids)) for ids in prompts]
            self._seen[first : first + len(rows)] = self._hardware.send(torch.tensor(rows))
        self.slots.running += sequences
        return self._advance(first, logits)

    def decode(self) -> list[Sequence]:
        """Gives every sequence a token. Returns those that end."""
        rows = [
            (s.output[-1], s.length - 1, s.last_position + len(s.output))
            for s in self.slots.running
        ]
        logits = self.step(rows)
        if self._seen is not None:
            inputs = self._hardware.send(torch.tensor(rows))
            self._seen[: len(rows)].scatter_(1, inputs[:, 1:2], inputs[:, :1])
        return self._advance(0, logits.index_fill_(1, self._banned, -torch.inf))

    def _advance(self, first: int, logits: Tensor) -> list[Sequence]:
        sequences = self.slots.running[first:]
        if self._seen is not None:
            logits = self._sampler.penalize(logits, self._seen[first : first + len(sequences)])
        tokens = self._sampler(logits, [sequence.random for sequence in sequences])
        finished = {}
        for slot, (sequence, token) in enumerate(zip(sequences, tokens, strict=True), first):
            if token == OVERFLOW:
                sequence.error = OVERFLOW_ERROR
            else:
                sequence.output.append(token)
                sequence.stopped = token in self._end_ids or self._should_stop(sequence.output)
            if sequence.error or sequence.stopped or sequence.length >= sequence.max_length:
                finished[slot] = sequence
        if OVERFLOW in tokens:
            self.cache.scrub()
        for source, target in self.slots.release(finished):
            self.cache.move(source, target, self.slots.running[target].length)
            if self._seen is not None:
                self._seen[target] = self._seen[source]
        return list(finished.values())
