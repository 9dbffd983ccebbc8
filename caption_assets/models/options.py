"""Which engine runs a model, and which of a captioner's settings act on it. Imports no torch."""

from pathlib import Path

from caption_assets.config.schema import DEFAULT_PROMPT, CaptionerSettings
from caption_assets.errors import UsageError
from caption_assets.models.catalog import (
    ENDPOINT,
    FAMILIES,
    MOONDREAM,
    PRESETS,
    native_refusal,
    read_config,
)
from caption_assets.models.quantized import quant_method

_PARTICULAR = ("tiling", "pixel_budget", "mode", "max_crops")
_STEERING = ("start_with", "banned_words")
_LOCAL = ("dtype", "quantize", "repetition_penalty", "stop_loops", *_STEERING)
_FALLBACK = ("tiling", "pixel_budget")  # those of `_PARTICULAR` that transformers may apply
ONCE_FALLBACK = ("llava", "qwen3_vl")  # earlier releases ran them through transformers


class ScorerSettings(CaptionerSettings):
    """The scoring model, described as a captioner is."""


def choose_engine(folder: Path, settings: CaptionerSettings) -> str:
    """Refuses settings that the engine would not apply. Needs none of the weights."""
    config = read_config(folder)
    reason = native_refusal(config, folder)
    if not reason and quant_method(config):
        reason = "the native engine does not support quantised weights"
    if not reason and any(folder.glob("pytorch_model*")) and not any(folder.glob("*.safetensors")):
        reason = "the native engine reads only .safetensors files"
    if reason and settings.engine == "native":
        raise UsageError(f"Cannot load {folder}: {reason}. Run it with --engine transformers.")
    if not reason and settings.engine != "transformers":
        return "native"
    if (quantize := effective(settings, config["model_type"]).quantize) != "none":
        raise UsageError(
            f"quantize = {quantize} needs the native engine, and {folder} runs through "
            f"transformers, as {reason}. Give --quantize none."
        )
    return "transformers"


def effective(settings: CaptionerSettings, kind: str | None) -> CaptionerSettings:
    """With the options that a model of this type ignores at their defaults.

    Flags apply to all captioners, and must not redo the work of those that they mean nothing to.
    """
    if settings.schema is not None and settings.first_sentence:
        settings = settings.model_copy(update={"first_sentence": False})
    if kind is None:  # a plug-in may use any
        return settings
    has = FAMILIES[kind].options if kind in FAMILIES else _FALLBACK
    if _has_old_fingerprints(settings, kind):
        has = (*has, *_FALLBACK)
    ignored = [key for key in _PARTICULAR if key not in has]
    ignored.append("extra_body")
    if kind == MOONDREAM:  # its prompts have no turns
        ignored.append("system_prompt")
    if kind == ENDPOINT:
        ignored = [*_PARTICULAR, *_LOCAL]
    elif (
        kind not in FAMILIES
        or settings.engine == "transformers"
        or _int8_was_ignored(settings, kind)
    ):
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


def _has_old_fingerprints(settings: CaptionerSettings, kind: str | None) -> bool:
    """Whether a store may hold captions from before its family and presets were added."""
    return kind in ONCE_FALLBACK and settings.model.lower() not in PRESETS


def _int8_was_ignored(settings: CaptionerSettings, kind: str | None) -> bool:
    """To heed it now would change those captions' fingerprint, and have them all made again."""
    asked = (settings.quantize, settings.engine) == ("int8", "auto")
    return asked and _has_old_fingerprints(settings, kind)


def ignored_options(settings: CaptionerSettings, kind: str | None) -> list[str]:
    """A sentence for each option that is set and has no effect."""
    used = effective(settings, kind)
    sentences = []
    for key, value in settings:
        if key == "stop_loops":  # a new project sets it unasked
            continue
        if value != getattr(used, key) and value != CaptionerSettings.model_fields[key].default:
            why = "this model or engine does not have it"
            if key == "prompt":
                why = f"mode {used.mode} has its own; --mode prompt uses yours"
            elif key == "first_sentence":
                why = "an answer with a schema is kept whole"
            elif key in _STEERING:
                why = "only a local model's decoding can be steered; ask for it in the prompt"
            elif key == "quantize" and _int8_was_ignored(settings, kind):
                why = "for this model it needs --engine native"
            sentences.append(f"{settings.name} ignores the {key} setting: {why}.")
    if kind in FAMILIES and _has_old_fingerprints(settings, kind):
        sentences += [
            f"{settings.name} has no {key} setting in the native engine."
            for key in _FALLBACK
            if getattr(settings, key) and key not in FAMILIES[kind].options
        ]
    sentences += [
        f"{settings.name} is a plug-in: {key} acts only if it reads that."
        for key in ("system_prompt", *_STEERING)
        if kind is None and getattr(settings, key)
    ]
    if kind is None and not settings.image:
        sentences.append(f"{settings.name} is a plug-in: image = false acts only if it reads that.")
    return sentences
