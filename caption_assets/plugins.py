"""Finds the captioners, sources and steps that other packages add by entry point."""

import functools
import pkgutil
from importlib import metadata
from typing import Any

from caption_assets.errors import UsageError, describe

CAPTIONERS = "caption_assets.captioners"
SOURCES = "caption_assets.sources"
STEPS = "caption_assets.steps"


@functools.cache
def installed(group: str) -> dict[str, metadata.EntryPoint]:
    return {point.name: point for point in metadata.entry_points(group=group)}


def load(group: str, name: str) -> Any:
    """`name` is an entry point's, or `module:attribute`."""
    try:
        point = installed(group).get(name)
        return point.load() if point else pkgutil.resolve_name(name)
    except Exception as error:  # importing runs someone else's code
        raise UsageError(
            f"Cannot import the plug-in {name} ({describe(error)}). "
            "Install its package beside caption-assets, on every machine that runs it."
        ) from None
