"""Moondream2."""

from caption_assets.models.entry import Entry, Preset
from caption_assets.models.moondream.release import REPOSITORY

FAMILY = Entry(
    ("moondream1",),  # so Moondream2's config.json has it
    f"{__name__}.model:Moondream",
    options=("mode", "max_crops"),
    presets={"moondream2": Preset(REPOSITORY, "moondream1", "Apache-2.0")},
    needs_images=True,
)
