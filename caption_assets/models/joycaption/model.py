"""JoyCaption: an inner layer of a SigLIP tower, a two-layer projector, and a Llama decoder."""

from typing import Any

import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from caption_assets.config.schema import CaptionerSettings
from caption_assets.engine.kernels.config import KernelConfig
from caption_assets.engine.model import Footprint, Picture, Prompt
from caption_assets.models.chat import Chat
from caption_assets.models.checkpoint import Checkpoint
from caption_assets.models.entry import section
from caption_assets.models.family import OLD_BUFFERS, plain_prompt
from caption_assets.models.joycaption import tower_layers
from caption_assets.models.layers import Weights
from caption_assets.models.llama import LLAMA_DEFAULTS, LlamaDecoder
from caption_assets.models.pixels import Normalizer, resample
from caption_assets.models.siglip import Names, SiglipTower

# A saved config leaves out the values that equal its class's defaults.
_VISION_DEFAULTS = {
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "patch_size": 16,
    "layer_norm_eps": 1e-6,
}
_IMAGE_DEFAULTS: dict[str, Any] = {
    "size": {"height": 224, "width": 224},
    "resample": Image.Resampling.BICUBIC,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}


class JoyCaption:
    banned_ids: frozenset[int] = frozenset()

    def __init__(
        self, checkpoint: Checkpoint, kernels: KernelConfig, settings: CaptionerSettings
    ) -> None:
        config = checkpoint.json("config.json")
        vision = {**_VISION_DEFAULTS, **section(config, "vision_config")}
        images = _IMAGE_DEFAULTS | checkpoint.image_settings()
        self._size: tuple[int, int] = (images["size"]["height"], images["size"]["width"])
        self._filter = Image.Resampling(images["resample"])
        self._normalize = Normalizer(kernels, images["image_mean"], images["image_std"])
        self._chat = Chat(checkpoint, config.get("image_token_index", 32000))
        self.tokenizer = self._chat.tokenizer

        # The published names have no `model.` in front; transformers can also save its own.
        root = Weights(checkpoint, kernels)
        nested = "model.multi_modal_projector.linear_1.weight" in root
        weights = root / "model" if nested else root
        names, tower = Names(last_norm=None), weights / "vision_tower"
        layers = tower_layers(config)
        self.patch_size: int = vision["patch_size"]
        self._tower = SiglipTower(
            tower if names.positions in tower else tower / "vision_model",
            names,
            patch=self.patch_size,
            layers=layers,
            heads=vision["num_attention_heads"],
            eps=vision["layer_norm_eps"],
        )
        # "default" drops CLIP's class token, and so SigLIP's first patch.
        self._skipped = int(config.get("vision_feature_select_strategy", "default") == "default")
        self._tokens = self._tower.grid**2 - self._skipped
        self._up, self._down = (
            weights.linear(f"multi_modal_projector.linear_{n}", exact=True) for n in (1, 2)
        )
        text = {**LLAMA_DEFAULTS, **section(config, "text_config")}
        if nested:
            self.decoder = LlamaDecoder(root, "model.language_model", text)
        else:
            self.decoder = LlamaDecoder(root / "language_model", "model", text)

        later = [rf"encoder\.layers\.{n}" for n in range(layers, vision["num_hidden_layers"])]
        after_features = "|".join([*later, "post_layernorm", "head"])
        self.unused_tensors: tuple[str, ...] = (
            *OLD_BUFFERS,
            rf"vision_tower\.(vision_model\.)?({after_features})\.",
        )
        per_patch = max(self._tower.footprint, 3 * self._up.outputs)
        self.footprint = Footprint(per_patch, self.decoder.footprint, self.decoder.vocabulary)
        self.end_ids = checkpoint.end_ids()
        self.max_tokens = self.decoder.max_tokens

    def preprocess(self, pixels: Tensor) -> Picture:
        return Picture(resample(pixels, *self._size, self._filter)[None])

    def lay_out(
        self, picture: Picture | None, question: str, settings: CaptionerSettings
    ) -> Prompt:
        image = self._chat.image_token * self._tokens if picture else None
        ids = self._chat.encode(image, question, settings.system_prompt)
        return plain_prompt(ids, self._chat.image_id, picture)

    def text(self, token_ids: list[int]) -> str:
        return self._chat.decode(token_ids)

    def encode(self, tiles: list[Tensor]) -> list[Tensor]:
        x = self._down(F.gelu(self._up(self._tower(self._normalize(tiles)))))
        return list(x[:, self._skipped :])

    def join(self, picture: Picture, features: list[Tensor]) -> Tensor:
        return features[0]

    def vision_flops(self, picture: Picture) -> float:
        return self._tower.flops + 2 * (self._up.parameters + self._down.parameters) * self._tokens
