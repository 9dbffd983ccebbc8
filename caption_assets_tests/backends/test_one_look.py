"""Several captioners' requests to one loaded model."""

import dataclasses
import random

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from caption_assets.backends.decoding import Decoding
from caption_assets.config.schema import CaptionerSettings, Flags
from caption_assets.engine.sampling import Completion
from caption_assets.steps.flags import with_flags
from caption_assets.store import schemas
from caption_assets_tests.support.captioning import by_id, limit, load, mixed_requests, prompt_of

TASKS = [
    ("What is this?", {"max_new_tokens": 9}),
    ("Say more, please", {"max_new_tokens": 45, "repetition_penalty": 1.4}),
    # Random weights make thousands of tokens about as likely, and rounding would tip some draws.
    ("Which colours?", {"max_new_tokens": 30, "temperature": 0.9, "top_p": 0.02}),
]


def settings_of(**keys):
    return CaptionerSettings(name="a", model="m", mode="prompt", **keys)


def three_each(pictures):
    return [
        dataclasses.replace(each, id=3 * each.id + n, prompt=prompt, settings=settings_of(**keys))
        for each in pictures
        for n, (prompt, keys) in enumerate(TASKS)
    ]


@pytest.mark.parametrize("family", ["smolvlm_2b", "qwen", "moondream"])
def test_three_prompts_share_one_look_and_get_transformers_tokens(small, family):
    requests = three_each(mixed_requests(3, sides=(100, 300)))
    reference = load(small(family), engine="transformers", mode="prompt")
    expected = {}
    for n in range(3):
        expected |= by_id(reference, requests[n::3])
    for batch_size in (None, 2):
        native = load(small(family), batch_size=batch_size)
        assert by_id(native, requests) == expected
        assert native.stats.pictures == 3
        prompts = [prompt_of(native, request) for request in requests]
        own = sum(len(p.token_ids) - int(p.image_rows[-1]) - 1 for p in prompts)
        assert native.stats.prefill_tokens <= own + sum(p.image_rows[-1] + 1 for p in prompts[::3])

    tight = limit(load(small(family)), cache_blocks=len(prompts[0].token_ids) // 32 + 4)
    tight.engine.scheduler._likely_reply = lambda: 1
    assert by_id(tight, requests) == expected


def test_the_system_prompt_is_computed_once(small):
    native = load(small("qwen"), batch_size=1)
    results = by_id(native, requests := mixed_requests(6)).values()
    opening = int(prompt_of(native, requests[0]).image_rows[0])
    saved = sum(result.prompt_tokens for result in results) - native.stats.prefill_tokens
    assert saved == 5 * opening > 0


WORDS = [" a", " dog", " on", " the", " mat", ",", ".", "\n", " The", "s", " 7", "\u72ac", " "]


def written(tokens, stop_loops=True):
    decoding = Decoding(lambda ids: "".join(WORDS[id % len(WORDS)] for id in ids), [])
    params = decoding.params(settings_of(max_new_tokens=len(tokens), stop_loops=stop_loops), 999)
    completion = Completion([], params)
    while not completion.finished:
        completion.append(tokens[len(completion.output)])
    return decoding.result(0, completion)


def flags_of(results):
    rows = [
        {"status": "ok", "caption": r.caption, "finish_reason": r.finish_reason} for r in results
    ]
    return with_flags(pa.Table.from_pylist(rows, schemas.CAPTIONS), Flags())["flags"].to_pylist()


def test_a_loop_is_stopped_and_still_flagged():
    rng = random.Random(0)
    replies = [
        rng.choices(range(13), k=rng.randrange(40)) + rng.choices(range(13), k=period) * 300
        for period in [*range(1, 41)] * 8
    ]
    results = [written(tokens[:300]) for tokens in replies]
    stopped = [result for result in results if result.output_tokens < 300]
    assert len(stopped) > 0.9 * len(results)
    assert all({"repetition", "truncated"} <= set(flags) for flags in flags_of(stopped))
    assert written([0, 1, 2] * 100).output_tokens == 40
    assert written([0, 1, 2] * 100, stop_loops=False).output_tokens == 300


@given(sentence=st.lists(st.integers(0, 10**6), min_size=20, max_size=60, unique=True))
def test_a_sentence_that_is_said_twice_is_no_loop(sentence):
    tokens = [*sentence, *sentence, *range(10**7, 10**7 + 40)]
    assert written(tokens).output_tokens == len(tokens)
