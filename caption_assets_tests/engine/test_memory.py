"""Sizing from free memory, and going on when it runs out."""

import dataclasses
import random
import shutil

import pytest
import torch
from caption_assets.engine.batch import Batch
from caption_assets.engine.prefill import Prefiller
from hypothesis import given, settings
from hypothesis import strategies as st

from caption_assets.engine import generate, memory
from caption_assets.engine.budget import choose_budget
from caption_assets.engine.kernels.config import KernelConfig
from caption_assets.engine.kv_cache import CacheShape
from caption_assets.engine.model import Footprint
from caption_assets.errors import Unavailable, UsageError
from caption_assets_tests.support import checkpoints
from caption_assets_tests.support.captioning import by_id, load, mixed_requests

GPU = KernelConfig(torch.device("cuda"), torch.bfloat16)
SMOLVLM_2B = Footprint(per_patch=15_520, per_token=57_344, vocabulary=49_280)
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
    budget = choose_budget(GPU, SMOLVLM_2B, free, slots)
    activations = 2 * max(budget.prefill_tokens * 57_344, budget.vision_patches * 15_520)
    assert budget.cache_bytes + activations + budget.slots * 49_280 * 32 < 0.9 * free
    assert 1 <= budget.refill <= budget.slots <= (slots or 512)


@pytest.mark.parametrize(
    ("gigabytes", "least", "most"), [(3, 20, 40), (19, 150, 200), (75, 300, 512)]
)
def test_a_larger_card_gets_more_slots(gigabytes, least, most):
    budget = choose_budget(GPU, SMOLVLM_2B, gigabytes * 10**9)
    slot_bytes = 320 * CacheShape(24, 32, 64).bytes_per_token(GPU.dtype)
    assert least <= min(budget.slots, budget.cache_bytes // slot_bytes) <= most


def test_a_captioner_measures_what_is_free(small_smolvlm, monkeypatch):
    expected = by_id(roomy := load(small_smolvlm), REQUESTS)
    monkeypatch.setattr(memory, "free_bytes", lambda _: 600_000)
    tight = load(small_smolvlm)
    assert tight.engine.budget.slots == 2 < roomy.engine.budget.slots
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
@given(seed=st.integers(0, 10**6))
def test_shortages_at_any_moment_lose_and_change_nothing(small, sampled, seed):
    rng, faults, warnings = random.Random(seed), [], []

    def sometimes(*_):
        return len(faults) < 3 and rng.random() < 0.15 and not faults.append(1)

    with pytest.MonkeyPatch.context() as patch:
        for owner, name in [(Prefiller, n) for n in ("new_cache", "see", "read")] + [
            (Batch, "decode")
        ]:
            failing(patch, owner, name, sometimes)
        assert (
            by_id(load(small("qwen"), temperature=0.7, warn=warnings.append), REQUESTS) == sampled
        )
    assert len(warnings) == len(faults) > 0


def test_it_goes_down_to_one_image_and_fails_only_one_that_cannot_fit(small, monkeypatch):
    expected = by_id(load(small("qwen")), REQUESTS)
    huge = dataclasses.replace(mixed_requests(1, sides=(600, 600))[0], id=99)

    def too_much(_, prompts, max_patches):
        return len(prompts) > 1 or prompts[0].pixels.numel() > 10**6

    failing(monkeypatch, Prefiller, "see", too_much)
    results = by_id(load(small("qwen"), warn=print), [*REQUESTS[:5], huge, *REQUESTS[5:]])
    assert "out of memory with this image alone" in results.pop(99).error
    assert results == expected


def test_a_lasting_shortage_stops_and_blames_few_images(small_smolvlm, monkeypatch):
    failing(monkeypatch, Prefiller, "see", lambda *_: True)
    results = []
    with pytest.raises(Unavailable, match="even one image"):
        results.extend(load(small_smolvlm, warn=print).caption(REQUESTS))
    assert len(results) == 7


def test_the_budget_grows_back_after_a_calm_stretch(small_smolvlm, monkeypatch):
    expected = by_id(load(small_smolvlm), REQUESTS)
    monkeypatch.setattr(generate, "_REVIEW_EVERY", 3)
    faults = iter([True])
    failing(monkeypatch, Batch, "decode", lambda _: next(faults, False))
    native = load(small_smolvlm, batch_size=4, warn=(warnings := []).append)
    assert by_id(native, REQUESTS) == expected
    assert warnings == ["Out of memory; going on with 2 images at a time."]
    assert native.engine.budget.slots == 4


def test_transformers_halves_its_batch_too(small_smolvlm, monkeypatch):
    reference = load(small_smolvlm, engine="transformers", warn=print)
    expected = by_id(reference, REQUESTS)
    failing(monkeypatch, reference.stock.model, "generate", lambda **k: len(k["input_ids"]) > 3)
    assert by_id(reference, REQUESTS) == expected


def test_weights_that_do_not_fit_are_explained(small_smolvlm, monkeypatch):
    failing(monkeypatch, KernelConfig, "place", lambda _, tensor: tensor.shape == (400, 48))
    with pytest.raises(UsageError, match="smaller model"):
        load(small_smolvlm)


@pytest.mark.parametrize("engine", ["native", "transformers"])
def test_an_overflow_fails_its_image_and_spoils_no_other(small_smolvlm, tmp_path, engine):
    folder = shutil.copytree(small_smolvlm, tmp_path / "model")
    [mark] = load(small_smolvlm).model._chat._tokenizer.encode("#").ids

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
