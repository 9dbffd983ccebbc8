"""Captions with transformers' batched `generate`, sampling and stopping as our engine does."""

import dataclasses
import functools
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from caption_assets.backends.base import Placement, Request, Result, prompt_too_long
from caption_assets.backends.decoding import Decoding
from caption_assets.backends.fallback.inputs import Inputs, open_preprocessor, to_dtype
from caption_assets.backends.fallback.loaders import Loaders
from caption_assets.backends.fallback.model import AutoModelWrapper, BlipWrapper, ModelWrapper
from caption_assets.backends.fallback.moondream import MoondreamWrapper
from caption_assets.backends.sanity import Enough
from caption_assets.backends.vocabulary import Vocabulary
from caption_assets.backends.yes_no import answer_ids, support_of
from caption_assets.config.schema import DEFAULT_PROMPT, CaptionerSettings
from caption_assets.engine import memory
from caption_assets.engine.kernels.config import choose_device
from caption_assets.engine.sampling import Completion, SamplingParams, sample
from caption_assets.engine.stats import Stats
from caption_assets.errors import UsageError, describe
from caption_assets.models.catalog import MOONDREAM, model_type

_ONE_TOKEN = SamplingParams(1, frozenset())  # a yes-or-no question needs only its logits
_WRAPPERS: dict[str, Any] = {MOONDREAM: MoondreamWrapper, "blip": BlipWrapper}


class TransformersCaptioner:
    def __init__(self, model: str, settings: CaptionerSettings, placement: Placement) -> None:
        torch.set_num_threads(placement.threads)
        self.stats = Stats()
        self.kernels = kernels = choose_device(placement.device, settings.dtype, placement.rank)
        self._settings = settings
        self._warn = placement.warn
        self._batch_size = settings.batch_size or 16
        self.preprocessor = open_preprocessor(model, settings)
        for key in self.preprocessor.ignored:
            self._warn(f"It ignores the {key} setting, which its processor does not have.")

        on_gpu = kernels.device.type != "cpu"  # a CPU's cores are all the model's
        count = settings.loader_workers or (min(8, placement.threads) if on_gpu else 0)
        self.loaders = Loaders(count, model, settings, kernels.dtype, self._warn) if count else None
        build = _WRAPPERS.get(model_type(Path(model)), AutoModelWrapper)
        with memory.explaining_shortage(kernels):
            self.wrapper: ModelWrapper = build(model, kernels, self.preprocessor, self._warn)
        if self.loaders:
            self.loaders.wait()

        wrapper, text = self.wrapper, self.preprocessor.text
        penalty = wrapper.model.generation_config.repetition_penalty or 1.0
        vocabulary = Vocabulary(
            self.preprocessor.fast_tokenizer, wrapper.end_ids, placement.threads
        )
        self._decoding = Decoding(text, wrapper.end_ids, wrapper.banned_ids, penalty, vocabulary)
        self._has_encoder = bool(wrapper.model.config.is_encoder_decoder)
        if wrapper.tower is not None:  # else its time counts as prefill
            _time_vision(wrapper.tower, self.stats)
        self.provenance = {
            "engine": "transformers",
            "torch": str(torch.__version__),
            "transformers": transformers.__version__,
            "batch_size": str(self._batch_size),
            "loaders": str(self.loaders.count if self.loaders else 0),
            "attention": wrapper.model.config._attn_implementation,
            **{key: kernels.describe()[key] for key in ("device", "dtype")},
        }

    def require_settings(self, settings: CaptionerSettings) -> None:
        self.preprocessor.require_settings(settings)
        self._decoding.require_settings(settings)
        if doubt := self.preprocessor.doubt(settings.prompt):
            self._warn(doubt)

    def caption(self, requests: Iterable[Request]) -> Iterator[Result]:
        batches = self._batches(requests)
        ready = self.loaders.ahead(batches) if self.loaders else ((b, None) for b in batches)
        while True:
            with self.stats.phase("data"):
                batch, inputs = next(ready, ([], None))
            if not batch:
                return
            yield from self._caption_batch(batch, inputs)

    def ask(
        self, image: bytes, question: str, limit: int, enough: Enough, settings: CaptionerSettings
    ) -> Result:
        """A model that takes no questions is asked for its caption."""
        prompt = question if self.preprocessor.answers_questions else DEFAULT_PROMPT
        batch = [Request(0, image, prompt, settings=settings)]
        return self._generate(batch, self.inputs(batch), [self._decoding.until(enough, limit)])[0]

    def inputs(self, batch: list[Request], prepared: Inputs | None = None) -> Inputs:
        """On the model's device."""
        inputs = prepared or to_dtype(self.preprocessor(batch), self.kernels.dtype)
        send = self.kernels.send
        return {key: send(each) if torch.is_tensor(each) else each for key, each in inputs.items()}

    def _batches(self, requests: Iterable[Request]) -> Iterator[list[Request]]:
        """A processor takes rows that all have a picture or all have none. All else may differ."""
        filling: dict[bool, list[Request]] = {}
        for request in requests:
            sees = (request.settings or self._settings).image
            filling.setdefault(sees, []).append(request)
            if len(filling[sees]) >= self._batch_size:
                yield filling.pop(sees)
        yield from filling.values()

    def _caption_batch(self, batch: list[Request], prepared: Inputs | None = None) -> list[Result]:
        """A batch that fails is halved, until the image at fault is alone."""
        reason = ""
        if len(batch) <= self._batch_size:  # which may have shrunk since the batch was made
            try:
                return self._try_batch(batch, prepared)
            except _TooLong as error:
                reason = str(error)
            except (OSError, ValueError, RuntimeError, MemoryError) as error:
                reason = describe(error)
                if memory.is_out_of_memory(error):
                    self._batch_size = min(self._batch_size, max(1, len(batch) // 2))
                    self._warn(f"Out of memory; going on with {self._batch_size} images at a time.")
                elif isinstance(error, RuntimeError):
                    raise
            memory.release(self.kernels.device)
        if (half := len(batch) // 2) == 0:
            return [Result(batch[0].id, error=reason)]
        return self._caption_batch(batch[:half]) + self._caption_batch(batch[half:])

    def _try_batch(self, batch: list[Request], prepared: Inputs | None) -> list[Result]:
        with self.stats.phase("data"):
            inputs = self.inputs(batch, prepared)
        most, length = self.wrapper.max_tokens, inputs["input_ids"].shape[1]
        settings = [request.settings or self._settings for request in batch]
        room = most - (1 if self._has_encoder else length)
        # Every row takes up the longest one's room, which must not cut another's reply short.
        crowded = room < max(each.max_new_tokens for each in settings) and not self._has_encoder
        if length >= most or (crowded and not inputs["attention_mask"].all()):
            raise _TooLong(prompt_too_long(length, most))
        prompts = zip(settings, inputs["input_ids"][:, -1].tolist(), strict=True)
        params = [
            _ONE_TOKEN if request.yes_no else self._decoding.params(each, room, last)
            for request, (each, last) in zip(batch, prompts, strict=True)
        ]
        if (opening := max(len(each.opening) for each in params)) >= room:
            raise _TooLong(prompt_too_long(length + opening, most))
        return self._generate(batch, inputs, params)

    def _generate(
        self, batch: list[Request], inputs: Inputs, params: list[SamplingParams]
    ) -> list[Result]:
        wrapper, stats, mask = self.wrapper, self.stats, inputs["attention_mask"].cpu()
        rows = zip(inputs["input_ids"].cpu(), mask, strict=True)
        prompts = [ids[real == 1].tolist() for ids, real in rows]
        # An encoder's input is no part of what the decoder has said, nor may repeat.
        said = [[wrapper.pad_id]] * len(batch) if self._has_encoder else prompts
        steps = _Steps(list(map(Completion, said, params, (request.seed for request in batch))))
        started, vision = stats.clock(), stats.seconds["vision"]
        wrapper.model.generate(
            **wrapper.arguments(inputs),
            max_new_tokens=max(each.max_new_tokens for each in params),
            do_sample=False,
            num_beams=1,
            use_cache=True,
            repetition_penalty=1.0,  # transformers' would count the padding as said
            eos_token_id=wrapper.end_ids or None,
            pad_token_id=wrapper.pad_id,
            logits_processor=[steps.choose],
            stopping_criteria=[steps.finished],
        )
        vision = stats.seconds["vision"] - vision
        stats.seconds["prefill"] += steps.first_token_at - started - vision
        stats.seconds["decode"] += stats.clock() - steps.first_token_at
        lengths = [len(each.output) for each in steps.completions]
        stats.prefill_tokens += mask.numel()
        stats.padding_tokens += mask.numel() - int(mask.sum())
        stats.decode_rows += len(mask) * (max(lengths) - 1)
        stats.idle_rows += len(mask) * max(lengths) - sum(lengths)
        results = list(map(self._result, batch, steps.completions, map(len, prompts)))
        for row, request in enumerate(batch):
            if request.yes_no and not results[row].error:
                logits = steps.first_logits[row].float()
                yes, no = (logits[list(ids)].logsumexp(0) for ids in self._answer_ids)
                results[row] = dataclasses.replace(
                    results[row], support=support_of(float(yes - no))
                )
        return results

    @functools.cached_property
    def _answer_ids(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        tokenizer = self.preprocessor.fast_tokenizer()
        if tokenizer is None or not self.preprocessor.answers_questions:
            raise UsageError(
                f"{self._settings.model} answers no questions. Name another model in verify_with."
            )
        return answer_ids(tokenizer)

    def _result(self, request: Request, completion: Completion, prompt_tokens: int) -> Result:
        if (result := self._decoding.result(request.id, completion)).error:
            return result
        reply = result.caption
        if (request.settings or self._settings).schema is None:
            reply = self.preprocessor.reply(request.prompt, completion.output)
        return dataclasses.replace(result, caption=reply, prompt_tokens=prompt_tokens)


class _TooLong(Exception):
    """A batch's longest prompt leaves too little room."""


class _Steps:
    """`generate`'s logits processor and stopping criterion: each row follows its own settings."""

    def __init__(self, completions: list[Completion]) -> None:
        self.completions = completions
        self.first_token_at = 0.0
        self.first_logits = torch.empty(0)

    def choose(self, tokens: Tensor, scores: Tensor) -> Tensor:
        if not self.first_token_at:
            self.first_logits = scores
        for completion, token in zip(
            self.completions, sample(scores, self.completions), strict=True
        ):
            if not completion.finished:
                completion.append(token)
        index = tokens.new_tensor([each.output[-1:] or [0] for each in self.completions])
        return torch.full_like(scores, -torch.inf).scatter_(1, index, 0.0)

    def finished(self, tokens: Tensor, *_: object, **__: object) -> Tensor:
        self.first_token_at = self.first_token_at or time.perf_counter()
        return torch.tensor([each.finished for each in self.completions], device=tokens.device)


def _time_vision(tower: Any, stats: Stats) -> None:
    def before(*_: object) -> None:
        stats.seconds["vision"] -= stats.clock()

    def after(*_: object) -> None:
        stats.seconds["vision"] += stats.clock()

    tower.register_forward_pre_hook(before)
    tower.register_forward_hook(after, always_call=True)
