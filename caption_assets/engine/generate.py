"""Continuous batching. A step is: schedule, run the model, sample, postprocess."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import cast

import torch

from caption_assets.engine import memory
from caption_assets.engine.block_manager import BlockManager
from caption_assets.engine.kernels.config import KernelConfig
from caption_assets.engine.lookahead import Lookahead
from caption_assets.engine.model import Model
from caption_assets.engine.model_runner import ModelRunner
from caption_assets.engine.questions import Questions, Tree, trees
from caption_assets.engine.sampling import sample
from caption_assets.engine.scheduler import Budget, Scheduler
from caption_assets.engine.sequence import BLOCK_SIZE, Sequence
from caption_assets.engine.stats import Stats
from caption_assets.errors import Unavailable

_SHORTAGE_IMAGES = 8  # if so many in a row do not fit alone, the fault is not theirs
_REVIEW_EVERY = 2048  # sequences; how long one large image may keep the budget small


class _Source:
    """The pictures to come, each as its sequences. Some may be taken early."""

    def __init__(self, groups: Iterable[list[Sequence]], stats: Stats) -> None:
        self._rest = iter(groups)
        self._stats = stats
        self._held: deque[list[Sequence]] = deque()
        self._error: Exception | None = None

    def hold(self, pictures: int) -> None:
        """A loader's error waits for `take`, or it could pass for the model's lack of memory."""
        if pictures > len(self._held):
            try:
                with self._stats.phase("data"):
                    self._held += itertools.islice(self._rest, pictures - len(self._held))
            except Exception as error:
                self._error = error

    def take(self, pictures: int, sequences: int) -> list[Sequence]:
        """Whole pictures, until either count is reached."""
        taken: list[Sequence] = []
        for _ in range(pictures):
            if len(taken) >= sequences:
                break
            self.hold(1)
            if self._error:
                raise self._error
            taken += self._held.popleft() if self._held else []
        return taken


class Engine:
    def __init__(
        self,
        model: Model,
        kernels: KernelConfig,
        budget: Budget,
        warn: Callable[[str], None] = lambda _: None,
    ) -> None:
        self.stats = Stats()
        self.scheduler = Scheduler(budget, BlockManager(0, BLOCK_SIZE))
        self._model = model
        self._runner = ModelRunner(model, kernels, budget.lanes, self.stats)
        self._lookahead = Lookahead(self._runner, self.scheduler, kernels, self.stats)
        self._device = kernels.device
        self._warn = warn
        self._resizing = True  # a cache of the budget's size is made once nothing runs
        self._filling = False  # the latest step was a prefill
        self._full_budget: Budget | None = None  # while a shortage keeps it smaller
        self._patience = _REVIEW_EVERY
        self._calm = 0  # sequences since the budget changed
        self._misfits = 0  # in a row

    @property
    def budget(self) -> Budget:
        return self.scheduler.budget

    @budget.setter
    def budget(self, new: Budget) -> None:
        old, self.scheduler.budget, self._calm = self.budget, new, 0
        self._resizing |= new.cache_blocks != old.cache_blocks or new.sequences > old.sequences

    @torch.inference_mode()
    def generate(self, groups: Iterable[list[Sequence]]) -> Iterator[Sequence]:
        """Yields each sequence when it ends. Those of one picture come as one group.

        Running out of memory loses no sequence, and no token.
        """
        source, scheduler = _Source(groups, self.stats), self.scheduler
        scheduler.preempt(len(scheduler.running))  # what an abandoned call has left
        scheduler.end_asking()
        scheduler.waiting.clear()
        self._lookahead.clear()
        while True:
            if not scheduler.waiting and (room := scheduler.room()):
                scheduler.waiting += source.take(self.budget.window, room)
            if not (scheduler.waiting or scheduler.running or scheduler.asking):
                return
            asks = scheduler.asking and (scheduler.must_ask() or self._is_prefills_turn())
            for sequence in self._ask() if asks else self._step(source):
                self._review(sequence)
                yield sequence

    def _step(self, source: _Source) -> list[Sequence]:
        """Prefills if there is room, and else decodes. Returns the sequences that have ended."""
        scheduler, batch, phase = self.scheduler, list[Sequence](), "cache"
        try:
            if self._may_prefill() and (batch := scheduler.schedule_prefill()):
                phase = "prefill"
                tokens: list[int] | None = self._prefill(batch, source)
            else:
                phase = "decode"
                with self.stats.phase("decode"):
                    batch, tokens = self._lookahead.decode()
        except Exception as error:
            if not memory.is_out_of_memory(error):
                raise
            tokens = None  # recover outside this block, where the error holds no tensors
        self._filling = phase == "prefill"
        if tokens is None:
            return self._recover(phase, list(scheduler.running) if phase == "decode" else batch)
        return scheduler.postprocess(batch, tokens, prefilled=phase == "prefill")

    def _ask(self) -> list[Sequence]:
        """Gives the sequences that have ended with questions their `log_odds`, and returns them."""
        scheduler, asked, forest = self.scheduler, list[tuple[Sequence, int]](), list[Tree]()
        with self.stats.phase("prefill"):
            for sequence in scheduler.asking:
                questions = cast(Questions, sequence.questions)
                if (prompts := questions.about(sequence.output)) is not None:
                    asked.append((sequence, len(prompts)))
                    forest += trees(sequence.prompt, sequence.block_table, prompts)
            answers = (
                x for some in scheduler.passes(forest) for x in self._answer(some, questions)
            )
            for sequence, count in asked:
                sequence.log_odds = list(itertools.islice(answers, count))
        return scheduler.end_asking()

    def _answer(self, forest: list[Tree], questions: Questions) -> list[float]:
        """Halves a pass that runs out of memory. A tree that does not fit alone gets NaNs."""
        try:
            return self._runner.ask(forest, questions)
        except Exception as error:
            if not memory.is_out_of_memory(error):
                raise
        memory.release(self._device)
        if not (half := len(forest) // 2):
            return [math.nan] * len(forest[0].ends)
        return self._answer(forest[:half], questions) + self._answer(forest[half:], questions)

    def _is_prefills_turn(self) -> bool:
        return bool(self.scheduler.waiting and (self._filling or self.scheduler.room()))

    def _may_prefill(self) -> bool:
        """Makes the cache anew if need be: after a shortage, or for a sequence that exceeds it."""
        scheduler = self.scheduler
        if not self._is_prefills_turn():
            return False
        if self._resizing or self._fewest_blocks() > scheduler.blocks.blocks:
            if scheduler.running:
                return False
            blocks, self._resizing = max(self.budget.cache_blocks, self._fewest_blocks()), True
            self._lookahead.clear()
            self._runner.allocate_cache(blocks, self.budget.sequences)
            # A CPU's cache takes memory only as it is written, so few prefixes are kept there.
            most_idle = blocks // 8 + self._fewest_blocks() if self._device.type == "cpu" else None
            scheduler.blocks, self._resizing = BlockManager(blocks, BLOCK_SIZE, most_idle), False
        return True

    def _fewest_blocks(self) -> int:
        """With which the next sequence can end."""
        return self.scheduler.blocks.blocks_for(self.scheduler.waiting[0].max_length)

    def _prefill(self, batch: list[Sequence], source: _Source) -> list[int]:
        with self.stats.phase("vision"):
            self._runner.encode_images(batch, self.budget.vision_patches)
        with self.stats.phase("prefill"):
            logits = self._runner.prefill(batch)
        self._runner.keep_features({each.prompt.picture for each in self.scheduler.waiting})
        # Taking sequences wakes the loaders, which contend for the GIL. A GPU has a long queue
        # just now, so they do not hold up its launches.
        source.hold(self.budget.ahead)
        with self.stats.phase("prefill"):
            return sample(logits, batch)

    def _recover(self, phase: str, batch: list[Sequence]) -> list[Sequence]:
        """Halves what ran out of memory. An image that does not fit alone has failed."""
        scheduler, budget = self.scheduler, self.budget
        scheduler.preempt(len(batch) - len(batch) // 2 if phase == "decode" else len(batch))
        self._lookahead.clear()
        self._runner.keep_features(())
        memory.release(self._device)
        fewest, held = self._fewest_blocks(), 0 if phase == "cache" else scheduler.blocks.blocks
        if phase == "decode" and len(batch) > 1:
            smaller = replace(budget, sequences=len(batch) // 2)
            change = f"{smaller.sequences} images at a time"
        elif phase == "prefill" and (len(batch) > 1 or budget.vision_patches > 1):
            tokens = sum(each.length - each.cached.tokens for each in batch) // 2
            patches = max(1, budget.vision_patches // 2) if len(batch) > 1 else 1
            smaller = replace(budget, prefill_tokens=tokens, vision_patches=patches)
            change = "smaller prefills"
        elif max(budget.cache_blocks, held) > fewest or budget.sequences > 1:
            blocks = max(fewest, budget.cache_blocks // 2)
            sequences = max(1, min(budget.sequences, blocks // fewest))
            if phase == "cache":  # a graph's buffers grow with the sequences
                sequences = min(sequences, max(1, budget.sequences // 2))
            smaller = replace(budget, cache_blocks=blocks, sequences=sequences)
            change, self._resizing = f"a cache of {blocks * BLOCK_SIZE:,} tokens", True
        elif scheduler.running:  # they end first, and it is tried again
            return []
        else:
            return [self._give_up()]
        self._full_budget = self._full_budget or budget
        self.budget = smaller
        self._warn(f"Out of memory; going on with {change}.")
        return []

    def _give_up(self) -> Sequence:
        sequence, self._resizing = self.scheduler.waiting.pop(0), True
        self._misfits += not sequence.failed_before
        if self._misfits >= _SHORTAGE_IMAGES:
            raise Unavailable(
                f"{self._device} has no memory for even one image. Stop other programs "
                "that use it, or choose a smaller size or model, and run again."
            )
        sequence.fail("out of memory with this image alone; use a smaller size or model")
        if self._full_budget:  # the fault was this image's
            self.budget, self._full_budget = self._full_budget, None
        return sequence

    def _review(self, finished: Sequence) -> None:
        """Counts its work. After a calm stretch, gives back room that was lost to a shortage."""
        if finished.error:
            return
        computed = len(finished.prompt.token_ids) - finished.cached.tokens
        self.stats.flops += self._model.decoder.flops(computed, len(finished.output))
        self._misfits, self._calm = 0, self._calm + 1
        if self._full_budget and self._calm >= self._patience:
            self.budget, self._full_budget = self._full_budget, None
            self._patience *= 2  # each try may cost some work
