"""The images that every contender gets."""

import itertools
import random
from pathlib import Path

import numpy as np
from PIL import Image

from caption_assets import images
from caption_assets.errors import UsageError
from caption_assets.sources.base import Findings
from caption_assets.stages.recipe import Recipe
from caption_assets.stages.resize_pool import resize_all

Sample = list[tuple[str, dict[str, str | None]]]  # a resized file, and the values for its prompt


def draw_sample(recipe: Recipe, count: int, folder: Path) -> Sample:
    """Seeded, across the sources, and resized as a run would. Fewer images are repeated."""
    found = [(name, m) for name in recipe.sources for m in recipe.open(name).scan(Findings())]
    order = [index for index, (_, member) in enumerate(found) if not member.error]
    random.Random(0).shuffle(order)
    sample: Sample = []
    while order and (wanted := count - len(sample)):
        # In the source's own order, which is the only fast one for a container.
        chosen, order = [found[index] for index in sorted(order[:wanted])], order[wanted:]
        for name, group in itertools.groupby(chosen, lambda item: item[0]):
            members, names = [member for _, member in group], recipe.labels[name]
            reads = recipe.open(name).read((m.locator, m.signature) for m in members)
            rows = resize_all(reads, len(members), recipe.config.resize)
            for member, row in zip(members, rows, strict=True):
                if row["status"] == "ok":
                    file = folder / f"{len(sample)}.jpg"
                    file.write_bytes(row["image"]["bytes"])
                    label = member.label and names.get(member.label, member.label)
                    values = {"source_text": member.source_text, "metadata": member.metadata}
                    sample.append((str(file), {"label": label, **values}))
    random.Random(0).shuffle(sample)
    if not (distinct := len(sample)):
        raise UsageError("There is no readable image to time. Give a folder of photos.")
    for index in range(len(sample), count):
        # Each repeat gets a mark of its own, or a server would answer it from its caches.
        original, values = sample[index % distinct]
        picture = images.decode(Path(original).read_bytes())
        picture.paste(Image.frombytes("L", (8, 8), random.Random(index).randbytes(64)))
        picture.save(folder / f"{index}.jpg", quality=recipe.config.resize.quality)
        sample.append((str(folder / f"{index}.jpg"), values))
    return sample


def write_noise(folder: Path, count: int = 32, side: int = 256) -> None:
    """Blurred noise, which costs about as much to decode as a photo."""
    for seed in range(count):
        blocks = np.random.default_rng(seed).integers(0, 256, (64, 64, 3), dtype=np.uint8)
        Image.fromarray(blocks).resize((side, side)).save(folder / f"{seed}.jpg")
