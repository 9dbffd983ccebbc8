"""The models known by name, and the families that the native engine runs. Imports no torch."""

import json
import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from caption_assets.errors import UsageError

if TYPE_CHECKING:
    from caption_assets.models.family import Family

PRESETS = {
    "smolvlm2-256m": "HuggingFaceTB/SmolVLM2-256M-Video-Instruct",
    "smolvlm2-500m": "HuggingFaceTB/SmolVLM2-500M-Video-Instruct",
    "smolvlm2-2.2b": "HuggingFaceTB/SmolVLM2-2.2B-Instruct",
    "qwen2.5-vl-3b": "Qwen/Qwen2.5-VL-3B-Instruct",
}
# By the `model_type` in config.json.
FAMILIES = {
    "smolvlm": "caption_assets.models.smolvlm:SmolVLM",
}


def model_type(folder: Path) -> str:
    try:
        return str(json.loads((folder / "config.json").read_bytes())["model_type"])
    except (OSError, ValueError, KeyError, TypeError):
        raise UsageError(
            f"{folder} is not a model: it needs a config.json that gives a model_type."
        ) from None


def family(folder: Path) -> Callable[..., "Family"]:
    """The native implementation of the model in a folder."""
    kind = model_type(folder)
    if kind not in FAMILIES:
        raise UsageError(
            f"The native engine runs {', '.join(FAMILIES)} models, and {folder} is {kind}. "
            "Run it with --engine transformers."
        )
    return pkgutil.resolve_name(FAMILIES[kind])
