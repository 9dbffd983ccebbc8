"""Runs a captioner in the test's own process."""

import dataclasses
import random

import pytest
import torch

from caption_assets.backends.base import Placement, Request
from caption_assets.backends.load import load_captioner
from caption_assets.config.schema import CaptionerSettings
from caption_assets.engine.block_manager import BlockManager
from caption_assets.engine.model_runner import ModelRunner
from caption_assets.engine.sampling import SamplingParams
from caption_assets.engine.sequence import BLOCK_SIZE, Sequence
from caption_assets.engine.stats import Stats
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
    return native._prompt(request.image, request.prompt, request.settings or native._settings)


def first_logits(native, requests):
    return logits_of(native, [prompt_of(native, request) for request in requests])


@torch.inference_mode()
def logits_of(native, prompts):
    """From one packed batch."""
    runner = ModelRunner(native.model, native.kernels, 1, Stats())
    batch = [Sequence(0, prompt, SamplingParams(1, frozenset())) for prompt in prompts]
    blocks = BlockManager(sum(s.length // BLOCK_SIZE + 1 for s in batch), BLOCK_SIZE)
    runner.allocate_cache(blocks.blocks, len(batch))
    for sequence in batch:
        blocks.grow(sequence.block_table, sequence.length)
    runner.encode_images(batch, 10**6)
    return runner.prefill(batch).float().cpu()


def limit(native, **budget):
    native.engine.budget = dataclasses.replace(native.engine.budget, **budget)
    return native


def plain_generate(reference, request, **options):
    """transformers' own loop on one image, with the checkpoint's defaults: tokens, first logits."""
    wrapper = reference.wrapper
    inputs = reference.inputs([request])
    out = wrapper.model.generate(
        **wrapper.arguments(inputs),
        max_new_tokens=16,
        eos_token_id=wrapper.end_ids,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    return tuple(out.sequences[0, inputs["input_ids"].shape[1] :].tolist()), out.logits[0][0]
