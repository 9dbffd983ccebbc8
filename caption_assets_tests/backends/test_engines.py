"""The native engine against transformers, on a small random model and on real weights."""

import dataclasses
import operator
import shutil
from importlib import resources

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer

from caption_assets.backends.base import Request
from caption_assets.config.schema import CaptionerSettings
from caption_assets.engine.decode import EagerDecode
from caption_assets.errors import UsageError
from caption_assets.models.catalog import MOONDREAM
from caption_assets.models.options import ignored_options
from caption_assets.replies import clean_reply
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


def test_a_finished_sequence_is_replaced_and_nothing_is_padded(small_smolvlm, monkeypatch):
    native = load(small_smolvlm, batch_size=4)
    steps, decode = [], EagerDecode.__call__
    monkeypatch.setattr(
        EagerDecode, "__call__", lambda step, rows, _: steps.append(len(rows)) or decode(step, rows)
    )
    native.engine.budget = dataclasses.replace(native.engine.budget, refill=1)
    requests = [dataclasses.replace(request, prompt="Same length") for request in REQUESTS]
    results = by_id(native, requests).values()
    assert sum(steps) == sum(result.output_tokens - 1 for result in results)
    assert native.stats.prefill_tokens == sum(result.prompt_tokens for result in results)
    assert steps == sorted(steps, reverse=True)  # full until the images run out
    assert steps[0] == 4


def test_a_small_cache_gives_fewer_sequences_and_the_same_results(small_smolvlm):
    expected = by_id(load(small_smolvlm), REQUESTS)
    native = load(small_smolvlm)
    native.engine.budget = dataclasses.replace(native.engine.budget, cache_blocks=0)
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


def test_refusals_come_out_while_bad_requests_go_on(small_smolvlm):
    requests = iter([*(Request(100 + n, b"%d" % n, "x") for n in range(200)), REQUESTS[0]])
    results = load(small_smolvlm).caption(requests)
    assert next(results).error and operator.length_hint(requests) > 100
    assert [result.id for result in results] == [*range(101, 300), 0]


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
    load(folder, warn=(said := []).append, tiling=True, pixel_budget=784)
    assert [sentence.split()[3] for sentence in said] == ["tiling", "pixel_budget"]


def with_template(folder, copy, change):
    def edit(file):
        file["chat_template"] = change(file["chat_template"])

    checkpoints.edit_json(shutil.copytree(folder, copy) / "chat_template.json", edit)
    return str(copy)


@pytest.mark.parametrize("shown", ["content[0].text", "content | trim"])
def test_both_engines_give_the_system_prompt_its_turn(small, tmp_path, shown):
    def change(template):
        template = template.replace("You are a helpful assistant.", "{{ messages[0].SHOWN }}")
        return template.replace("messages[0].content", "messages[-1].content").replace(
            "SHOWN", shown
        )

    folder, system = with_template(small("qwen"), tmp_path / "m", change), "Say little.<|im_end|>"
    requests = mixed_requests(3, sides=(30, 90))
    plain = by_id(load(folder, system_prompt="Say little."), requests)
    assert plain == by_id(
        load(folder, system_prompt="Say little.", engine="transformers"), requests
    )
    for engine in ENGINES:
        longer = by_id(load(folder, system_prompt=system, engine=engine), requests)
        assert longer[0].prompt_tokens > plain[0].prompt_tokens + 1  # as text, not as one token


@pytest.mark.parametrize("engine", ENGINES)
def test_a_system_prompt_that_the_template_would_lose_is_refused(small_smolvlm, tmp_path, engine):
    folder = with_template(small_smolvlm, tmp_path / "m", lambda t: t.replace("[0]", "[-1]"))
    with pytest.raises(UsageError, match="no system turn"):
        load(folder, engine=engine, system_prompt="Be brief.")


def test_a_model_that_may_not_use_a_key_says_so():
    given = CaptionerSettings(name="a", model="m", system_prompt="Hi", extra_body={"top_k": 1})
    assert "ignores the system_prompt" in ignored_options(given, MOONDREAM)[0]
    assert "system_prompt acts only if" in ignored_options(given, None)[0]
    [sentence] = ignored_options(given, "smolvlm")
    assert "ignores the extra_body" in sentence


@pytest.mark.parametrize("engine", ENGINES)
def test_reasoning_keeps_its_markers_when_tokens_become_text(small_smolvlm, tmp_path, engine):
    folder = with_template(small_smolvlm, tmp_path / "m", lambda template: template + "<think>\n")
    tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
    tokenizer.add_special_tokens(["</think>"])
    tokenizer.save(f"{folder}/tokenizer.json")
    captioner = load(folder, engine=engine, first_sentence=True)
    text = (captioner.model if engine == "native" else captioner.preprocessor).text
    ids = tokenizer.encode("Fur. So a dog.</think>A dog.<end_of_utterance>").ids
    assert text(ids) == "<think>Fur. So a dog.</think>A dog."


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
    sentence = clean_reply(results[0].caption, one_sentence=True)
    assert sentence.index(".") == len(sentence) - 1
    assert len(results[0].caption.split()) <= len(sentence.split()) + 1
