"""The pictures that a benchmark runs on."""

import random
from pathlib import Path

import numpy as np
from PIL import Image

from caption_assets.bench.marks import marked
from caption_assets.steps.scan.sample import draw, prompt_values
from caption_assets.steps.workspace import Workspace

Sample = list[tuple[str, dict[str, str | None]]]  # a resized file, and the values for its prompt


def draw_sample(workspace: Workspace, count: int, folder: Path) -> Sample:
    """Seeded, across the sources, and resized as a run would. Fewer images are repeated."""
    sample: Sample = []
    for index, (_, member, row) in enumerate(draw(workspace, count)):
        (file := folder / f"{index}.jpg").write_bytes(row["image"]["bytes"])
        sample.append((str(file), prompt_values(member)))
    random.Random(0).shuffle(sample)
    distinct, quality = len(sample), workspace.config.resize.quality
    for index in range(len(sample), count):
        original, values = sample[index % distinct]
        file = folder / f"{index}.jpg"
        file.write_bytes(marked(Path(original).read_bytes(), index, quality))
        sample.append((str(file), values))
    return sample


def write_noise(folder: Path, side: int, count: int = 32) -> None:
    """Blurred noise, which costs about as much to decode as a photo."""
    for seed in range(count):
        blocks = np.random.default_rng(seed).integers(0, 256, (64, 64, 3), dtype=np.uint8)
        Image.fromarray(blocks).resize((side, side)).save(folder / f"{seed}.jpg")
