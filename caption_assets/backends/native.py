"""Captions with our own engine and model code."""

import dataclasses
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from caption_assets.backends import sanity
from caption_assets.backends.base import Placement, Replies, Request, Result, prompt_too_long
from caption_assets.config import schema
from caption_assets.engine import memory
from caption_assets.engine.batch import Sequence
from caption_assets.engine.budget import choose_budget
from caption_assets.engine.generate import Engine
from caption_assets.engine.hardware import Hardware, choose_hardware, keep_freed_memory
from caption_assets.engine.kernels import Kernels
from caption_assets.engine.lanes import use_threads
from caption_assets.engine.model import Prompt
from caption_assets.engine.sampling import Sampler
from caption_assets.engine.uploads import Uploader
from caption_assets.errors import describe
from caption_assets.models import pixels
from caption_assets.models.catalog import family
from caption_assets.models.checkpoint import Checkpoint
from caption_assets.system.prefetch import prefetch


class NativeCaptioner:
    def __init__(
        self, model: str, settings: schema.CaptionerSettings, placement: Placement
    ) -> None:
        use_threads(placement.threads)
        plain = choose_hardware(placement.device, settings.dtype, placement.rank)
        kernels = Kernels(plain, placement.warn)
        kernels.choose(settings.quantize, settings.attention)
        if settings.decode_on_device:
            kernels.offer("images", "device", probe_images, 0.03)
        build, checkpoint = family(Path(model)), Checkpoint(Path(model))
        with memory.explaining_shortage(plain):
            self.model = build(checkpoint, kernels.hardware, settings)
            kernels.choose_decode(self.model)
        self.hardware = kernels.hardware
        keep_freed_memory()

        self._settings = settings
        self._uploader = Uploader(self.hardware)
        cpu = plain.device.type == "cpu"
        self._loaders = settings.loader_workers or (1 if cpu else min(8, placement.threads))
        if self.hardware.images == "device":
            self._loaders = min(self._loaders, 16)  # each needs a stream that no other shares
        self._replies = Replies(self.model.text, settings.first_sentence)
        free = memory.free_bytes(plain.device) // placement.sharing
        penalty = settings.repetition_penalty or checkpoint.repetition_penalty()
        self.engine = Engine(
            self.model,
            self.hardware,
            choose_budget(self.hardware, self.model.footprint, free, settings.batch_size),
            Sampler(settings.temperature, settings.top_p, penalty),
            self._replies.should_stop,
            placement.warn,
        )
        self.stats = self.engine.stats
        self.provenance = {
            "engine": "native",
            "torch": str(torch.__version__),
            "batch_size": str(self.engine.budget.slots),
            **self.hardware.describe(),
        }

    def caption(self, requests: Iterable[Request]) -> Iterator[Result]:
        refused: deque[Result] = deque()
        budget = self.engine.budget
        depth = budget.window + budget.ahead  # a GPU takes prompts in bursts

        def sequences() -> Iterator[Sequence]:
            for item in prefetch(
                self._prepare,
                requests,
                threads=self._loaders,
                depth=max(depth, self._loaders),
                initializer=lambda: use_threads(1),  # the other cores are the model's
            ):
                if isinstance(item, Sequence):
                    yield item
                else:
                    refused.append(item)

        for sequence in self.engine.generate(sequences()):
            while refused:
                yield refused.popleft()
            yield self._result(sequence)
        yield from refused

    def ask(self, image: bytes, question: str, limit: int, enough: sanity.Enough) -> Result:
        budget, text = dataclasses.replace(self.engine.budget, slots=1), self.model.text
        engine = Engine(self.model, self.hardware, budget, Sampler(), lambda ids: enough(text(ids)))
        [sequence] = engine.generate([Sequence(0, self._prompt(image, question), limit)])
        return Result(0, self.model.text(sequence.output), error=sequence.error)

    def _result(self, sequence: Sequence) -> Result:
        if sequence.error:
            return Result(sequence.id, error=sequence.error)
        return Result(
            sequence.id,
            self._replies.text(sequence.output),
            "stop" if sequence.stopped else "length",
            len(sequence.prompt.token_ids),
            len(sequence.output),
            tuple(sequence.output),
        )

    def _prepare(self, request: Request) -> Sequence | Result:
        try:
            prompt = self._prompt(request.image, request.prompt)
        except (OSError, ValueError) as error:
            return Result(request.id, error=describe(error))
        length, most = len(prompt.token_ids), self.model.max_tokens
        if length >= most:
            return Result(request.id, error=prompt_too_long(length, most))
        limit = min(self._settings.max_new_tokens, most - length)
        return Sequence(request.id, prompt, limit, request.seed, request.failed_before)

    def _prompt(self, image: bytes, question: str) -> Prompt:
        try:
            with self._uploader.loading():
                prompt = self.model.prepare(pixels.decode(self.hardware, image), question)
        except RuntimeError:
            if self.hardware.images == "host":
                raise
            # The device is out of memory, or its decoder does not take this file.
            host = dataclasses.replace(self.hardware, images="host")
            prompt = self.model.prepare(pixels.decode(host, image), question)
        return dataclasses.replace(prompt, pixels=self._uploader.stage(prompt.pixels))


def probe_images(hardware: Hardware) -> list[Tensor]:
    picture = pixels.decode(hardware, sanity.test_picture())
    methods = (Image.Resampling.LANCZOS, Image.Resampling.BICUBIC)
    return [pixels.resample(picture, 196, 384, method) for method in methods]
