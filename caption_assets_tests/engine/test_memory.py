"""Sizing from free memory, and going on when it runs out."""

import dataclasses
import random
import shutil

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from caption_assets.engine import generate, lookahead, memory
from caption_assets.engine.budget import choose_budget
from caption_assets.engine.kernels.config import KernelConfig
from caption_assets.engine.kv_cache import CacheShape
from caption_assets.engine.model import Footprint
from caption_assets.engine.model_runner import ModelRunner
from caption_assets.engine.sequence import BLOCK_SIZE
from caption_assets.errors import Unavailable, UsageError
from caption_assets_tests.support import checkpoints
from caption_assets_tests.support.captioning import by_id, limit, load, mixed_requests

GPU = KernelConfig(torch.device("cuda"), torch.bfloat16)
SMOLVLM_2B = Footprint(per_patch=15_520, per_token=57_344, vocabulary=49_280)
CACHE = CacheShape(24, 32, 64)
BLOCK_BYTES = BLOCK_SIZE * CACHE.bytes_per_token(GPU.dtype)
REQUESTS = mixed_requests(16)


def failing(patch, owner, name, when):
    real = getattr(owner, name)

    def call(*arguments, **options):
        if when(*arguments, **options):
            raise torch.OutOfMemoryError("CUDA out of memory")
        return real(*arguments, **options)

    patch.setattr(owner, name, call)


@given(free=st.integers(100 << 20, 150 << 30), slots=st.none() | st.integers(1, 5000))
def test_the_budgets_fit_together(free, slots):
    budget = choose_budget(GPU, SMOLVLM_2B, CACHE, free, slots)
    activations = 2 * max(budget.prefill_tokens * 57_344, budget.vision_patches * 15_520)
    assert (
        budget.cache_blocks * BLOCK_BYTES + activations + budget.sequences * 49_280 * 32
        < 0.9 * free
    )
    assert 1 <= budget.refill <= budget.sequences <= (slots or 512)


@pytest.mark.parametrize(
    ("gigabytes", "least", "most"), [(3, 20, 40), (19, 150, 200), (75, 300, 512)]
)
def test_a_larger_card_gets_more_slots(gigabytes, least, most):
    budget = choose_budget(GPU, SMOLVLM_2B, CACHE, gigabytes * 10**9)
    assert least <= min(budget.sequences, budget.cache_blocks * BLOCK_SIZE // 320) <= most


def test_a_captioner_measures_what_is_free(small_smolvlm, monkeypatch):
    expected = by_id(roomy := load(small_smolvlm), REQUESTS)
    monkeypatch.setattr(memory, "free_bytes", lambda _: 600_000)
    tight = load(small_smolvlm)
    assert tight.engine.budget.sequences == 2 < roomy.engine.budget.sequences
    assert by_id(tight, REQUESTS) == expected


def test_a_real_failed_allocation_is_recognised():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(1 << 60, dtype=torch.uint8)
    assert memory.is_out_of_memory(caught.value)
    assert not memory.is_out_of_memory(RuntimeError("CUDA error: an illegal memory access"))


@pytest.fixture(scope="module")
def sampled(small):
    return by_id(load(small("qwen"), temperature=0.7), REQUESTS)


@settings(max_examples=10)
@given(seed=st.integers(0, 10**6), ahead=st.booleans())
def test_shortages_at_any_moment_lose_and_change_nothing(small, sampled, seed, ahead):
    rng, faults, warnings = random.Random(seed), [], []

    def sometimes(*_):
        return len(faults) < 3 and rng.random() < 0.15 and not faults.append(1)

    with pytest.MonkeyPatch.context() as patch:
        for name in ("allocate_cache", "encode_images", "prefill", "decode"):
            failing(patch, ModelRunner, name, sometimes)
        failing(patch, generate, "sample", sometimes)
        failing(patch, lookahead, "pick", sometimes)
        native = load(small("qwen"), temperature=0.7, warn=warnings.append)
        assert by_id(limit(native, lookahead=ahead), REQUESTS) == sampled
    assume(faults)
    assert len(warnings) == len(faults)


def test_a_shortage_preempts_only_the_newest_and_repeats_no_token(small_smolvlm, monkeypatch):
    expected, steps = by_id(load(small_smolvlm), REQUESTS), []

    def third_step(_, batch):
        steps.append([each.id for each in batch])
        return len(steps) == 3

    failing(monkeypatch, ModelRunner, "decode", third_step)
    native = load(small_smolvlm, warn=print)
    assert by_id(native, REQUESTS) == expected
    kept = len(steps[2]) // 2
    assert steps[3] == steps[2][:kept]
    preempted = native.engine.scheduler.preemptions
    assert preempted == len(steps[2]) - kept
    # A prefill gives each sequence its first token, and a preempted one its next.
    tokens = sum(result.output_tokens for result in expected.values())
    assert native.stats.decode_rows == tokens - len(REQUESTS) - preempted


def test_a_longer_prompt_joins_the_running_ones(small_smolvlm, monkeypatch):
    caches = []
    failing(monkeypatch, ModelRunner, "allocate_cache", lambda *given: caches.append(given))
    long = dataclasses.replace(REQUESTS[0], id=99, prompt="x " * 600)
    assert by_id(load(small_smolvlm), [*REQUESTS, long])[99].prompt_tokens > 600
    assert len(caches) == 1


def test_a_cache_that_cannot_be_had_is_halved(small_smolvlm, monkeypatch):
    expected = by_id(load(small_smolvlm), REQUESTS)
    failing(monkeypatch, ModelRunner, "allocate_cache", lambda _, blocks, rows: blocks > 20)
    native = limit(load(small_smolvlm, warn=(warnings := []).append), cache_blocks=80)
    assert by_id(native, REQUESTS) == expected
    assert warnings[1:] == ["Out of memory; going on with a cache of 640 tokens."]


def test_it_goes_down_to_one_image_and_fails_only_one_that_cannot_fit(small, monkeypatch):
    expected = by_id(load(small("qwen")), REQUESTS)
    huge = dataclasses.replace(mixed_requests(1, sides=(600, 600))[0], id=99)

    def too_much(_, batch, max_patches):
        return len(batch) > 1 or batch[0].prompt.picture.tiles.numel() > 10**6

    failing(monkeypatch, ModelRunner, "encode_images", too_much)
    results = by_id(load(small("qwen"), warn=print), [*REQUESTS[:5], huge, *REQUESTS[5:]])
    assert "out of memory with this image alone" in results.pop(99).error
    assert results == expected


def test_a_prompt_whose_cache_leaves_no_room_fails_alone(small_smolvlm, monkeypatch):
    expected = by_id(load(small_smolvlm), REQUESTS[:9])
    long = dataclasses.replace(REQUESTS[0], id=99, prompt="x " * 600)
    failing(monkeypatch, ModelRunner, "prefill", lambda runner, _: runner._step.cache.blocks > 16)
    native = limit(load(small_smolvlm, warn=print), cache_blocks=16)
    results = by_id(native, [*REQUESTS[:3], long, *REQUESTS[3:9]])
    assert "out of memory with this image alone" in results.pop(99).error
    assert results == expected


def test_a_loaders_shortage_is_raised_and_ends_no_stream_in_silence(small_smolvlm, monkeypatch):
    native, calls = limit(load(small_smolvlm), ahead=4), iter(range(99))
    failing(monkeypatch, native, "_picture", lambda _: next(calls) == 5)
    with pytest.raises(torch.OutOfMemoryError):
        list(native.caption(REQUESTS))


def test_a_lasting_shortage_stops_and_blames_few_images(small_smolvlm, monkeypatch):
    failing(monkeypatch, ModelRunner, "encode_images", lambda *_: True)
    results = []
    with pytest.raises(Unavailable, match="even one image"):
        results.extend(load(small_smolvlm, warn=print).caption(REQUESTS))
    assert len(results) == 7


def test_the_budget_grows_back_after_a_calm_stretch(small_smolvlm, monkeypatch):
    expected = by_id(load(small_smolvlm), REQUESTS)
    monkeypatch.setattr(generate, "_REVIEW_EVERY", 3)
    faults = iter([True])
    failing(monkeypatch, ModelRunner, "decode", lambda *_: next(faults, False))
    native = load(small_smolvlm, batch_size=4, warn=(warnings := []).append)
    assert by_id(native, REQUESTS) == expected
    assert warnings == ["Out of memory; going on with 2 images at a time."]
    assert native.engine.budget.sequences == 4


def test_transformers_halves_its_batch_too(small_smolvlm, monkeypatch):
    reference = load(small_smolvlm, engine="transformers", warn=print)
    expected = by_id(reference, REQUESTS)
    failing(monkeypatch, reference.wrapper.model, "generate", lambda **k: len(k["input_ids"]) > 3)
    assert by_id(reference, REQUESTS) == expected


def test_weights_that_do_not_fit_are_explained(small_smolvlm, monkeypatch):
    failing(monkeypatch, KernelConfig, "place", lambda _, tensor: tensor.shape == (400, 48))
    with pytest.raises(UsageError, match="smaller model"):
        load(small_smolvlm)


@pytest.mark.parametrize("engine", ["native", "transformers"])
def test_an_overflow_fails_its_image_and_spoils_no_other(small_smolvlm, tmp_path, engine):
    folder = shutil.copytree(small_smolvlm, tmp_path / "model")
    [mark] = load(small_smolvlm).model._chat.tokenizer.encode("#").ids

    def poison(tensors):
        tensors["model.text_model.embed_tokens.weight"][mark] = torch.nan
        tensors["lm_head.weight"][mark] = 0

    checkpoints.edit_weights(folder, poison)
    bad = dataclasses.replace(REQUESTS[0], id=99, prompt="x " * 20 + "#")
    captioner = load(str(folder), engine=engine, batch_size=2)
    expected = by_id(captioner, REQUESTS)
    results = by_id(captioner, [bad, *REQUESTS])
    assert "overflowed" in results.pop(99).error
    assert results == expected
