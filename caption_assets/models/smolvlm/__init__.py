"""SmolVLM2."""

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
    if text.get("model_type", "llama") != "llama":
        return f"a {text['model_type']} decoder"
    return other_activation(vision, "gelu_pytorch_tanh") or unsupported_in_decoder(text)


def _preset(name: str) -> Preset:
    return Preset(f"HuggingFaceTB/SmolVLM2-{name}-Instruct", "smolvlm", "Apache-2.0")


FAMILY = Entry(
    ("smolvlm",),
    f"{__name__}.model:SmolVLM",
    options=("tiling",),
    presets={
        "smolvlm2-256m": _preset("256M-Video"),
        "smolvlm2-500m": _preset("500M-Video"),
        "smolvlm2-2.2b": _preset("2.2B"),
    },
    unsupported=_unsupported,
)
