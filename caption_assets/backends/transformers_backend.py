"""Captions with transformers' batched `generate`: the reference, and the fallback for any model."""

import itertools
import random
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from caption_assets.backends.base import Placement, Replies, Request, Result, prompt_too_long
from caption_assets.backends.sanity import Enough
from caption_assets.backends.transformers_model import AutoStock, Stock
from caption_assets.backends.transformers_moondream import StockMoondream
from caption_assets.config import schema
from caption_assets.engine import memory
from caption_assets.engine.hardware import choose_hardware
from caption_assets.engine.sampling import OVERFLOW, OVERFLOW_ERROR, Sampler
from caption_assets.engine.stats import Stats
from caption_assets.errors import describe
from caption_assets.models.catalog import MOONDREAM, model_type


class TransformersCaptioner:
    def __init__(
        self, model: str, settings: schema.CaptionerSettings, placement: Placement
    ) -> None:
        torch.set_num_threads(placement.threads)
        self.stats = Stats()
        self.hardware = choose_hardware(placement.device, settings.dtype, placement.rank)
        build = StockMoondream if model_type(Path(model)) == MOONDREAM else AutoStock
        with memory.explaining_shortage(self.hardware):
            self.stock: Stock = build(model, self.hardware, settings)
        for key in self.stock.ignored:
            placement.warn(f"It ignores the {key} setting, which its processor does not have.")
        self._settings = settings
        self._warn = placement.warn
        self._batch_size = settings.batch_size or 16
        penalty = self.stock.model.generation_config.repetition_penalty or 1.0
        self._sampler = Sampler(
            settings.temperature, settings.top_p, settings.repetition_penalty or penalty
        )
        self._replies = Replies(self.stock.text, settings.first_sentence)
        if self.stock.tower is not None:  # else its time counts as prefill
            _time_vision(self.stock.tower, self.stats)
        self.provenance = {
            "engine": "transformers",
            "torch": str(torch.__version__),
            "transformers": transformers.__version__,
            "batch_size": str(self._batch_size),
            "attention": self.stock.model.config._attn_implementation,
            **{key: self.hardware.describe()[key] for key in ("device", "dtype")},
        }

    def caption(self, requests: Iterable[Request]) -> Iterator[Result]:
        source = iter(requests)
        while batch := list(itertools.islice(source, self._batch_size)):
            yield from self._caption_batch(batch)

    def ask(self, image: bytes, question: str, limit: int, enough: Enough) -> Result:
        batch, text = [Request(0, image, question)], self.stock.text
        steps = _Steps(batch, Sampler(), lambda ids: enough(text(ids)), self.stock)
        self._generate(self.stock.inputs(batch), steps, limit)
        return steps.results(text)[0]

    def _caption_batch(self, batch: list[Request]) -> list[Result]:
        """A batch that fails is halved, until the image at fault is alone."""
        try:
            with self.stats.phase("data"):
                inputs = self.stock.inputs(batch)
            if (length := inputs["input_ids"].shape[1]) < self.stock.max_tokens:
                steps = _Steps(batch, self._sampler, self._replies.should_stop, self.stock)
                limit = min(self._settings.max_new_tokens, self.stock.max_tokens - length)
                self._generate(inputs, steps, limit)
                return steps.results(self._replies.text)
            reason = prompt_too_long(length, self.stock.max_tokens)
        except (OSError, ValueError, RuntimeError, MemoryError) as error:
            reason = describe(error)
            if memory.is_out_of_memory(error):
                self._batch_size = min(self._batch_size, max(1, len(batch) // 2))
                self._warn(f"Out of memory; going on with {self._batch_size} images at a time.")
            elif isinstance(error, RuntimeError):
                raise
        inputs = None
        memory.release(self.hardware.device)
        if (half := len(batch) // 2) == 0:
            return [Result(batch[0].id, error=reason)]
        return self._caption_batch(batch[:half]) + self._caption_batch(batch[half:])

    def _generate(self, inputs: Any, steps: "_Steps", limit: int) -> None:
        steps.mask = mask = inputs["attention_mask"]
        started, vision = self.stats.clock(), self.stats.seconds["vision"]
        self.stock.model.generate(
            **self.stock.arguments(inputs),
            max_new_tokens=limit,
            do_sample=False,
            num_beams=1,
            use_cache=True,
            repetition_penalty=1.0,  # transformers' would count the padding as said
            eos_token_id=self.stock.end_ids,
            pad_token_id=self.stock.pad_id,
            logits_processor=[steps.choose],
            stopping_criteria=[steps.record],
        )
        vision = self.stats.seconds["vision"] - vision
        self.stats.seconds["prefill"] += steps.first_token_at - started - vision
        self.stats.seconds["decode"] += self.stats.clock() - steps.first_token_at
        lengths = [len(output) for output in steps.outputs]
        self.stats.prefill_tokens += mask.numel()
        self.stats.padding_tokens += mask.numel() - int(mask.sum())
        self.stats.decode_rows += len(mask) * (max(lengths) - 1)
        self.stats.idle_rows += len(mask) * max(lengths) - sum(lengths)


class _Steps:
    """Makes `generate` sample and stop as the native engine does, and notes each row's tokens."""

    mask: Tensor

    def __init__(
        self,
        batch: list[Request],
        sampler: Sampler,
        should_stop: Callable[[list[int]], bool],
        stock: Stock,
    ) -> None:
        self.outputs: list[list[int]] = [[] for _ in batch]
        self.first_token_at = 0.0
        self._batch = batch
        self._stopped = [False] * len(batch)
        self._chosen: list[int] = []
        self._streams = [random.Random(request.seed) for request in batch]
        self._sampler = sampler
        self._should_stop = should_stop
        self._stock = stock

    def choose(self, tokens: Tensor, scores: Tensor) -> Tensor:
        if self._sampler.repetition_penalty != 1:
            said = torch.ones_like(tokens, dtype=torch.bool)
            said[:, : self.mask.shape[1]] = self.mask
            scores = self._sampler.penalize(scores, tokens.where(said, tokens[:, -1:]))
        if self._chosen and self._stock.banned_ids:
            scores[:, self._stock.banned_ids] = -torch.inf
        self._chosen = self._sampler(scores, self._streams)
        chosen = tokens.new_tensor(self._chosen).clamp(min=0)
        return torch.full_like(scores, -torch.inf).scatter_(1, chosen[:, None], 0.0)

    def record(self, tokens: Tensor, *_: object, **__: object) -> Tensor:
        for row, token in enumerate(self._chosen):
            if not self._stopped[row]:
                output = self.outputs[row]
                output.append(token)
                ends = token == OVERFLOW or token in self._stock.end_ids
                self._stopped[row] = ends or self._should_stop(output)
        self.first_token_at = self.first_token_at or time.perf_counter()
        return torch.tensor(self._stopped, device=tokens.device)

    def results(self, text: Callable[[list[int]], str]) -> list[Result]:
        rows = zip(self._batch, self.outputs, self._stopped, self.mask.sum(1).tolist(), strict=True)
        return [
            Result(request.id, error=OVERFLOW_ERROR)
            if output[-1] == OVERFLOW
            else Result(
                request.id,
                text(output),
                "stop" if stopped else "length",
                prompt_tokens,
                len(output),
                tuple(output),
            )
            for request, output, stopped, prompt_tokens in rows
        ]


def _time_vision(tower: Any, stats: Stats) -> None:
    def before(*_: object) -> None:
        stats.seconds["vision"] -= stats.clock()

    def after(*_: object) -> None:
        stats.seconds["vision"] += stats.clock()

    tower.register_forward_pre_hook(before)
    tower.register_forward_hook(after, always_call=True)
