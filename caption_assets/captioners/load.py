"""Picks the captioner for a model, importing only what that one needs."""

import pkgutil
from pathlib import Path

from caption_assets.captioners.base import Captioner, Placement
from caption_assets.config import schema
from caption_assets.errors import UsageError, describe
from caption_assets.models.catalog import FAMILIES, model_type
from caption_assets.models.locate import PLUGIN_PREFIX

ENGINES = {
    "native": "caption_assets.captioners.native:NativeCaptioner",
    "transformers": "caption_assets.captioners.reference:TransformersCaptioner",
}


def load_captioner(model: str, settings: schema.Captioner, placement: Placement) -> Captioner:
    """`model` is a local folder or `python:module:attribute`."""
    if model.startswith(PLUGIN_PREFIX):
        try:
            factory = pkgutil.resolve_name(model.removeprefix(PLUGIN_PREFIX))
        except (ImportError, AttributeError, ValueError) as error:
            raise UsageError(
                f"Cannot import the captioner {model} ({describe(error)}). "
                "Write it as python:module:attribute, and install its module."
            ) from None
    elif settings.engine == "auto":
        native = model_type(Path(model)) in FAMILIES
        factory = pkgutil.resolve_name(ENGINES["native" if native else "transformers"])
    else:
        factory = pkgutil.resolve_name(ENGINES[settings.engine])
    return factory(model, settings, placement)
