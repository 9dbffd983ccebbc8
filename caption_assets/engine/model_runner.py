"""Turns what the scheduler has chosen into tensors, and runs the model on them."""

import itertools
from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor

from caption_assets.engine import memory
from caption_assets.engine.decode import EagerDecode, decode_step
from caption_assets.engine.kernels.config import KernelConfig
from caption_assets.engine.kernels.paged_attention import PrefillAttention, Segment
from caption_assets.engine.kernels.tree_attention import TreeAttention
from caption_assets.engine.kv_cache import KVCache
from caption_assets.engine.lanes import Lanes
from caption_assets.engine.model import DeepStack, Model, Picture
from caption_assets.engine.questions import Questions, Tree
from caption_assets.engine.sequence import BLOCK_SIZE, Sequence
from caption_assets.engine.stats import Stats
from caption_assets.engine.uploads import Uploader


class ModelRunner:
    def __init__(self, model: Model, kernels: KernelConfig, lanes: int, stats: Stats) -> None:
        self._model = model
        self._kernels = kernels
        self._stats = stats
        self._lanes = Lanes(lanes, torch.get_num_threads())
        self._uploader = Uploader(kernels)
        self._features: dict[Picture, Tensor] = {}
        self._step: EagerDecode | None = None  # holds the cache

    def allocate_cache(self, blocks: int, sequences: int) -> None:
        """In place of the old one, which goes first."""
        self._step = None
        memory.release(self._kernels.device)
        cache = KVCache(self._kernels, self._model.decoder.cache_shape, blocks, BLOCK_SIZE)
        self._step = decode_step(self._model, cache, sequences)

    def encode_images(self, batch: list[Sequence], max_patches: int) -> None:
        """Runs the vision tower on each picture that a prefill of these needs, once."""
        model, patch = self._model, self._model.patch_size
        needed = dict.fromkeys(s.prompt.picture for s in batch if s.cached.tokens < s.image_end)
        pictures = [picture for picture in needed if picture and picture not in self._features]
        tiles = [tile for picture in pictures for tile in picture.tiles]
        passes = bucket([(t.shape[1] // patch, t.shape[2] // patch) for t in tiles], max_patches)
        encoded = self._lanes.map(
            lambda chosen: model.encode(self._uploader.upload([tiles[i] for i in chosen])), passes
        )
        by_tile = dict(zip(itertools.chain(*passes), itertools.chain(*encoded), strict=True))
        features = (by_tile.pop(index) for index in range(len(tiles)))
        for picture in pictures:
            own = list(itertools.islice(features, len(picture.tiles)))
            self._features[picture] = model.join(picture, own)
            self._stats.pictures += 1
            self._stats.flops += model.vision_flops(picture)

    def keep_features(self, pictures: Collection[Picture | None]) -> None:
        """Frees those of all other pictures."""
        self._features = {key: value for key, value in self._features.items() if key in pictures}

    def prefill(self, batch: list[Sequence]) -> Tensor:
        """Computes what is not cached of each, in one pass. Returns the logits that follow."""
        assert self._step is not None
        cache, decoder, send = self._step.cache, self._model.decoder, self._kernels.send
        sources = {
            s.block_table[len(s.cached.blocks)]: s.cached.source
            for s in batch
            if s.cached.source is not None
        }
        if sources:
            cache.copy(list(sources.values()), list(sources))
        tokens: list[int] = []
        segments, positions, image_rows, images, last_rows = [], [], [], [], []
        for sequence in batch:
            prompt, cached = sequence.prompt, sequence.cached.tokens
            if prompt.picture and cached < sequence.image_end:
                rows = prompt.image_rows.numpy()
                skipped = int(rows.searchsorted(cached))
                image_rows.append(rows[skipped:] + (len(tokens) - cached))
                images.append(self._features[prompt.picture][skipped:])
            tokens += sequence.token_ids[cached:]
            last_rows.append(len(tokens) - 1)
            positions.append(prompt.positions[cached:])
            if sequence.output:  # it has an opening, or was preempted
                positions.append(
                    prompt.positions[-1] + 1 + torch.arange(len(sequence.output))[:, None]
                )
            bidirectional = 0 if cached else prompt.bidirectional_prefix
            segments.append(Segment(sequence.block_table, sequence.length, cached, bidirectional))
        x, deepstack = decoder.embed(self._kernels.integers(tokens)), None
        if images:
            replaced = send(torch.from_numpy(np.concatenate(image_rows)))
            x[replaced], *deeper = torch.cat(images).split(x.shape[1], 1)
            deepstack = DeepStack(replaced, tuple(deeper)) if deeper else None
        axes = max(each.shape[1] for each in positions)
        self._stats.prefill_tokens += len(tokens)
        return decoder(
            x,
            send(torch.cat([each.expand(-1, axes) for each in positions])),
            PrefillAttention(cache, segments),
            self._kernels.integers(last_rows),
            deepstack,
        )

    def ask(self, trees: list[Tree], questions: Questions) -> list[float]:
        """For each question of the trees, in one pass: log P(Yes) - log P(No)."""
        assert self._step is not None
        decoder, integers = self._model.decoder, self._kernels.integers
        tokens: list[int] = []
        ends, positions = [], []
        for tree in trees:
            ends += [len(tokens) + end for end in tree.ends]
            tokens += tree.tokens
            depths = torch.tensor([len(path) - 1 for path in tree.paths])
            positions.append(tree.position + depths[:, None])
        self._stats.prefill_tokens += len(tokens)
        self._stats.flops += decoder.flops(len(tokens), 1)
        logits = decoder(
            decoder.embed(integers(tokens)),
            self._kernels.send(torch.cat(positions)),
            TreeAttention(self._step.cache, trees),
            integers(ends),
        )
        yes, no = (logits[:, ids].float().logsumexp(1) for ids in (questions.yes, questions.no))
        return (yes - no).tolist()

    def decode(self, batch: list[Sequence], picked: Tensor | None = None) -> Tensor:
        """The logits that follow each one's latest token. The next call may overwrite them.

        `picked` has a newer token, still on the device, for each of the first few.
        """
        assert self._step is not None
        width = self._step.width(len(batch))
        self._stats.decode_rows += width
        self._stats.idle_rows += width - len(batch)
        rows = [
            [s.token_ids[-1], s.length - 1, s.last_position + len(s.output), *s.block_table]
            for s in batch
        ]
        return self._step(rows, picked)


def bucket(sizes: list[tuple[int, int]], max_patches: int) -> list[list[int]]:
    """The tiles of each vision pass, by index, with equal sizes side by side.

    A size is in patches. A tile over the budget goes alone.
    """
    passes: list[list[int]] = []
    room = 0
    for index in sorted(range(len(sizes)), key=sizes.__getitem__):
        patches = sizes[index][0] * sizes[index][1]
        if patches > room:
            passes.append([])
            room = max_patches
        passes[-1].append(index)
        room -= patches
    return passes
