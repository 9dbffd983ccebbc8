"""The models known by name, and the families that the native engine runs. Imports no torch."""

import importlib
import json
import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from caption_assets.errors import UsageError
from caption_assets.models.entry import Entry, ModelConfig, Preset

if TYPE_CHECKING:
    from caption_assets.models.family import Family

# Each is a folder here, whose `FAMILY` describes it.
_FOLDERS = (
    "smolvlm",
    "qwen2_5_vl",
    "moondream",
    "qwen3_vl",
    "joycaption",
    "text_only",
)
_ENTRIES: list[Entry] = [importlib.import_module(f"{__package__}.{n}").FAMILY for n in _FOLDERS]
FAMILIES = {kind: entry for entry in _ENTRIES for kind in entry.model_types}
PRESETS = {name: preset for entry in _ENTRIES for name, preset in entry.presets.items()}

MOONDREAM = PRESETS["moondream2"].model_type
ENDPOINT = "endpoint"  # stands for the model_type of a served model


def preset_of(hub_id: str) -> Preset | None:
    return next((each for each in PRESETS.values() if each.hub_id.lower() == hub_id.lower()), None)


def read_config(folder: Path) -> dict[str, Any]:
    """Its config.json, which has a model_type."""
    try:
        config = json.loads((folder / "config.json").read_bytes())
        return config | {"model_type": str(config["model_type"])}
    except (OSError, ValueError, KeyError, TypeError):
        raise UsageError(
            f"{folder} is not a model: it needs a config.json that gives a model_type."
        ) from None


def model_type(folder: Path) -> str:
    return read_config(folder)["model_type"]


def read_chat_template(folder: Path) -> str:
    if (file := folder / "chat_template.jinja").exists():
        return file.read_text(encoding="utf-8")
    for name in ("chat_template.json", "processor_config.json", "tokenizer_config.json"):
        try:
            template = json.loads((folder / name).read_bytes()).get("chat_template")
        except FileNotFoundError:
            continue
        except ValueError:
            raise UsageError(f"{folder / name} is damaged. Download or save it again.") from None
        if isinstance(template, list):  # several, by name
            template = {each["name"]: each["template"] for each in template}.get("default")
        if template:
            return template
    raise UsageError(
        f"The model in {folder} has no chat template. If it is a base model, choose its "
        "instruction-tuned version. Otherwise download or save it again."
    )


def native_refusal(config: ModelConfig, folder: Path | None = None) -> str | None:
    """Why the native engine cannot run the model of this config.json, or None if it can.

    A clause, such as "the native engine does not support quantised weights". With the
    model's `folder`, which need not hold its weights, its processor is judged too.
    """
    kind = config.get("model_type")
    if kind not in FAMILIES:
        feature: str | None = f"the model type {kind}"
    elif config.get("quantization_config"):
        feature = "quantised weights"
    else:
        entry = FAMILIES[kind]
        feature = entry.unsupported(config) or (entry.unsupported_files(folder) if folder else None)
    return feature and f"the native engine does not support {feature}"


def family(folder: Path) -> Callable[..., "Family"]:
    """The native implementation of the model in a folder."""
    config = read_config(folder)
    if reason := native_refusal(config, folder):
        raise UsageError(f"Cannot load {folder}: {reason}. Run it with --engine transformers.")
    return pkgutil.resolve_name(FAMILIES[config["model_type"]].factory)
