"""Runs a captioner in the test's own process."""

import random

import pytest
import torch

from caption_assets.backends.base import Placement, Request
from caption_assets.backends.load import load_captioner
from caption_assets.config.schema import CaptionerSettings
from caption_assets.engine.prefill import Prefiller
from caption_assets.models import pixels
from caption_assets.system.processes import compute_cores
from caption_assets_tests.support.pictures import encode, picture


def load(model, device="cpu", warn=pytest.fail, **settings):
    settings = {"dtype": "float32", "max_new_tokens": 16, "check": False, **settings}
    placement = Placement(device, threads=compute_cores(), warn=warn)
    return load_captioner(model, CaptionerSettings(name="test", model=model, **settings), placement)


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


def prompt_of(native, request):
    return native.model.prepare(pixels.decode(native.hardware, request.image), request.prompt)


def first_logits(native, requests):
    return logits_of(native, [prompt_of(native, request) for request in requests])


@torch.inference_mode()
def logits_of(native, prompts):
    """From one packed batch."""
    prefiller = Prefiller(native.model, native.hardware, 1)
    cache = prefiller.new_cache(len(prompts), max(len(prompt.token_ids) for prompt in prompts))
    return prefiller.read(prompts, prefiller.see(prompts, 10**6), cache, 0).float().cpu()


def plain_generate(reference, request, **options):
    """transformers' own loop on one image, with the checkpoint's defaults: tokens, first logits."""
    stock = reference.stock
    inputs = stock.inputs([request])
    out = stock.model.generate(
        **stock.arguments(inputs),
        max_new_tokens=16,
        eos_token_id=stock.end_ids,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    return tuple(out.sequences[0, inputs["input_ids"].shape[1] :].tolist()), out.logits[0][0]
