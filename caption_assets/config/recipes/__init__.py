"""The recipes: commented blocks for `captions.toml`, each in a file of this folder."""

import difflib
from importlib import resources

import tomlkit

from caption_assets.errors import UsageError

NAMES = ("text-to-image", "lora", "alt-text")
NEEDS_TRIGGER = "lora"


def read_recipe(name: str) -> tomlkit.TOMLDocument:
    """Its captioners that see the picture name a model that the caller replaces."""
    if name not in NAMES:
        close = difflib.get_close_matches(name.lower(), NAMES, n=1)
        hint = f"Did you mean {close[0]}? " if close else ""
        raise UsageError(f"There is no recipe {name!r}. {hint}They are {', '.join(NAMES)}.")
    return tomlkit.parse(resources.files(__name__).joinpath(f"{name}.toml").read_text("utf-8"))
