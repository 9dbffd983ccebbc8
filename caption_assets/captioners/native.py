"""Captions with our own engine and model code."""

import random
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch

from caption_assets import images
from caption_assets.captioners.base import Placement, Request, Result
from caption_assets.captioners.sentences import Replies
from caption_assets.config import schema
from caption_assets.engine.budget import choose_budget
from caption_assets.engine.generate import Engine, Sequence
from caption_assets.engine.hardware import choose_hardware, keep_freed_memory
from caption_assets.engine.lanes import use_threads
from caption_assets.engine.prefetch import prefetch
from caption_assets.engine.sampling import Sampler
from caption_assets.errors import describe
from caption_assets.models.catalog import family
from caption_assets.models.checkpoint import Checkpoint


class NativeCaptioner:
    def __init__(self, model: str, settings: schema.Captioner, placement: Placement) -> None:
        use_threads(placement.threads)
        self.hardware = choose_hardware(placement.device, settings.dtype, placement.rank)
        self.model = family(Path(model))(Checkpoint(Path(model)), self.hardware, settings)
        keep_freed_memory()
        self._settings = settings
        self._loaders = 1 if self.hardware.device.type == "cpu" else min(8, placement.threads)
        self._replies = Replies(self.model.text, settings.first_sentence)
        self.engine = Engine(
            self.model,
            self.hardware,
            choose_budget(self.hardware, settings.batch_size),
            Sampler(settings.temperature, settings.top_p),
            self._replies.should_stop,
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

        def sequences() -> Iterator[Sequence]:
            for item in prefetch(
                self._prepare,
                requests,
                threads=self._loaders,
                depth=self.engine.budget.window,
                initializer=lambda: use_threads(1),  # the other cores are the model's
            ):
                if isinstance(item, Sequence):
                    yield item
                else:
                    refused.append(item)

        for sequence in self.engine.generate(sequences()):
            while refused:
                yield refused.popleft()
            yield Result(
                sequence.id,
                self._replies.caption(sequence.output),
                "stop" if sequence.stopped else "length",
                len(sequence.prompt.token_ids),
                len(sequence.output),
                tuple(sequence.output),
            )
        yield from refused

    def _prepare(self, request: Request) -> Sequence | Result:
        try:
            prompt = self.model.prepare(images.decode(request.image), request.prompt)
        except (OSError, ValueError) as error:
            return Result(request.id, error=describe(error))
        room = self.model.max_tokens - len(prompt.token_ids)
        if room < 1:
            return Result(
                request.id,
                error=f"the prompt has {len(prompt.token_ids)} tokens and the model takes "
                f"{self.model.max_tokens}; shorten it",
            )
        limit = min(self._settings.max_new_tokens, room)
        return Sequence(request.id, prompt, limit, random.Random(request.seed))
