"""Picks the captioner for a model, importing only what that one needs."""

import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

from caption_assets import plugins
from caption_assets.backends.base import Captioner, Placement, Scorer, SharedCaptioner
from caption_assets.backends.sanity import Answerer, require_sanity
from caption_assets.config import schema
from caption_assets.errors import Unsupported
from caption_assets.models.adapters import holds_unused_adapter
from caption_assets.models.catalog import model_type
from caption_assets.models.locate import PLUGIN_PREFIX
from caption_assets.models.options import ONCE_FALLBACK, choose_engine, effective

ENGINES = {
    "native": "caption_assets.backends.native:NativeCaptioner",
    "transformers": "caption_assets.backends.fallback.captioner:TransformersCaptioner",
    "endpoint": "caption_assets.backends.endpoint:EndpointCaptioner",
}
_SCORER = "caption_assets.backends.scorer:SiglipScorer"


def load_captioner(
    model: str, settings: schema.CaptionerSettings, placement: Placement
) -> Captioner:
    """`model` is a local folder, `python:` and a plug-in, or the name that an endpoint knows."""
    captioner = load_model(model, settings, placement)
    require_ready(captioner, model, settings, placement.warn)
    return captioner


def load_model(model: str, settings: schema.CaptionerSettings, placement: Placement) -> Captioner:
    """Unchecked. Call `require_ready` for each captioner that is to use it."""
    if settings.endpoint:
        return pkgutil.resolve_name(ENGINES["endpoint"])(model, settings, placement)
    if model.startswith(PLUGIN_PREFIX):
        return _plug_in(model, settings, placement)
    if holds_unused_adapter(Path(model)):
        placement.warn("It is a whole model, so the adapter among its files is left out.")
    kind = model_type(Path(model))
    used = effective(settings, kind)
    if choose_engine(Path(model), settings) == "native":
        try:
            return pkgutil.resolve_name(ENGINES["native"])(model, used, placement)
        except Unsupported as error:
            if kind not in ONCE_FALLBACK or (used.engine, used.quantize) != ("auto", "none"):
                raise
            placement.warn(f"{str(error).rpartition('. ')[0]}. It runs through transformers.")
    return pkgutil.resolve_name(ENGINES["transformers"])(model, used, placement)


def require_ready(
    loaded: Any, model: str, settings: schema.CaptionerSettings, warn: Callable[[str], None]
) -> None:
    """Raises `UsageError` if a local model cannot follow these settings, or fails its check."""
    if settings.endpoint or model.startswith(PLUGIN_PREFIX):
        return
    used = effective(settings, model_type(Path(model)))
    if isinstance(loaded, SharedCaptioner):
        loaded.require_settings(used)
    if settings.check:
        require_sanity(cast(Answerer, loaded), used, warn)


def load_scorer(model: str, settings: schema.CaptionerSettings, placement: Placement) -> Scorer:
    if model.startswith(PLUGIN_PREFIX):
        return _plug_in(model, settings, placement)
    return pkgutil.resolve_name(_SCORER)(model, settings, placement)


def _plug_in(model: str, settings: schema.CaptionerSettings, placement: Placement) -> Any:
    name = model.removeprefix(PLUGIN_PREFIX)
    return plugins.load(plugins.CAPTIONERS, name)(name, settings, placement)
