"""Captions with our own engine and model code."""

import contextlib
import dataclasses
import functools
import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import cast

import torch
from PIL import Image
from torch import Tensor

from caption_assets.backends import sanity
from caption_assets.backends.base import Placement, Request, Result, prompt_too_long
from caption_assets.backends.decoding import Decoding
from caption_assets.backends.follow_ups import Asked, Verified
from caption_assets.backends.vocabulary import Vocabulary
from caption_assets.backends.yes_no import answer_ids, support_of
from caption_assets.config import schema
from caption_assets.engine import memory
from caption_assets.engine.budget import choose_budget
from caption_assets.engine.generate import Engine
from caption_assets.engine.kernels.config import KernelConfig, choose_device, keep_freed_memory
from caption_assets.engine.kernels.selector import KernelSelector
from caption_assets.engine.lanes import use_threads
from caption_assets.engine.model import Picture, Prompt
from caption_assets.engine.questions import Questions
from caption_assets.engine.sampling import SamplingParams
from caption_assets.engine.sequence import Sequence
from caption_assets.engine.uploads import Uploader
from caption_assets.errors import UsageError, describe
from caption_assets.models import pixels
from caption_assets.models.catalog import family, model_type
from caption_assets.models.checkpoint import Checkpoint
from caption_assets.models.options import effective
from caption_assets.store.captions import caption_of
from caption_assets.system.prefetch import prefetch

_MOST_REFUSED = 50  # pictures
_MOST_PER_PICTURE = 256  # requests; one picture that comes again and again is not held all at once


class NativeCaptioner:
    def __init__(
        self, model: str, settings: schema.CaptionerSettings, placement: Placement
    ) -> None:
        use_threads(placement.threads)
        plain = choose_device(placement.device, settings.dtype, placement.rank)
        selector = KernelSelector(plain, placement.warn)
        selector.choose(settings.quantize, settings.attention)
        if settings.decode_on_device:
            selector.offer("images", "device", probe_images, 0.03)
        build, checkpoint = family(Path(model)), Checkpoint(Path(model))
        with memory.explaining_shortage(plain):
            self.model = build(checkpoint, selector.kernels, settings)
            checkpoint.require_all_used(self.model.unused_tensors)
            selector.choose_decode(self.model)
        self.kernels = selector.kernels
        keep_freed_memory()

        self._settings = settings
        kind = model_type(Path(model))
        self._effective = functools.lru_cache(1024)(lambda each: effective(each, kind))
        self._uploader = Uploader(self.kernels)
        cpu = plain.device.type == "cpu"
        self._loaders = settings.loader_workers or (1 if cpu else min(8, placement.threads))
        if self.kernels.images == "device":
            self._loaders = min(self._loaders, 16)  # each needs a stream that no other shares
        self._decoding = Decoding(
            self.model.text,
            self.model.end_ids,
            self.model.banned_ids,
            checkpoint.repetition_penalty(),
            Vocabulary(lambda: self.model.tokenizer, self.model.end_ids, placement.threads),
            may_rewind=True,
        )
        budget = choose_budget(
            self.kernels,
            self.model.footprint,
            self.model.decoder.cache_shape,
            memory.free_bytes(plain.device) // placement.sharing,
            settings.batch_size,
            settings.max_new_tokens,
        )
        self.engine = Engine(self.model, self.kernels, budget, placement.warn)
        self.stats = self.engine.stats
        self.provenance = {
            "engine": "native",
            "torch": str(torch.__version__),
            "batch_size": str(self.engine.budget.sequences),
            **self.kernels.describe(),
        }

    def caption(self, requests: Iterable[Request]) -> Iterator[Result]:
        refused: deque[Result] = deque()
        budget = self.engine.budget
        depth = budget.window + budget.ahead  # a GPU takes prompts in bursts

        ready = prefetch(
            self._prepare,
            _by_picture(requests),
            threads=self._loaders,
            depth=max(depth, self._loaders),
            initializer=lambda: use_threads(1),  # the other cores are the model's
        )
        more = True

        def groups() -> Iterator[list[Sequence]]:
            """Ends early after many refusals in a row, which no reply would carry out."""
            nonlocal more
            in_a_row = 0
            for items in ready:
                refused.extend(item for item in items if isinstance(item, Result))
                if sequences := [item for item in items if isinstance(item, Sequence)]:
                    in_a_row = 0
                    yield sequences
                elif (in_a_row := in_a_row + 1) >= _MOST_REFUSED:
                    return
            more = False

        with contextlib.closing(ready):
            while more:
                for sequence in self.engine.generate(groups()):
                    while refused:
                        yield refused.popleft()
                    yield from self._results(sequence)
                while refused:
                    yield refused.popleft()

    def _results(self, sequence: Sequence) -> list[Result]:
        result = self._decoding.result(sequence.id, sequence)
        if sequence.questions is None:
            return [result]
        asker = cast(Asked | Verified, sequence.questions.about)
        return asker.results(result, [support_of(each) for each in sequence.log_odds or ()])

    def require_settings(self, settings: schema.CaptionerSettings) -> None:
        self._prompt(sanity.test_picture(), "", settings)
        self._decoding.require_settings(settings)

    @functools.cached_property
    def _answer_ids(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return answer_ids(self.model.tokenizer)

    def ask(
        self,
        image: bytes,
        question: str,
        limit: int,
        enough: sanity.Enough,
        settings: schema.CaptionerSettings,
    ) -> Result:
        prompt, params = (
            self._prompt(image, question, settings),
            self._decoding.until(enough, limit),
        )
        [sequence] = self.engine.generate([[Sequence(0, prompt, params)]])
        return self._decoding.result(0, sequence)

    def _prompt(self, image: bytes, question: str, settings: schema.CaptionerSettings) -> Prompt:
        picture = self._picture(image) if settings.image else None
        return self.model.lay_out(picture, question, self._effective(settings))

    def _prepare(self, requests: list[Request]) -> list[Sequence | Result]:
        """For requests with one picture, which is decoded once."""
        picture = functools.cache(lambda: self._picture(requests[0].image))
        made = [self._sequence(request, picture) for request in requests if not request.yes_no]
        questions = defaultdict(list)  # by what comes before the picture
        for request in requests:
            if request.yes_no:
                questions[(request.settings or self._settings).system_prompt].append(request)
        for together in questions.values():
            made += self._questions(together, picture)
        return made

    def _sequence(self, request: Request, picture: Callable[[], Picture]) -> Sequence | Result:
        settings = self._effective(request.settings) if request.settings else self._settings
        try:
            shown = picture() if settings.image else None
            prompt = self.model.lay_out(shown, request.prompt, settings)
        except (OSError, ValueError, UsageError) as error:
            return Result(request.id, error=describe(error))
        length, most = len(prompt.token_ids), self.model.max_tokens
        if length >= most:
            return Result(request.id, error=prompt_too_long(length, most))
        params = self._decoding.params(settings, most - length, prompt.token_ids[-1])
        if len(params.opening) >= params.max_new_tokens:
            return Result(request.id, error=prompt_too_long(length + len(params.opening), most))
        questions = None
        if request.verify:
            ask = functools.partial(self._question, prompt, settings=settings)
            verified = Verified(
                lambda tokens: caption_of(self.model.text(tokens).strip(), settings), ask
            )
            questions = Questions(verified, *self._answer_ids)
        return Sequence(request.id, prompt, params, request.seed, request.failed_before, questions)

    def _questions(
        self, requests: list[Request], picture: Callable[[], Picture]
    ) -> list[Sequence | Result]:
        """One sequence for them all, which has the first as its prompt."""
        first = requests[0]
        settings = self._effective(first.settings) if first.settings else self._settings
        try:
            prompt = self.model.lay_out(picture(), first.prompt, _for_questions(settings))
            prompts = [self._question(prompt, each.prompt, settings) for each in requests]
            asked = Asked([each.id for each in requests], prompts)
            questions = Questions(asked, *self._answer_ids)
        except (OSError, ValueError, UsageError) as error:
            return [Result(each.id, error=describe(error)) for each in requests]
        params = SamplingParams(1, frozenset())
        return [Sequence(first.id, prompt, params, 0, first.failed_before, questions)]

    def _question(
        self, cached: Prompt, question: str, settings: schema.CaptionerSettings
    ) -> Prompt:
        """About the picture of a prompt whose keys will be in the cache."""
        prompt = self.model.lay_out(cached.picture, question, _for_questions(settings))
        if (length := len(prompt.token_ids)) >= self.model.max_tokens:
            raise ValueError(prompt_too_long(length, self.model.max_tokens))
        look = int(prompt.image_rows[-1]) + 1
        if prompt.token_ids[:look] != cached.token_ids[:look]:
            raise ValueError(
                "this model's template puts a question before its picture; give verify_with "
                'engine = "transformers"'
            )
        return prompt

    def _picture(self, image: bytes) -> Picture:
        try:
            with self._uploader.loading():
                picture = self.model.preprocess(pixels.decode(self.kernels, image))
        except RuntimeError:
            if self.kernels.images == "host":
                raise
            # The device is out of memory, or its decoder does not take this file.
            host = dataclasses.replace(self.kernels, images="host")
            picture = self.model.preprocess(pixels.decode(host, image))
        return dataclasses.replace(picture, tiles=self._uploader.stage(picture.tiles))


@functools.lru_cache(64)
def _for_questions(settings: schema.CaptionerSettings) -> schema.CaptionerSettings:
    """A family's caption modes would ignore the question."""
    return settings.model_copy(update={"mode": "prompt"})


def _by_picture(requests: Iterable[Request]) -> Iterator[list[Request]]:
    """Runs of requests for one picture."""
    for _, run in itertools.groupby(requests, lambda request: request.image):
        while group := list(itertools.islice(run, _MOST_PER_PICTURE)):
            yield group


def probe_images(kernels: KernelConfig) -> list[Tensor]:
    picture = pixels.decode(kernels, sanity.test_picture())
    methods = (Image.Resampling.LANCZOS, Image.Resampling.BICUBIC)
    return [pixels.resample(picture, 196, 384, method) for method in methods]
