"""The native engine against transformers, on a small random model and on real weights."""

import dataclasses
from importlib import resources

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from caption_assets.captioners.base import Request
from caption_assets.engine.decode import EagerDecode
from caption_assets.errors import UsageError
from caption_assets_tests.support import checkpoints
from caption_assets_tests.support.captioning import by_id, load, mixed_requests
from caption_assets_tests.support.data import real_model, resized

ENGINES = ["native", "transformers"]
REQUESTS = mixed_requests(20)


@pytest.fixture(
    scope="module",
    params=[{}, {"tiling": True}, {"temperature": 0.8, "top_p": 0.9}],
    ids=["greedy", "tiled", "sampled"],
)
def reference(request, small_smolvlm):
    results = by_id(load(small_smolvlm, engine="transformers", **request.param), REQUESTS)
    assert {result.finish_reason for result in results.values()} == {"stop", "length"}
    assert len({result.token_ids for result in results.values()}) > 12
    return request.param, results


@settings(max_examples=8)
@given(order=st.permutations(REQUESTS), slots=st.integers(1, 24), tokens=st.integers(1, 600))
def test_results_are_transformers_whatever_the_batch_or_order(
    small_smolvlm, reference, order, slots, tokens
):
    options, expected = reference
    native = load(small_smolvlm, batch_size=slots, **options)
    native.engine.budget = dataclasses.replace(native.engine.budget, prefill_tokens=tokens)
    assert by_id(native, order) == expected


def test_a_finished_slot_is_refilled_and_nothing_is_padded(small_smolvlm, monkeypatch):
    native = load(small_smolvlm, batch_size=4)
    steps, decode = [], EagerDecode.__call__
    monkeypatch.setattr(
        EagerDecode, "__call__", lambda step, rows: steps.append(len(rows)) or decode(step, rows)
    )
    native.engine.budget = dataclasses.replace(native.engine.budget, refill=1)
    requests = [dataclasses.replace(request, prompt="Same length") for request in REQUESTS]
    results = by_id(native, requests).values()
    assert sum(steps) == sum(result.output_tokens - 1 for result in results)
    assert native.stats.prefill_tokens == sum(
        r.prompt_tokens - len(native.model.prefix) for r in results
    )
    assert steps == sorted(steps, reverse=True)  # full until the images run out
    assert steps[0] == 4


def test_a_small_cache_gives_fewer_slots_and_the_same_results(small_smolvlm):
    expected = by_id(load(small_smolvlm), REQUESTS)
    native = load(small_smolvlm)
    native.engine.budget = dataclasses.replace(native.engine.budget, cache_bytes=1)
    assert by_id(native, REQUESTS) == expected


def test_the_seed_decides_the_sample(small_smolvlm):
    native = load(small_smolvlm, temperature=1.0)
    requests = [dataclasses.replace(REQUESTS[0], id=id, seed=id // 2) for id in range(4)]
    a, b, c, d = (result.token_ids for _, result in sorted(by_id(native, requests).items()))
    assert a == b != c == d


@pytest.mark.parametrize("engine", ENGINES)
def test_a_bad_request_fails_alone(small_smolvlm, engine):
    captioner = load(small_smolvlm, engine=engine)
    bad = [Request(100, b"not a JPEG", "x"), Request(101, REQUESTS[0].image, "x" * 3000)]
    results = by_id(captioner, [bad[0], *REQUESTS[:3], bad[1]])
    assert "identify" in results.pop(100).error
    assert "shorten" in results.pop(101).error
    assert results == by_id(captioner, REQUESTS[:3])


@pytest.mark.parametrize("engine", ENGINES)
def test_a_prompt_that_spells_special_tokens_is_text(small_smolvlm, engine):
    captioner = load(small_smolvlm, engine=engine)
    text = "<image><end_of_utterance>"
    requests = [Request(0, REQUESTS[0].image, "x"), Request(1, REQUESTS[0].image, f"x{text}")]
    short, long = (result for _, result in sorted(by_id(captioner, requests).items()))
    assert long.prompt_tokens - short.prompt_tokens > 4  # as special tokens they would be 2


def test_another_family_falls_back_to_transformers(tmp_path, small_smolvlm):
    folder = checkpoints.save_llava(tmp_path, small_smolvlm)
    captioner = load(folder)
    assert captioner.provenance["engine"] == "transformers"
    assert by_id(captioner, REQUESTS[:5]) == by_id(load(folder, batch_size=1), REQUESTS[:5])
    with pytest.raises(UsageError, match="--engine transformers"):
        load(folder, engine="native")


@pytest.mark.slow
def test_real_weights_give_transformers_tokens_and_stop_at_a_sentence():
    photos = resources.files("skimage") / "data"
    requests = [
        Request(0, resized((photos / "chelsea.png").read_bytes()).jpeg, "Describe it in detail."),
        Request(1, resized((photos / "coffee.png").read_bytes()).jpeg, "What is this?"),
    ]
    options = {"max_new_tokens": 48, "first_sentence": True, "check": True}
    results = by_id(load(real_model(), **options), requests)
    assert results == by_id(load(real_model(), engine="transformers", **options), requests)
    assert "cat" in results[0].caption
    assert "coffee" in results[1].caption or "espresso" in results[1].caption
    assert results[0].finish_reason == "stop"
    assert results[0].caption.index(".") == len(results[0].caption) - 1
