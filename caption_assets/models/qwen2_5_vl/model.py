"""Qwen2.5-VL: pictures at any resolution, and a decoder with positions on three axes."""

import functools
import math
from typing import Protocol

import torch
from PIL import Image
from torch import Tensor

from caption_assets.config.schema import CaptionerSettings
from caption_assets.engine.kernels.config import KernelConfig
from caption_assets.engine.model import Footprint, Picture, Prompt
from caption_assets.models.chat import Chat
from caption_assets.models.checkpoint import Checkpoint
from caption_assets.models.entry import rope_settings, section
from caption_assets.models.family import OLD_BUFFERS, plain_prompt
from caption_assets.models.layers import Weights
from caption_assets.models.llama import LlamaDecoder
from caption_assets.models.pixels import Normalizer, resample
from caption_assets.models.qwen2_5_vl.patches import Patches
from caption_assets.models.qwen2_5_vl.tower import QwenTower

# A saved config leaves out the values that equal its class's defaults.
_VISION_DEFAULTS = {
    "depth": 32,
    "hidden_size": 3584,
    "num_heads": 16,
    "patch_size": 14,
    "spatial_merge_size": 2,
    "window_size": 112,
    "fullatt_block_indexes": [7, 15, 23, 31],
}
_TEXT_DEFAULTS = {
    "hidden_size": 8192,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
}
_IMAGE = "<|image_pad|>"


class Tower(Protocol):
    patches: Patches
    footprint: int

    def __call__(self, pictures: list[Tensor]) -> list[Tensor]: ...

    def flops(self, rows: int, columns: int) -> float: ...


class QwenVL:
    """The processor and the prompt layout, which Qwen3-VL has too."""

    banned_ids: frozenset[int] = frozenset()
    unused_tensors = OLD_BUFFERS

    def __init__(
        self,
        checkpoint: Checkpoint,
        settings: CaptionerSettings,
        tower: Tower,
        decoder: LlamaDecoder,
    ) -> None:
        self._tower, self.decoder = tower, decoder
        images = checkpoint.image_settings()
        size = images.get("size") or {}
        self._most = (
            settings.pixel_budget or images.get("max_pixels") or size.get("longest_edge", 1003520)
        )
        self._least = min(self._most, images.get("min_pixels") or size.get("shortest_edge", 3136))
        self._filter = Image.Resampling(images.get("resample", Image.Resampling.BICUBIC))
        self._chat = Chat(checkpoint, _IMAGE)
        self.tokenizer = self._chat.tokenizer

        self.patch_size = tower.patches.size
        self.footprint = Footprint(tower.footprint, decoder.footprint, decoder.vocabulary)
        self.end_ids = checkpoint.end_ids()
        self.max_tokens = decoder.max_tokens

    def preprocess(self, pixels: Tensor) -> Picture:
        unit = self._tower.patches.unit
        rows, columns = fit(pixels.shape[1], pixels.shape[2], unit, self._least, self._most)
        pixels = resample(pixels, rows * unit, columns * unit, self._filter)
        return Picture(pixels[None], (rows, columns))

    def lay_out(
        self, picture: Picture | None, question: str, settings: CaptionerSettings
    ) -> Prompt:
        if picture is None:
            ids = self._chat.encode(None, question, settings.system_prompt)
            return plain_prompt(ids, self._chat.image_id, None)
        rows, columns = picture.grid
        ids = self._chat.encode(_IMAGE * (rows * columns), question, settings.system_prompt)
        layout = _lay_out(len(ids), ids.index(self._chat.image_id), rows, columns)
        return Prompt(ids, *layout, picture)

    def text(self, token_ids: list[int]) -> str:
        return self._chat.decode(token_ids)

    def encode(self, tiles: list[Tensor]) -> list[Tensor]:
        return self._tower(tiles)

    def join(self, picture: Picture, features: list[Tensor]) -> Tensor:
        return features[0]

    def vision_flops(self, picture: Picture) -> float:
        return self._tower.flops(*picture.grid)


class Qwen(QwenVL):
    def __init__(
        self, checkpoint: Checkpoint, kernels: KernelConfig, settings: CaptionerSettings
    ) -> None:
        # The published checkpoints are flat; later transformers nests the config and the tensors.
        config = checkpoint.json("config.json")
        text = {**_TEXT_DEFAULTS, **config, **section(config, "text_config")}
        vision = {**_VISION_DEFAULTS, **section(config, "vision_config")}
        weights, images = Weights(checkpoint, kernels), checkpoint.image_settings()
        nested = "model.language_model.embed_tokens.weight" in weights
        tower = "model.visual" if "model.visual.merger.ln_q.weight" in weights else "visual"
        normalize = Normalizer(kernels, images["image_mean"], images["image_std"])
        sections = rope_settings(text).get("mrope_section", [16, 24, 24])
        axes = [axis for axis, count in enumerate(sections) for _ in range(count)]
        super().__init__(
            checkpoint,
            settings,
            QwenTower(weights / tower, vision, normalize),
            LlamaDecoder(weights, "model.language_model" if nested else "model", text, axes=axes),
        )


@functools.lru_cache(1024)
def _lay_out(tokens: int, start: int, rows: int, columns: int) -> tuple[Tensor, Tensor]:
    """The image's rows, and all positions. Text resumes after the image's largest."""
    end = start + rows * columns
    positions = torch.arange(tokens)[:, None].repeat(1, 3)
    axes = (torch.arange(size) for size in (1, rows, columns))
    positions[start:end] = start + torch.cartesian_prod(*axes)
    positions[end:] -= rows * columns - max(rows, columns)
    return torch.arange(start, end), positions


def fit(height: int, width: int, unit: int, least: int, most: int) -> tuple[int, int]:
    """Rows and columns of tokens, with between `least` and `most` pixels in all.

    The roundings are the processor's. It refuses very thin pictures or lets them exceed the
    budget; here they are squeezed into it.
    """
    rows, columns = round(height / unit), round(width / unit)
    if rows * columns * unit**2 > most:
        shrink = math.sqrt(height * width / most)
        rows, columns = (max(1, math.floor(side / shrink / unit)) for side in (height, width))
    elif rows * columns * unit**2 < least:
        grow = math.sqrt(least / (height * width))
        rows, columns = (math.ceil(side * grow / unit) for side in (height, width))
    longest = max(1, most // unit**2)
    return min(rows, longest), min(columns, longest)
