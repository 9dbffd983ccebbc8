"""The models known by name, and the families that the native engine runs. Imports no torch."""

import json
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from caption_assets.config.schema import DEFAULT_PROMPT, CaptionerSettings
from caption_assets.errors import UsageError
from caption_assets.models import moondream_release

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
    options: tuple[str, ...]  # those of `_PARTICULAR` that it has


# By the `model_type` in config.json.
FAMILIES = {
    "smolvlm": Entry("caption_assets.models.smolvlm:SmolVLM", ("tiling",)),
    "qwen2_5_vl": Entry("caption_assets.models.qwen:Qwen", ("pixel_budget",)),
    MOONDREAM: Entry("caption_assets.models.moondream:Moondream", ("mode", "max_crops")),
}
_PARTICULAR = ("tiling", "pixel_budget", "mode", "max_crops")
_LOCAL = ("dtype", "quantize", "repetition_penalty")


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


def effective(settings: CaptionerSettings, kind: str | None) -> CaptionerSettings:
    """With the options that a model of this type ignores at their defaults.

    Flags apply to all captioners, and must not redo the work of those that they mean nothing to.
    """
    if kind is None:  # a plug-in may use any
        return settings
    has = FAMILIES[kind].options if kind in FAMILIES else ("tiling", "pixel_budget")
    ignored = [key for key in _PARTICULAR if key not in has]
    ignored.append("extra_body")
    if kind == MOONDREAM:  # its prompts have no turns
        ignored.append("system_prompt")
    if kind == ENDPOINT:
        ignored = [*_PARTICULAR, *_LOCAL]
    elif kind not in FAMILIES or settings.engine == "transformers":
        ignored.append("quantize")
    update = {key: CaptionerSettings.model_fields[key].default for key in ignored}
    if kind == MOONDREAM:
        mode = settings.mode
        if mode == "auto":
            mode = "short" if settings.prompt == DEFAULT_PROMPT else "prompt"
        update["mode"] = mode
        if mode != "prompt":
            update["prompt"] = f"({mode} caption mode)"  # frozen: fingerprints hash it
    return settings.model_copy(update=update)


def ignored_options(settings: CaptionerSettings, kind: str | None) -> list[str]:
    """A sentence for each option that is set and has no effect."""
    used = effective(settings, kind)
    sentences = []
    for key, value in settings:
        if value != getattr(used, key) and value != CaptionerSettings.model_fields[key].default:
            why = "this model or engine does not have it"
            if key == "prompt":
                why = f"mode {used.mode} has its own; --mode prompt uses yours"
            sentences.append(f"{settings.name} ignores the {key} setting: {why}.")
    if kind is None and settings.system_prompt:
        sentences.append(f"{settings.name} is a plug-in: system_prompt acts only if it reads that.")
    return sentences
