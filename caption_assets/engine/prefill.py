"""From prompts to their first logits: the vision tower, then one packed pass of the decoder."""

import itertools

import torch
from torch import Tensor

from caption_assets.engine.hardware import Hardware
from caption_assets.engine.kv_cache import KVCache, PrefillAttention
from caption_assets.engine.lanes import Lanes
from caption_assets.engine.model import Model, Prompt
from caption_assets.engine.scheduler import bucket
from caption_assets.engine.uploads import Uploader


class Prefiller:
    def __init__(self, model: Model, hardware: Hardware, lanes: int) -> None:
        self._model = model
        self._hardware = hardware
        self._lanes = Lanes(lanes, torch.get_num_threads())
        self._uploader = Uploader(hardware)

    def new_cache(self, slots: int, capacity: int) -> KVCache:
        """With the model's prefix in every slot, where nothing overwrites it."""
        decoder, prefix = self._model.decoder, self._model.prefix
        cache = KVCache(self._hardware, decoder.cache_shape, slots, capacity)
        if prefix:
            positions = self._hardware.integers(list(range(len(prefix))))
            x = decoder.embed(self._hardware.integers(prefix))
            decoder(x, positions[:, None], PrefillAttention(cache, 0, [len(prefix)]), positions[:1])
            cache.share(len(prefix))
        return cache

    def see(self, prompts: list[Prompt], max_patches: int) -> Tensor:
        """The embeddings of all the prompts' image tokens, in order."""
        model = self._model
        tiles = [tile for prompt in prompts for tile in prompt.pixels]
        sizes = [(t.shape[1] // model.patch_size, t.shape[2] // model.patch_size) for t in tiles]
        passes = bucket(sizes, max_patches)
        encoded = self._lanes.map(
            lambda chosen: model.encode(self._uploader.upload([tiles[i] for i in chosen])), passes
        )
        by_tile = dict(zip(itertools.chain(*passes), itertools.chain(*encoded), strict=True))
        features = (by_tile.pop(index) for index in range(len(tiles)))
        return torch.cat(
            [model.join(p, list(itertools.islice(features, len(p.pixels)))) for p in prompts]
        )

    def read(self, prompts: list[Prompt], images: Tensor, cache: KVCache, slot: int) -> Tensor:
        """Fills the slots from `slot` on. Returns the logits after each prompt."""
        model, send, cached = self._model, self._hardware.send, len(self._model.prefix)
        lengths = [len(prompt.token_ids) for prompt in prompts]
        starts = [0, *itertools.accumulate(length - cached for length in lengths)]
        tokens = [token for prompt in prompts for token in prompt.token_ids[cached:]]
        rows = [p.image_rows + (start - cached) for p, start in zip(prompts, starts, strict=False)]
        x = model.decoder.embed(self._hardware.integers(tokens))
        x[send(torch.cat(rows))] = images
        return model.decoder(
            x,
            send(torch.cat([prompt.positions[cached:] for prompt in prompts])),
            PrefillAttention(cache, slot, lengths, cached, model.mutual),
            self._hardware.integers([end - 1 for end in starts[1:]]),
        )
