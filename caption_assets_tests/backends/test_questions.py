"""Yes-or-no questions on a picture's cached keys."""

import dataclasses

import pytest
import torch

from caption_assets.backends import follow_ups
from caption_assets.backends.base import Request
from caption_assets.claims import Claim, question
from caption_assets.engine.model_runner import ModelRunner
from caption_assets_tests.support.captioning import (
    by_id,
    limit,
    load,
    mixed_requests,
    plain_generate,
)

THINGS = ["dog", "dog bowl", "red bus", "red bus stop", "umbrella", "dog"]
YES, NO = (5, 9), (7,)  # to random weights, any tokens are as good


def native_of(folder, **settings):
    native = load(folder, mode="prompt", **settings)
    native._answer_ids = YES, NO
    return native


def questions_about(pictures, things=THINGS):
    return [
        Request(100 * each.id + n, each.image, question(thing), yes_no=True)
        for each in pictures
        for n, thing in enumerate(things)
    ]


def supports(captioner, requests):
    return {id: result.support for id, result in by_id(captioner, requests).items()}


def holds_no_block(native):
    blocks = native.engine.scheduler.blocks
    return blocks.available == blocks.blocks


@pytest.fixture
def claiming(monkeypatch):
    """Random weights write no nouns, so a reply's length chooses its claims."""

    def find_claims(text):
        return [Claim(thing, 0, 1, 0, 1) for thing in THINGS[: 1 + len(text) % len(THINGS)]]

    monkeypatch.setattr(follow_ups, "find_claims", find_claims)


@pytest.mark.parametrize("family", ["smolvlm_2b", "qwen", "moondream"])
def test_supports_are_those_of_transformers_logits_with_one_look(small, family):
    requests = questions_about(mixed_requests(3, sides=(100, 300)))
    reference, expected = load(small(family), engine="transformers", mode="prompt"), {}
    for request in requests[:2] + requests[8:11] + requests[-1:]:
        chances = plain_generate(reference, request)[1].softmax(-1)
        expected[request.id] = float(chances[list(YES)].sum() / chances[[*YES, *NO]].sum())
    assert max(expected.values()) - min(expected.values()) > 0.002

    found = supports(native := native_of(small(family)), requests)
    assert {id: found[id] for id in expected} == pytest.approx(expected, abs=2e-5)
    reference._answer_ids = YES, NO
    assert supports(reference, requests) == pytest.approx(found, abs=2e-5)
    assert native.stats.pictures == 3
    assert holds_no_block(native)


def test_many_questions_and_small_passes_change_no_support(small):
    requests = questions_about(mixed_requests(2), [f"thing {n}" for n in range(70)])
    alone = native_of(small("qwen"))
    expected = {each.id: supports(alone, [each])[each.id] for each in requests[::23]}
    found = supports(limit(native_of(small("qwen")), prefill_tokens=50), requests)
    assert {id: found[id] for id in expected} == pytest.approx(expected, abs=2e-5)


@pytest.mark.parametrize("budget", [{}, {"sequences": 2}, {"cache_blocks": 10}])
def test_a_caption_is_verified_in_its_own_look_as_it_would_be_later(small, claiming, budget):
    pictures = mixed_requests(7, sides=(100, 200))
    plain = by_id(native_of(small("qwen"), max_new_tokens=70), pictures)
    later = supports(native_of(small("qwen")), questions_about(pictures))
    native = limit(native_of(small("qwen"), max_new_tokens=70), **budget)
    native.engine.scheduler._likely_reply = lambda: 1  # so that a small cache preempts
    for id, result in by_id(
        native, [dataclasses.replace(r, verify=True) for r in pictures]
    ).items():
        assert dataclasses.replace(result, claims=None) == plain[id]
        expected = [later[100 * id + n] for n in range(1 + len(result.caption) % len(THINGS))]
        assert [claim.support for claim in result.claims] == pytest.approx(expected, abs=2e-5)
    assert bool(native.engine.scheduler.preemptions) == ("cache_blocks" in budget)
    assert "cache_blocks" in budget or native.stats.pictures == 7
    assert holds_no_block(native)


def test_no_caption_is_lost_when_its_questions_do_not_fit(small, claiming, monkeypatch):
    ask, most = ModelRunner.ask, 1

    def short_of_memory(self, trees, questions):
        if len(trees) > most:
            raise torch.OutOfMemoryError
        return ask(self, trees, questions)

    monkeypatch.setattr(ModelRunner, "ask", short_of_memory)
    native, pictures = native_of(small("qwen")), mixed_requests(5)
    requests = [dataclasses.replace(each, verify=True) for each in pictures]
    halved = by_id(native, requests)
    assert all(result.claims for result in halved.values())
    most = 0
    unverified = {id: dataclasses.replace(each, claims=None) for id, each in halved.items()}
    assert by_id(native, requests) == unverified
    assert all("memory" in each.error for each in by_id(native, questions_about(pictures)).values())
    assert holds_no_block(native)
