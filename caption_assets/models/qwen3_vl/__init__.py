"""Qwen3-VL, without its mixtures of experts, which have another model_type."""

from caption_assets.models.entry import (
    Entry,
    ModelConfig,
    Preset,
    other_activation,
    section,
    unsupported_in_decoder,
)


def _unsupported(config: ModelConfig) -> str | None:
    vision, text = section(config, "vision_config"), section(config, "text_config")
    return other_activation(vision, "gelu_pytorch_tanh") or unsupported_in_decoder(text)


FAMILY = Entry(
    ("qwen3_vl",),
    f"{__name__}.model:Qwen3VL",
    options=("pixel_budget",),
    presets={
        f"qwen3-vl-{size}b": Preset(f"Qwen/Qwen3-VL-{size}B-Instruct", "qwen3_vl", "Apache-2.0")
        for size in (2, 4, 8)
    },
    unsupported=_unsupported,
)
