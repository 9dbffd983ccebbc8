"""A program that embeds texts with the scoring model, and loads only its text tower.

Its argument is the model. It reads texts with NULs between them, and writes float32 vectors.
"""

import sys

import numpy as np

from caption_assets import plugins
from caption_assets.models.locate import PLUGIN_PREFIX


def embed(model: str, texts: list[str]) -> np.ndarray:
    if model.startswith(PLUGIN_PREFIX):
        scorer = plugins.load(plugins.CAPTIONERS, model.removeprefix(PLUGIN_PREFIX))
    else:
        from caption_assets.backends.scorer import SiglipScorer as scorer  # imports torch
        from caption_assets.engine.lanes import use_threads

        use_threads(1)  # beside a busy run, two wait for each other and take three times as long
    return np.asarray(scorer.embed_texts(model, texts), np.float32)


def main(model: str) -> None:
    sys.stdout.buffer.write(embed(model, sys.stdin.buffer.read().decode().split("\0")).tobytes())


if __name__ == "__main__":
    main(sys.argv[1])
