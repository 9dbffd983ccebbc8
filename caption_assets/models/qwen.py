"""Qwen2.5-VL: a windowed tower at any resolution, and a decoder with positions on three axes."""

import functools
import math

import torch
from PIL import Image
from torch import Tensor

from caption_assets.config.schema import CaptionerSettings
from caption_assets.engine.hardware import Hardware
from caption_assets.engine.model import Footprint, Prompt
from caption_assets.models.chat import Chat
from caption_assets.models.checkpoint import Checkpoint
from caption_assets.models.layers import Weights
from caption_assets.models.llama import LlamaDecoder
from caption_assets.models.pixels import Normalizer, resample
from caption_assets.models.qwen_tower import QwenTower

# A saved config leaves out the values that equal its class's defaults.
_VISION_DEFAULTS = {
    "depth": 32,
    "num_heads": 16,
    "hidden_act": "silu",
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


class Qwen:
    banned_ids: frozenset[int] = frozenset()
    mutual = 0

    def __init__(
        self, checkpoint: Checkpoint, hardware: Hardware, settings: CaptionerSettings
    ) -> None:
        # The published checkpoints are flat; later transformers nests the config and the tensors.
        config = checkpoint.json("config.json")
        text = _TEXT_DEFAULTS | config | config.get("text_config", {})
        vision = _VISION_DEFAULTS | config["vision_config"]
        if text.get("use_sliding_window"):
            raise checkpoint.unsupported("a sliding window")
        weights = Weights(checkpoint, hardware)
        nested = "model.language_model.embed_tokens.weight" in weights

        images = checkpoint.image_settings()
        size = images.get("size") or {}
        self._most = (
            settings.pixel_budget or images.get("max_pixels") or size.get("longest_edge", 1003520)
        )
        self._least = min(self._most, images.get("min_pixels") or size.get("shortest_edge", 3136))
        self._filter = Image.Resampling(images.get("resample", Image.Resampling.BICUBIC))
        normalize = Normalizer(hardware, images["image_mean"], images["image_std"])
        tower = "model.visual" if "model.visual.merger.ln_q.weight" in weights else "visual"
        self._tower = QwenTower(weights / tower, vision, normalize)
        self.decoder = LlamaDecoder(
            weights, "model.language_model" if nested else "model", text, sections=[16, 24, 24]
        )
        self._chat = Chat(checkpoint, _IMAGE, settings.system_prompt)

        self.prefix = self._chat.prefix
        self.patch_size: int = vision["patch_size"]
        self.footprint = Footprint(
            self._tower.footprint, self.decoder.footprint, self.decoder.vocabulary
        )
        self.end_ids = checkpoint.end_ids()
        self.max_tokens: int = text["max_position_embeddings"]

    def prepare(self, pixels: Tensor, question: str) -> Prompt:
        unit = self._tower.unit
        rows, columns = fit(pixels.shape[1], pixels.shape[2], unit, self._least, self._most)
        ids = self._chat.encode(_IMAGE * (rows * columns), question)
        layout = _lay_out(len(ids), ids.index(self._chat.image_id), rows, columns)
        pixels = resample(pixels, rows * unit, columns * unit, self._filter)
        return Prompt(ids, *layout, pixels[None])

    def text(self, token_ids: list[int]) -> str:
        return self._chat.decode(token_ids)

    def encode(self, tiles: list[Tensor]) -> list[Tensor]:
        return self._tower(tiles)

    def join(self, prompt: Prompt, features: list[Tensor]) -> Tensor:
        return features[0]

    def vision_flops(self, prompt: Prompt) -> float:
        return self._tower.flops(*prompt.pixels.shape[2:])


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
