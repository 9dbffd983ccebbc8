"""Picks the captioner for a model, importing only what that one needs."""

import pkgutil
from pathlib import Path
from typing import Any

from caption_assets import plugins
from caption_assets.backends.base import Captioner, Placement, Scorer
from caption_assets.backends.sanity import require_sanity
from caption_assets.config import schema
from caption_assets.models.catalog import FAMILIES, effective, model_type
from caption_assets.models.locate import PLUGIN_PREFIX

ENGINES = {
    "native": "caption_assets.backends.native:NativeCaptioner",
    "transformers": "caption_assets.backends.transformers_backend:TransformersCaptioner",
    "endpoint": "caption_assets.backends.endpoint:EndpointCaptioner",
}
_SCORER = "caption_assets.backends.scorer:SiglipScorer"


def load_captioner(
    model: str, settings: schema.CaptionerSettings, placement: Placement
) -> Captioner:
    """`model` is a local folder, `python:` and a plug-in, or the name that an endpoint knows."""
    if settings.endpoint:
        return pkgutil.resolve_name(ENGINES["endpoint"])(model, settings, placement)
    if model.startswith(PLUGIN_PREFIX):
        return _plug_in(model, settings, placement)
    kind, engine = model_type(Path(model)), settings.engine
    if engine == "auto":
        engine = "native" if kind in FAMILIES else "transformers"
    used = effective(settings, kind)
    captioner = pkgutil.resolve_name(ENGINES[engine])(model, used, placement)
    if settings.check:
        require_sanity(captioner, used, placement.warn)
    return captioner


def load_scorer(model: str, settings: schema.CaptionerSettings, placement: Placement) -> Scorer:
    if model.startswith(PLUGIN_PREFIX):
        return _plug_in(model, settings, placement)
    return pkgutil.resolve_name(_SCORER)(model, settings, placement)


def _plug_in(model: str, settings: schema.CaptionerSettings, placement: Placement) -> Any:
    name = model.removeprefix(PLUGIN_PREFIX)
    return plugins.load(plugins.CAPTIONERS, name)(name, settings, placement)
