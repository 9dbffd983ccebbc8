"""JoyCaption, and any other LLaVA that is made of a SigLIP tower and a Llama decoder."""

import contextlib
import json
from pathlib import Path

from caption_assets.models.entry import (
    Entry,
    ModelConfig,
    Preset,
    other_activation,
    section,
    unsupported_in_decoder,
)


def tower_layers(config: ModelConfig) -> int:
    """How many blocks come before the features. Hidden state 0 is the embedding."""
    layer = config.get("vision_feature_layer", -2)
    depth = section(config, "vision_config").get("num_hidden_layers", 12)
    return layer if layer >= 0 else depth + 1 + layer


def _unsupported(config: ModelConfig) -> str | None:
    vision, text = section(config, "vision_config"), section(config, "text_config")
    # SigLIP2 has this type too, but for its NaFlex models, which take any resolution.
    if (tower := vision.get("model_type", "clip_vision_model")) != "siglip_vision_model":
        return f"a {tower} tower"
    if (decoder := text.get("model_type", "llama")) != "llama":
        return f"a {decoder} decoder"
    layer = config.get("vision_feature_layer", -2)
    if not isinstance(layer, int) or tower_layers(config) < 1:
        return f"the vision_feature_layer {layer}"
    return (
        other_activation(vision, "gelu_pytorch_tanh")
        or other_activation(config, "gelu", "projector_hidden_act")
        or unsupported_in_decoder(text)
    )


def _unsupported_files(folder: Path) -> str | None:
    if not (folder / "tokenizer.json").exists() and (folder / "tokenizer.model").exists():
        return "a tokenizer without a tokenizer.json"
    images: ModelConfig = {}
    for name in ("preprocessor_config.json", "processor_config.json"):
        with contextlib.suppress(OSError, ValueError):  # loading names a damaged one
            saved = json.loads((folder / name).read_bytes())
            images = saved if name.startswith("pre") else saved.get("image_processor") or images
    size = images.get("size")
    crops = images.get("do_center_crop") and images.get("crop_size") != size
    squeezes = size is None or (isinstance(size, dict) and size.get("height"))
    if crops or images.get("do_pad") or not squeezes:
        return "an image processor that crops or pads"
    return None


FAMILY = Entry(
    ("llava",),
    f"{__name__}.model:JoyCaption",
    presets={
        "joycaption": Preset(
            "fancyfeast/llama-joycaption-beta-one-hf-llava",
            "llava",
            "Llama 3.1 Community, as its decoder is Llama 3.1",
        )
    },
    unsupported=_unsupported,
    unsupported_files=_unsupported_files,
    needs_images=True,
)
