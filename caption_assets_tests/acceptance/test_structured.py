"""With real weights, every answer fits its schema, and the grammar costs little."""

import random
import time
from collections import Counter
from functools import partial
from typing import Literal

import pytest
from pydantic import BaseModel, Field, ValidationError

from caption_assets.backends.base import Request
from caption_assets.engine import lookahead
from caption_assets.engine.sampling import Completion, SamplingParams, pick
from caption_assets_tests.support.captioning import by_id, load
from caption_assets_tests.support.data import real_model, resized, shared

pytestmark = pytest.mark.acceptance
PHOTOS = 100


class Facts(BaseModel, strict=True, extra="forbid"):
    summary: str = Field(max_length=80)
    style: Literal["photo", "drawing", "screenshot"]
    has_text: bool
    objects: list[str]  # unbounded, so the model often runs out of tokens in it


def fits(reply):
    try:
        return bool(Facts.model_validate_json(reply or ""))
    except ValidationError:
        return False


def test_structured_answers_all_fit_at_little_cost(figures, two_cores, monkeypatch):
    files = random.Random(0).sample(sorted(shared("imagenet").glob("*/*")), PHOTOS)
    requests = [
        Request(id, resized(file.read_bytes()).jpeg, "Describe this image.")
        for id, file in enumerate(files)
    ]
    native = load(real_model(), schema=Facts.model_json_schema(), max_new_tokens=128)
    scheduler, seconds, rows = native.engine.scheduler, Counter(), []
    plain = Completion([], SamplingParams(1, frozenset()))

    def timed(name, work, *arguments, **options):
        start = time.perf_counter()
        result = work(*arguments, **options)
        seconds[name] += time.perf_counter() - start
        return result

    def pick_both_ways(logits, batch):
        rows.append(len(batch))
        tokens = timed("steered", pick, logits, batch)
        timed("plain", pick, logits, [plain] * len(batch))
        return tokens

    monkeypatch.setattr(lookahead, "pick", pick_both_ways)
    monkeypatch.setattr(scheduler, "postprocess", partial(timed, "after", scheduler.postprocess))
    results = by_id(native, requests).values()
    assert sum(rows) >= sum(result.output_tokens - 1 for result in results)  # each step was timed

    valid = sum(fits(result.caption) for result in results)
    grammar = seconds["steered"] - seconds["plain"] + seconds["after"]
    share = grammar / (native.stats.seconds["decode"] - seconds["plain"] + seconds["after"])
    figures.at_least("Valid answers, of 100", str(valid))
    figures.show("Of those, ended early", str(sum(r.finish_reason == "length" for r in results)))
    figures.at_most("The grammar's share of the decode time", f"{share:.1%}")
    assert valid == PHOTOS
    assert share < 0.1
