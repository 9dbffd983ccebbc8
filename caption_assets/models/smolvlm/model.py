"""SmolVLM2: a SigLIP tower, a pixel shuffle, and a Llama decoder."""

import math

import torch
from PIL import Image
from torch import Tensor

from caption_assets.config.schema import CaptionerSettings
from caption_assets.engine.kernels.config import KernelConfig
from caption_assets.engine.model import Footprint, Picture, Prompt
from caption_assets.models.chat import Chat
from caption_assets.models.checkpoint import Checkpoint
from caption_assets.models.family import OLD_BUFFERS, plain_prompt
from caption_assets.models.layers import Weights
from caption_assets.models.llama import LLAMA_DEFAULTS, LlamaDecoder
from caption_assets.models.pixels import Normalizer, resample
from caption_assets.models.siglip import Names, SiglipTower

# A saved config leaves out the values that equal its class's defaults.
_VISION_DEFAULTS = {
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "patch_size": 32,
    "layer_norm_eps": 1e-6,
}
_IMAGE, _EDGE, _GLOBAL = "<image>", "<fake_token_around_image>", "<global-img>"


class SmolVLM:
    banned_ids: frozenset[int] = frozenset()
    unused_tensors = OLD_BUFFERS

    def __init__(
        self, checkpoint: Checkpoint, kernels: KernelConfig, settings: CaptionerSettings
    ) -> None:
        config = checkpoint.json("config.json")
        text = LLAMA_DEFAULTS | config["text_config"]
        vision = _VISION_DEFAULTS | config["vision_config"]
        weights = Weights(checkpoint, kernels)
        self.patch_size: int = vision["patch_size"]
        self._tower = SiglipTower(
            weights / "model.vision_model",
            Names(),
            patch=self.patch_size,
            layers=vision["num_hidden_layers"],
            heads=vision["num_attention_heads"],
            eps=vision["layer_norm_eps"],
        )
        self._shuffle = config.get("scale_factor", 2)
        self._connector = weights.linear("model.connector.modality_projection.proj", exact=True)
        self.decoder = LlamaDecoder(weights, "model.text_model", text)
        self._tile_tokens = (self._tower.grid // self._shuffle) ** 2

        images = checkpoint.image_settings()
        self._tile = images["max_image_size"]["longest_edge"]
        self._longest = min(4096, images["size"]["longest_edge"]) if settings.tiling else self._tile
        self._filter = Image.Resampling(images.get("resample", Image.Resampling.LANCZOS))
        self._normalize = Normalizer(kernels, images["image_mean"], images["image_std"])
        self._chat = Chat(checkpoint, _IMAGE)
        self.tokenizer = self._chat.tokenizer

        self.footprint = Footprint(
            self._tower.footprint, self.decoder.footprint, self.decoder.vocabulary
        )
        self.end_ids = checkpoint.end_ids()
        self.max_tokens = self.decoder.max_tokens

    def preprocess(self, pixels: Tensor) -> Picture:
        tiles, rows, columns = self._cut(pixels)
        return Picture(tiles, (rows, columns))

    def lay_out(
        self, picture: Picture | None, question: str, settings: CaptionerSettings
    ) -> Prompt:
        image = self._spell(*picture.grid) if picture else None
        ids = self._chat.encode(image, question, settings.system_prompt)
        return plain_prompt(ids, self._chat.image_id, picture)

    def text(self, token_ids: list[int]) -> str:
        return self._chat.decode(token_ids)

    def _spell(self, rows: int, columns: int) -> str:
        """The tokens of the grid's tiles, and then those of the whole picture."""
        tile = _IMAGE * self._tile_tokens
        grid = "".join(
            "".join(f"{_EDGE}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns))
            + ("\n" if row + 1 < rows else "\n\n")
            for row in range(rows)
        )
        return f"{grid}{_EDGE}{_GLOBAL}{tile}{_EDGE}"

    def _cut(self, pixels: Tensor) -> tuple[Tensor, int, int]:
        """The grid's tiles and then the whole picture as a tile; the grid's rows and columns."""
        side = self._tile
        tall = pixels.shape[1] > pixels.shape[2]
        long, short = sorted(pixels.shape[1:], reverse=True)

        def scaled(long: int, short: int) -> Tensor:
            return resample(pixels, *((long, short) if tall else (short, long)), self._filter)

        # The roundings are those of the model's processor, so the pixels match it exactly.
        short = int(self._longest / (long / short))
        long, short = self._longest, max(1, short + short % 2)
        pixels = scaled(long, short)
        if long <= side:
            return resample(pixels, side, side, self._filter)[None], 0, 0
        padded = math.ceil(long / side) * side
        pixels = scaled(padded, max(1, math.ceil(int(padded / (long / short)) / side)) * side)
        grid = pixels.unfold(1, side, side).unfold(2, side, side).permute(1, 2, 0, 3, 4)
        whole = resample(pixels, side, side, self._filter)
        return torch.cat([grid.flatten(0, 1), whole[None]]), grid.shape[0], grid.shape[1]

    def encode(self, tiles: list[Tensor]) -> list[Tensor]:
        side, shuffle = self._tower.grid // self._shuffle, self._shuffle
        x = self._tower(self._normalize(tiles))
        # Each square of shuffle x shuffle patches becomes one token.
        x = x.view(len(tiles), side, shuffle, side, -1).transpose(2, 3)
        return list(self._connector(x.reshape(len(tiles), side * side, -1)))

    def join(self, picture: Picture, features: list[Tensor]) -> Tensor:
        return torch.cat(features)

    def vision_flops(self, picture: Picture) -> float:
        tile = self._tower.flops + 2 * self._connector.parameters * self._tile_tokens
        return len(picture.tiles) * tile
