"""Continuous batching: a finished sequence's slot goes to the next image at once."""

import itertools
import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from caption_assets.engine.attention import DecodeAttention, PrefillAttention
from caption_assets.engine.hardware import Hardware
from caption_assets.engine.kv_cache import KVCache
from caption_assets.engine.lanes import Lanes
from caption_assets.engine.model import Model, Prompt
from caption_assets.engine.sampling import Sampler
from caption_assets.engine.scheduler import Budget, Slots, pack
from caption_assets.engine.stats import Stats


@dataclass
class Sequence:
    id: int
    prompt: Prompt
    max_new_tokens: int
    random: random.Random
    output: list[int] = field(default_factory=list)
    stopped: bool = False  # by itself, as opposed to by the limit

    @property
    def length(self) -> int:
        return len(self.prompt.token_ids) + len(self.output)

    @property
    def max_length(self) -> int:
        return len(self.prompt.token_ids) + self.max_new_tokens

    @property
    def tiles(self) -> int:
        return len(self.prompt.pixels)


class Engine:
    def __init__(
        self,
        model: Model,
        hardware: Hardware,
        budget: Budget,
        sampler: Sampler,
        should_stop: Callable[[list[int]], bool] | None = None,
    ) -> None:
        self.stats = Stats()
        self.budget = budget
        self._model = model
        self._hardware = hardware
        self._sampler = sampler
        self._should_stop = should_stop
        self._lanes = Lanes(budget.lanes, torch.get_num_threads())
        self._slots: Slots[Sequence] = Slots(budget.slots)
        self._cache = KVCache(hardware, model.cache_shape, 0, 0)

    @torch.inference_mode()
    def generate(self, sequences: Iterable[Sequence]) -> Iterator[Sequence]:
        """Yields each sequence when it ends."""
        source = iter(sequences)
        waiting: list[Sequence] = []
        self._slots.running.clear()
        while True:
            slots = self._slots
            if not waiting and slots.free >= min(self.budget.refill, slots.count):
                with self.stats.phase("data"):
                    waiting = list(itertools.islice(source, min(slots.free, self.budget.window)))
            if not waiting and not slots.running:
                return
            if waiting and slots.free and self._make_room(waiting):
                free = self._slots.free
                admitted, waiting = waiting[:free], waiting[free:]
                for batch in pack(admitted, self.budget.prefill_tokens, self.budget.prefill_tiles):
                    yield from self._prefill(batch)
            else:
                yield from self._decode()

    def _make_room(self, waiting: list[Sequence]) -> bool:
        """Whether the slots are long enough. Longer ones are made once all have drained."""
        needed = max(sequence.max_length for sequence in waiting)
        if needed <= self._cache.capacity:
            return True
        if self._slots.running:
            return False
        capacity = (needed + needed // 8 + 63) // 64 * 64  # spare room makes draining rare
        shape = self._model.cache_shape
        fit = self.budget.cache_bytes // (capacity * shape.bytes_per_token(self._hardware.dtype))
        self._slots = Slots(max(1, min(self.budget.slots, fit)))
        del self._cache  # never hold two
        self._cache = KVCache(self._hardware, shape, self._slots.count, capacity)
        return True

    def _prefill(self, batch: list[Sequence]) -> list[Sequence]:
        prompts = [sequence.prompt for sequence in batch]
        lengths = [sequence.length for sequence in batch]
        self.stats.prefill_tokens += sum(lengths)
        with self.stats.phase("vision"):
            passes = torch.cat([prompt.pixels for prompt in prompts]).split(
                self.budget.vision_tiles
            )
            images = torch.cat(self._lanes.map(self._model.encode_tiles, passes))
        with self.stats.phase("prefill"):
            first = len(self._slots.running)
            attention = PrefillAttention(self._cache, first, lengths)
            logits = self._model.prefill(prompts, images, attention)
            self._slots.running += batch
            return self._advance(first, logits)

    def _decode(self) -> list[Sequence]:
        running = self._slots.running
        self.stats.decode_rows += len(running)
        with self.stats.phase("decode"):
            tokens = self._hardware.integers([sequence.output[-1] for sequence in running])
            lengths = [sequence.length for sequence in running]
            positions = self._hardware.integers(lengths) - 1
            attention = DecodeAttention(self._cache, positions, max(lengths))
            return self._advance(0, self._model.decode(tokens, positions, attention))

    def _advance(self, first: int, logits: Tensor) -> list[Sequence]:
        """Gives a token to each sequence from slot `first` on, and returns those that end."""
        batch = self._slots.running[first:]
        tokens = self._sampler(logits, [sequence.random for sequence in batch])
        finished = {}
        for slot, (sequence, token) in enumerate(zip(batch, tokens, strict=True), first):
            sequence.output.append(token)
            sequence.stopped = token in self._model.end_ids or (
                self._should_stop is not None and self._should_stop(sequence.output)
            )
            if sequence.stopped or len(sequence.output) >= sequence.max_new_tokens:
                finished[slot] = sequence
                self.stats.flops += self._model.flops(sequence.prompt, len(sequence.output))
        for source, target in self._slots.release(finished):
            self._cache.move(source, target, self._slots.running[target].length)
        return list(finished.values())
