"""Compares pictures with texts, by the cosine of their SigLIP embeddings."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from caption_assets import images
from caption_assets.backends.base import Placement, Scored, ToScore
from caption_assets.config import schema
from caption_assets.engine import memory
from caption_assets.engine.kernels.config import KernelConfig, choose_device, keep_freed_memory
from caption_assets.engine.kernels.selector import KernelSelector
from caption_assets.engine.lanes import Lanes, count_lanes, use_threads
from caption_assets.models.checkpoint import Checkpoint
from caption_assets.models.siglip_pair import PictureEmbedder, TextEmbedder
from caption_assets.system.prefetch import prefetch

_Prepared = tuple[ToScore, Tensor | None, list[list[list[int]]]]  # pixels, and each text's pieces


@functools.lru_cache(maxsize=1)  # `review` asks one process again and again
def _text_tower(model: str) -> TextEmbedder:
    kernels = KernelConfig(torch.device("cpu"), torch.float32)
    return TextEmbedder(Checkpoint(Path(model)), kernels, streamed=True)


class SiglipScorer:
    def __init__(
        self, model: str, settings: schema.CaptionerSettings, placement: Placement
    ) -> None:
        use_threads(placement.threads)
        selector = KernelSelector(
            choose_device(placement.device, "auto", placement.rank), placement.warn
        )
        selector.choose()
        self._kernels = kernels = selector.kernels
        with memory.explaining_shortage(kernels):
            self._pictures = PictureEmbedder(checkpoint := Checkpoint(Path(model)), kernels)
            self._texts = TextEmbedder(checkpoint, kernels)
        keep_freed_memory()
        cpu = kernels.device.type == "cpu"
        lanes = count_lanes(placement.threads) if cpu else 1
        self._lanes = Lanes(lanes, placement.threads)
        self._batch = settings.batch_size or (8 * lanes if cpu else 128)
        self._pass = 4 if cpu else self._batch  # pictures; a CPU's pass stays in its cache
        self._loaders = 1 if cpu else min(8, placement.threads)
        self.provenance = {"engine": "siglip", **kernels.describe()}

    @staticmethod
    @torch.inference_mode()
    def embed_texts(model: str, texts: list[str]) -> np.ndarray:
        """On the CPU, and with no picture tower. A long text gets the mean of its sentences."""
        tower = _text_tower(model)
        return torch.stack([tower(tower.pieces(text)).mean(0) for text in texts]).numpy()

    def score(self, requests: Iterable[ToScore]) -> Iterator[Scored]:
        ready = prefetch(
            self._prepare,
            requests,
            threads=self._loaders,
            depth=self._batch,
            initializer=lambda: use_threads(1),
        )
        while batch := list(itertools.islice(ready, self._batch)):
            yield from self._score(batch)

    def _prepare(self, request: ToScore) -> _Prepared:
        pixels = None if request.embedding else self._pictures.prepare(images.decode(request.image))
        return request, pixels, [self._texts.pieces(text) for text in request.texts]

    @torch.inference_mode()
    def _score(self, batch: list[_Prepared]) -> list[Scored]:
        tiles = [pixels for _, pixels, _ in batch if pixels is not None]
        pieces = [piece for _, _, texts in batch for text in texts for piece in text]
        send = self._kernels.send
        seen = self._embed(
            lambda some: self._pictures(list(send(torch.stack(some)))), tiles, self._pass
        )
        read = self._embed(self._texts, pieces, 2 * self._pass)
        results = []
        for request, _, texts in batch:
            # Through float16, as it is stored, so that a later text is scored just the same.
            embedding = request.embedding or next(seen).astype(np.float16).tobytes()
            picture = np.frombuffer(embedding, np.float16).astype(np.float32)
            scores = [
                float(
                    np.average(
                        [next(read) @ picture for _ in text], weights=[len(p) + 1 for p in text]
                    )
                )
                for text in texts
            ]
            results.append(Scored(request.id, embedding, scores))
        return results

    def _embed(
        self, tower: Callable[[list[Any]], Tensor], items: list[Any], size: int
    ) -> Iterator[np.ndarray]:
        passes = [items[start : start + size] for start in range(0, len(items), size)]
        return (row for out in self._lanes.map(tower, passes) for row in out.cpu().numpy())
