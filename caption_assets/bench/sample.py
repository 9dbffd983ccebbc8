"""The images that every contender gets."""

import random
from collections import Counter
from pathlib import Path

import numpy as np
from PIL import Image

from caption_assets.errors import UsageError
from caption_assets.sources.detect import open_source
from caption_assets.stages.recipe import Recipe
from caption_assets.stages.resize import resize_member

Sample = list[tuple[str, dict[str, str | None]]]  # a resized file, and the values for its prompt


def draw_sample(recipe: Recipe, count: int, folder: Path) -> Sample:
    """Seeded, across the sources, and resized as a run would. Fewer images are repeated."""
    members = [
        (source, recipe.labels[name], member)
        for name, settings in recipe.sources.items()
        for source in [open_source(recipe.project, settings)]
        for member in source.scan(Counter())
    ]
    random.Random(0).shuffle(members)
    sample: Sample = []
    for source, names, member in members:
        row = resize_member(source, recipe.config.resize, member.locator)
        if row["status"] == "ok":
            file = folder / f"{len(sample)}.jpg"
            file.write_bytes(row["image"]["bytes"])
            label = member.label and names.get(member.label, member.label)
            values = {"source_text": member.source_text, "metadata": member.metadata}
            sample.append((str(file), {"label": label, **values}))
        if len(sample) == count:
            break
    if not sample:
        raise UsageError("There is no readable image to time. Give a folder of photos.")
    return [sample[index % len(sample)] for index in range(count)]


def write_noise(folder: Path, count: int = 32, side: int = 256) -> None:
    """Blurred noise, which costs about as much to decode as a photo."""
    for seed in range(count):
        blocks = np.random.default_rng(seed).integers(0, 256, (64, 64, 3), dtype=np.uint8)
        Image.fromarray(blocks).resize((side, side)).save(folder / f"{seed}.jpg")
