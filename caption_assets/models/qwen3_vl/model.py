"""Qwen3-VL: Qwen2.5-VL's processor and prompt layout, around a new tower and a Qwen3 decoder."""

from caption_assets.config.schema import CaptionerSettings
from caption_assets.engine.kernels.config import KernelConfig
from caption_assets.models.checkpoint import Checkpoint
from caption_assets.models.entry import rope_settings, section
from caption_assets.models.layers import Weights
from caption_assets.models.llama import QWEN3_DEFAULTS, LlamaDecoder
from caption_assets.models.pixels import Normalizer
from caption_assets.models.qwen2_5_vl.model import QwenVL
from caption_assets.models.qwen3_vl.tower import Qwen3Tower

# A saved config leaves out the values that equal its class's defaults.
_VISION_DEFAULTS = {
    "depth": 27,
    "hidden_size": 1152,
    "num_heads": 16,
    "patch_size": 16,
    "spatial_merge_size": 2,
    "deepstack_visual_indexes": [8, 16, 24],
}
_TEXT_DEFAULTS = QWEN3_DEFAULTS | {"max_position_embeddings": 128_000, "rope_theta": 500_000.0}


class Qwen3VL(QwenVL):
    def __init__(
        self, checkpoint: Checkpoint, kernels: KernelConfig, settings: CaptionerSettings
    ) -> None:
        config = checkpoint.json("config.json")
        text = {**_TEXT_DEFAULTS, **section(config, "text_config")}
        vision = {**_VISION_DEFAULTS, **section(config, "vision_config")}
        weights, images = Weights(checkpoint, kernels), checkpoint.image_settings()
        normalize = Normalizer(kernels, images["image_mean"], images["image_std"])
        sections = rope_settings(text).get("mrope_section", [24, 20, 20])
        axes = _interleave(sections, text["head_dim"] // 2)
        super().__init__(
            checkpoint,
            settings,
            Qwen3Tower(weights / "model.visual", vision, normalize),
            LlamaDecoder(weights, "model.language_model", text, axes=axes, qk_norm=True),
        )


def _interleave(sections: list[int], frequencies: int) -> list[int]:
    """Time, row and column take turns. Time also gets what is left when the others have theirs."""
    return [n % 3 if n // 3 < sections[n % 3] else 0 for n in range(frequencies)]
