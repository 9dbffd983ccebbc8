"""The models known by name, and the families that the native engine runs. Imports no torch."""

import json
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from caption_assets.errors import UsageError
from caption_assets.models.moondream import release as moondream_release

if TYPE_CHECKING:
    from caption_assets.models.family import Family

MOONDREAM = "moondream1"  # as Moondream2's config.json has it
ENDPOINT = "endpoint"  # stands for the model_type of a served model


@dataclass(frozen=True)
class Preset:
    hub_id: str
    model_type: str
    licence: str
    notice: str | None = None  # shown when it is first used


PRESETS = {
    "smolvlm2-256m": Preset("HuggingFaceTB/SmolVLM2-256M-Video-Instruct", "smolvlm", "Apache-2.0"),
    "smolvlm2-500m": Preset("HuggingFaceTB/SmolVLM2-500M-Video-Instruct", "smolvlm", "Apache-2.0"),
    "smolvlm2-2.2b": Preset("HuggingFaceTB/SmolVLM2-2.2B-Instruct", "smolvlm", "Apache-2.0"),
    "qwen2.5-vl-3b": Preset(
        "Qwen/Qwen2.5-VL-3B-Instruct",
        "qwen2_5_vl",
        "Qwen Research, non-commercial",
        "Qwen2.5-VL-3B is under the Qwen Research licence, which allows only non-commercial use.",
    ),
    "moondream2": Preset(moondream_release.REPOSITORY, MOONDREAM, "Apache-2.0"),
}


def preset_of(hub_id: str) -> Preset | None:
    return next((each for each in PRESETS.values() if each.hub_id.lower() == hub_id.lower()), None)


@dataclass(frozen=True)
class Entry:
    factory: str
    options: tuple[str, ...]  # those of the keys that only some families have


# By the `model_type` in config.json.
FAMILIES = {
    "smolvlm": Entry("caption_assets.models.smolvlm.model:SmolVLM", ("tiling",)),
    "qwen2_5_vl": Entry("caption_assets.models.qwen2_5_vl.model:Qwen", ("pixel_budget",)),
    MOONDREAM: Entry("caption_assets.models.moondream.model:Moondream", ("mode", "max_crops")),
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
            f"The native engine runs SmolVLM2, Qwen2.5-VL and Moondream2, and {folder} is {kind}. "
            "Run it with --engine transformers."
        )
    return pkgutil.resolve_name(FAMILIES[kind].factory)
