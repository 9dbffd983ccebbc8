"""Which of a captioner's settings act on a model of a given type. Imports no torch."""

from caption_assets.config.schema import DEFAULT_PROMPT, CaptionerSettings
from caption_assets.models.catalog import ENDPOINT, FAMILIES, MOONDREAM

_PARTICULAR = ("tiling", "pixel_budget", "mode", "max_crops")
_LOCAL = ("dtype", "quantize", "repetition_penalty", "stop_loops")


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
