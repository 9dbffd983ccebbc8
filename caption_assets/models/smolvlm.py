"""SmolVLM2: a SigLIP tower, a pixel shuffle, and a Llama decoder."""

import itertools
import math

import torch
from PIL import Image
from torch import Tensor

from caption_assets.config.schema import Captioner
from caption_assets.engine.attention import Attention
from caption_assets.engine.hardware import Hardware
from caption_assets.engine.model import Prompt
from caption_assets.models.chat import Chat
from caption_assets.models.checkpoint import Checkpoint
from caption_assets.models.layers import Weights
from caption_assets.models.llama import LlamaDecoder
from caption_assets.models.pixels import Normalizer, resample, to_tensor
from caption_assets.models.siglip import SiglipTower

# A saved config leaves out the values that equal its class's defaults.
_VISION_DEFAULTS = {
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "image_size": 224,
    "patch_size": 32,
    "hidden_act": "gelu_pytorch_tanh",
    "layer_norm_eps": 1e-6,
}
_TEXT_DEFAULTS = {
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
}
_IMAGE, _EDGE, _GLOBAL = "<image>", "<fake_token_around_image>", "<global-img>"


class SmolVLM:
    def __init__(self, checkpoint: Checkpoint, hardware: Hardware, settings: Captioner) -> None:
        config = checkpoint.json("config.json")
        text = _TEXT_DEFAULTS | config["text_config"]
        if text.get("model_type", "llama") != "llama":
            raise checkpoint.unsupported(f"a {text['model_type']} decoder")
        weights = Weights(checkpoint, hardware)
        self._hardware = hardware
        self._tower = SiglipTower(
            weights / "model.vision_model", _VISION_DEFAULTS | config["vision_config"]
        )
        self._shuffle = config.get("scale_factor", 2)
        self._connector = weights.linear("model.connector.modality_projection.proj")
        head = "lm_head" if "lm_head.weight" in weights else "model.text_model.embed_tokens"
        self._decoder = LlamaDecoder(weights / "model.text_model", weights.linear(head), text)
        self._image_id = config["image_token_id"]
        self._tile_tokens = (self._tower.grid // self._shuffle) ** 2

        processor = checkpoint.json("processor_config.json", required=False)
        images = processor.get("image_processor") or checkpoint.json("preprocessor_config.json")
        self._tile = images["max_image_size"]["longest_edge"]
        self._longest = min(4096, images["size"]["longest_edge"]) if settings.tiling else self._tile
        self._filter = Image.Resampling(images.get("resample", Image.Resampling.LANCZOS))
        self._normalize = Normalizer(hardware, images["image_mean"], images["image_std"])
        self._chat = Chat(checkpoint, _IMAGE)

        self.cache_shape = self._decoder.cache_shape
        self.end_ids = checkpoint.end_ids()
        self.max_tokens: int = text["max_position_embeddings"]

    def prepare(self, picture: Image.Image, question: str) -> Prompt:
        pixels, rows, columns = self._cut(to_tensor(picture))
        tile = _IMAGE * self._tile_tokens
        layout = "".join(
            "".join(f"{_EDGE}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns))
            + ("\n" if row + 1 < rows else "\n\n")
            for row in range(rows)
        )
        return Prompt(self._chat.encode(f"{layout}{_EDGE}{_GLOBAL}{tile}{_EDGE}", question), pixels)

    def text(self, token_ids: list[int]) -> str:
        return self._chat.decode(token_ids)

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

    def encode_tiles(self, tiles: Tensor) -> Tensor:
        side, shuffle = self._tower.grid // self._shuffle, self._shuffle
        x = self._tower(self._normalize(tiles))
        # Each square of shuffle x shuffle patches becomes one token.
        x = x.view(len(tiles), side, shuffle, side, -1).transpose(2, 3)
        return self._connector(x.reshape(len(tiles) * side * side, -1))

    def prefill(self, prompts: list[Prompt], images: Tensor, attention: Attention) -> Tensor:
        integers = self._hardware.integers
        lengths = [len(prompt.token_ids) for prompt in prompts]
        tokens = integers([token for prompt in prompts for token in prompt.token_ids])
        x = self._decoder.embed(tokens).masked_scatter_((tokens == self._image_id)[:, None], images)
        positions = integers([position for length in lengths for position in range(length)])
        last = integers([end - 1 for end in itertools.accumulate(lengths)])
        return self._decoder(x, positions[:, None] * self._decoder.frequencies, attention, last)

    def decode(self, tokens: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        angles = positions[:, None] * self._decoder.frequencies
        return self._decoder(self._decoder.embed(tokens), angles, attention)

    def flops(self, prompt: Prompt, output_tokens: int) -> float:
        tile = self._tower.flops + 2 * self._connector.parameters * self._tile_tokens
        return len(prompt.pixels) * tile + self._decoder.flops(len(prompt.token_ids), output_tokens)
