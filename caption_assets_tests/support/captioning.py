"""Runs a captioner in the test's own process."""

import random

from caption_assets.captioners.base import Placement, Request
from caption_assets.captioners.load import load_captioner
from caption_assets.config.schema import Captioner
from caption_assets.cores import compute_cores
from caption_assets_tests.support.pictures import encode, picture


def load(model, device="cpu", **settings):
    settings = {"dtype": "float32", "max_new_tokens": 16, **settings}
    placement = Placement(device, threads=compute_cores())
    return load_captioner(model, Captioner(name="test", model=model, **settings), placement)


def mixed_requests(count, seed=0, sides=(8, 150)):
    """Pictures of all shapes, with prompts of all lengths."""
    rng = random.Random(seed)
    return [
        Request(
            index,
            encode(picture(rng.randrange(10**6), (rng.randint(*sides), rng.randint(*sides)))),
            "Say what this is" + ", please" * rng.randrange(12),
            seed=rng.randrange(10**9),
        )
        for index in range(count)
    ]


def by_id(captioner, requests):
    results = list(captioner.caption(requests))
    assert sorted(result.id for result in results) == sorted(request.id for request in requests)
    return {result.id: result for result in results}
