"""What a family's `__init__.py` tells the catalog. Neither imports torch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

ModelConfig = Mapping[str, Any]  # a config.json, or a section of one


@dataclass(frozen=True)
class Preset:
    hub_id: str
    model_type: str
    licence: str
    notice: str | None = None  # shown when it is first used


@dataclass(frozen=True)
class Entry:
    model_types: tuple[str, ...]  # as config.json has them
    factory: str  # its `Family`, as module:name
    options: tuple[str, ...] = ()  # those of the keys that only some families have
    presets: Mapping[str, Preset] = field(default_factory=dict)
    # Names a feature of a config.json that the family lacks, if there is one.
    unsupported: Callable[[ModelConfig], str | None] = lambda _: None
    # The same for the other settings files in a model's folder, as far as they are there.
    unsupported_files: Callable[[Path], str | None] = lambda _: None
    sees_images: bool = True
    needs_images: bool = False  # its prompts always place a picture


def section(config: ModelConfig, name: str) -> ModelConfig:
    return config.get(name) or {}


def rope_settings(text: ModelConfig) -> dict[str, Any]:
    """In one shape, whichever release of transformers saved them."""
    rope = text.get("rope_parameters") or text.get("rope_scaling") or {}
    return {"rope_type": rope.get("type", "default"), "rope_theta": text.get("rope_theta"), **rope}


def unsupported_in_decoder(text: ModelConfig) -> str | None:
    """A feature that `LlamaDecoder` lacks."""
    rope = rope_settings(text)
    if rope["rope_type"] not in ("default", "mrope", "llama3"):
        return f"RoPE of type {rope['rope_type']}"
    if text.get("use_sliding_window") or "sliding_attention" in (text.get("layer_types") or ()):
        return "a sliding window"
    return other_activation(text, "silu")


def other_activation(config: ModelConfig, usual: str, key: str = "hidden_act") -> str | None:
    return None if config.get(key, usual) == usual else f"the activation {config[key]}"
