"""Qwen2.5-VL."""

from caption_assets.models.entry import (
    Entry,
    ModelConfig,
    Preset,
    other_activation,
    section,
    unsupported_in_decoder,
)


def _unsupported(config: ModelConfig) -> str | None:
    text = {**config, **section(config, "text_config")}
    vision = section(config, "vision_config")
    return other_activation(vision, "silu") or unsupported_in_decoder(text)


FAMILY = Entry(
    ("qwen2_5_vl",),
    f"{__name__}.model:Qwen",
    options=("pixel_budget",),
    presets={
        "qwen2.5-vl-3b": Preset(
            "Qwen/Qwen2.5-VL-3B-Instruct",
            "qwen2_5_vl",
            "Qwen Research, non-commercial",
            "Qwen2.5-VL-3B is under the Qwen Research licence, which allows only non-commercial "
            "use.",
        )
    },
    unsupported=_unsupported,
)
