"""A GPU's way of decoding, on the CPU."""

import dataclasses

import pytest

from caption_assets.engine.sampling import Rewind
from caption_assets_tests.backends.test_steering import FACTS
from caption_assets_tests.support.captioning import by_id, limit, load, mixed_requests

REQUESTS = mixed_requests(9)


@pytest.mark.parametrize("budget", [{"sequences": 4, "refill": 1}, {"cache_blocks": 9}])
@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.7, "repetition_penalty": 1.3, "max_new_tokens": 70},
        {"schema": FACTS, "max_new_tokens": 110},
    ],
    ids=["sampled", "schema"],
)
def test_it_changes_no_reply(small, budget, settings):
    plain = load(small("qwen"), **settings)
    native = limit(load(small("qwen"), **settings), lookahead=True, **budget)
    native.engine.scheduler._likely_reply = lambda: 1  # so that a small cache preempts
    assert by_id(native, REQUESTS[:5]) == by_id(plain, REQUESTS[:5])
    assert native.stats.idle_rows > plain.stats.idle_rows == 0
    assert native.engine.scheduler.blocks.available == native.engine.scheduler.blocks.blocks


class Meddler:
    """Changes every third token, and takes two back after the seventh."""

    calls = 0

    def take(self, output, token):
        self.calls += 1
        if self.calls == 8:
            return Rewind(len(output) - 2)
        return token if self.calls % 3 else token // 2 + 1


def test_a_row_is_computed_again_when_a_guide_changes_its_token(small):
    def replies(lookahead):
        native = limit(load(small("qwen")), lookahead=lookahead, sequences=4, refill=1)
        params = native._decoding.params
        native._decoding.params = lambda *each: dataclasses.replace(params(*each), guide=Meddler())
        return by_id(native, REQUESTS)

    assert replies(lookahead=True) == replies(lookahead=False)
