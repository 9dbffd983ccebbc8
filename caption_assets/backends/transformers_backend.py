"""Captions with transformers' batched `generate`: the reference, and the fallback for any model."""

import itertools
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from caption_assets.backends.base import Placement, Request, Result, prompt_too_long
from caption_assets.backends.decoding import Decoding
from caption_assets.backends.sanity import Enough
from caption_assets.backends.transformers_model import AutoStock, Stock
from caption_assets.backends.transformers_moondream import StockMoondream
from caption_assets.config import schema
from caption_assets.engine import memory
from caption_assets.engine.kernels.config import choose_device
from caption_assets.engine.sampling import Completion, SamplingParams, sample
from caption_assets.engine.stats import Stats
from caption_assets.errors import describe
from caption_assets.models.catalog import MOONDREAM, model_type


class TransformersCaptioner:
    def __init__(
        self, model: str, settings: schema.CaptionerSettings, placement: Placement
    ) -> None:
        torch.set_num_threads(placement.threads)
        self.stats = Stats()
        self.kernels = choose_device(placement.device, settings.dtype, placement.rank)
        build = StockMoondream if model_type(Path(model)) == MOONDREAM else AutoStock
        with memory.explaining_shortage(self.kernels):
            self.stock: Stock = build(model, self.kernels, settings)
        for key in self.stock.ignored:
            placement.warn(f"It ignores the {key} setting, which its processor does not have.")
        self._settings = settings
        self._warn = placement.warn
        self._batch_size = settings.batch_size or 16
        penalty = self.stock.model.generation_config.repetition_penalty or 1.0
        stock = self.stock
        self._decoding = Decoding(stock.text, stock.end_ids, stock.banned_ids, penalty)
        if self.stock.tower is not None:  # else its time counts as prefill
            _time_vision(self.stock.tower, self.stats)
        self.provenance = {
            "engine": "transformers",
            "torch": str(torch.__version__),
            "transformers": transformers.__version__,
            "batch_size": str(self._batch_size),
            "attention": self.stock.model.config._attn_implementation,
            **{key: self.kernels.describe()[key] for key in ("device", "dtype")},
        }

    def caption(self, requests: Iterable[Request]) -> Iterator[Result]:
        source = iter(requests)
        while batch := list(itertools.islice(source, self._batch_size)):
            yield from self._caption_batch(batch)

    def ask(
        self,
        image: bytes,
        question: str,
        limit: int,
        enough: Enough,
        settings: schema.CaptionerSettings,
    ) -> Result:
        batch = [Request(0, image, question, settings=settings)]
        return self._generate(
            batch, self.stock.inputs(batch), [self._decoding.until(enough, limit)]
        )[0]

    def _caption_batch(self, batch: list[Request]) -> list[Result]:
        """A batch that fails is halved, until the image at fault is alone."""
        try:
            with self.stats.phase("data"):
                inputs = self.stock.inputs(batch)
            if (length := inputs["input_ids"].shape[1]) < self.stock.max_tokens:
                room = self.stock.max_tokens - length
                params = [self._decoding.params(r.settings or self._settings, room) for r in batch]
                return self._generate(batch, inputs, params)
            reason = prompt_too_long(length, self.stock.max_tokens)
        except (OSError, ValueError, RuntimeError, MemoryError) as error:
            reason = describe(error)
            if memory.is_out_of_memory(error):
                self._batch_size = min(self._batch_size, max(1, len(batch) // 2))
                self._warn(f"Out of memory; going on with {self._batch_size} images at a time.")
            elif isinstance(error, RuntimeError):
                raise
        inputs = None
        memory.release(self.kernels.device)
        if (half := len(batch) // 2) == 0:
            return [Result(batch[0].id, error=reason)]
        return self._caption_batch(batch[:half]) + self._caption_batch(batch[half:])

    def _generate(
        self, batch: list[Request], inputs: Any, params: list[SamplingParams]
    ) -> list[Result]:
        mask = inputs["attention_mask"]
        prompts = [
            ids[said].tolist() for ids, said in zip(inputs["input_ids"], mask.bool(), strict=True)
        ]
        seeds = [request.seed for request in batch]
        steps = _Steps(list(map(Completion, prompts, params, seeds)))
        started, vision = self.stats.clock(), self.stats.seconds["vision"]
        self.stock.model.generate(
            **self.stock.arguments(inputs),
            max_new_tokens=max(each.max_new_tokens for each in params),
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
        lengths = [len(each.output) for each in steps.completions]
        self.stats.prefill_tokens += mask.numel()
        self.stats.padding_tokens += mask.numel() - int(mask.sum())
        self.stats.decode_rows += len(mask) * (max(lengths) - 1)
        self.stats.idle_rows += len(mask) * max(lengths) - sum(lengths)
        return list(map(self._decoding.result, (r.id for r in batch), steps.completions))


class _Steps:
    """Makes `generate` sample and stop as the native engine does."""

    def __init__(self, completions: list[Completion]) -> None:
        self.completions = completions
        self.first_token_at = 0.0

    def choose(self, tokens: Tensor, scores: Tensor) -> Tensor:
        chosen = sample(scores, self.completions)
        for completion, token in zip(self.completions, chosen, strict=True):
            if not completion.finished:
                completion.append(token)
        index = tokens.new_tensor(chosen).clamp(min=0)[:, None]
        return torch.full_like(scores, -torch.inf).scatter_(1, index, 0.0)

    def record(self, tokens: Tensor, *_: object, **__: object) -> Tensor:
        self.first_token_at = self.first_token_at or time.perf_counter()
        return torch.tensor([each.finished for each in self.completions], device=tokens.device)


def _time_vision(tower: Any, stats: Stats) -> None:
    def before(*_: object) -> None:
        stats.seconds["vision"] -= stats.clock()

    def after(*_: object) -> None:
        stats.seconds["vision"] += stats.clock()

    tower.register_forward_pre_hook(before)
    tower.register_forward_hook(after, always_call=True)
