"""The block manager and the scheduler, against a cache that holds each token's whole history."""

import random
from collections import Counter

import torch
from hypothesis import given
from hypothesis import strategies as st

from caption_assets.engine.block_manager import BlockManager
from caption_assets.engine.model import Picture, Prompt
from caption_assets.engine.sampling import SamplingParams
from caption_assets.engine.scheduler import Budget, Scheduler
from caption_assets.engine.sequence import BLOCK_SIZE, Sequence

IMAGE, END = 1, 0


def sequence(id, before, picture, image_tokens, after, limit=5, bidirectional=False):
    ids = before + [IMAGE] * image_tokens + after
    rows = torch.arange(len(before), len(before) + image_tokens)
    front = len(before) + image_tokens if bidirectional else 0
    prompt = Prompt(ids, rows, torch.arange(len(ids))[:, None], picture, front)
    return Sequence(id, prompt, SamplingParams(limit, frozenset([END])))


def new_picture():
    return Picture(torch.zeros(1, 3, 1, 1))


def scheduler_of(blocks, sequences=64, tokens=10**6, most_idle=None):
    budget = Budget(sequences, tokens, 99, 1, 1, 4, 1, blocks)
    return Scheduler(budget, BlockManager(blocks, BLOCK_SIZE, most_idle))


def history(each, place):
    """All that the keys and values at a place depend on."""
    seen = each.token_ids[: max(place + 1, each.prompt.bidirectional_prefix)].tobytes()
    return place, seen, each.prompt.picture if b"\1" in seen else None


def random_sequences(rng):
    """Much alike: few openings, pictures with equal tokens, and questions that start the same."""
    openings = [[2] * rng.choice([0, 3, 9, 32, 40]) for _ in range(2)]
    bidirectional, made = rng.random() < 0.3, []
    for _ in range(rng.randint(1, 8)):
        picture, size = rng.choice([(None, 0), *((new_picture(), n) for n in (4, 23, 64))])
        for _ in range(rng.randint(1, 4)):
            question = [3] * rng.choice([0, 9, 32]) + [rng.randint(4, 5)] * rng.randint(1, 30)
            layout = rng.choice(openings), picture, size, question
            made.append(sequence(len(made), *layout, rng.randint(1, 90), bidirectional))
    return made


@given(seed=st.integers(0, 10**9))
def test_no_block_leaks_or_is_shared_wrongly(seed):
    rng = random.Random(seed)
    everything = random_sequences(rng)
    count = max(each.max_length for each in everything) // BLOCK_SIZE + rng.randint(1, 12)
    most_idle = rng.choice([None, 0, 3])
    scheduler = scheduler_of(count, rng.randint(1, 12), rng.randint(1, 300), most_idle)
    scheduler._reply_lengths += [1] * rng.choice([0, 99])  # then replies outgrow their blocks
    scheduler.waiting += everything
    cache, finished = [[None] * BLOCK_SIZE for _ in range(count)], []

    def slot(each, place):
        return cache[each.block_table[place // BLOCK_SIZE]], place % BLOCK_SIZE

    while scheduler.waiting or scheduler.running:
        if idle := list(scheduler.blocks._idle):  # so that any block of a prefix may go first
            scheduler.blocks._idle.move_to_end(rng.choice(idle), last=False)
            if rng.random() < 0.5:
                scheduler.blocks._evict()
        prefilled = scheduler.schedule_prefill()
        assert not any(0 < s.cached.tokens < s.prompt.bidirectional_prefix for s in prefilled)
        batch = prefilled or scheduler.schedule_decode()
        assert batch
        copies = [
            (s, list(cache[s.cached.source])) for s in prefilled if s.cached.source is not None
        ]
        for each, content in copies:
            cache[each.block_table[len(each.cached.blocks)]] = content
        users = Counter(block for each in scheduler.running for block in each.block_table)
        assert scheduler.blocks.available == count - len(users)
        if rng.random() < 0.02:  # out of memory before anything was computed
            scheduler.preempt(len(batch))
            continue
        for each in batch:
            for place in range(each.cached.tokens if prefilled else each.length - 1, each.length):
                assert users[each.block_table[place // BLOCK_SIZE]] == 1
                block, offset = slot(each, place)
                block[offset] = history(each, place)
        for each in batch:
            for place in range(each.length) if prefilled else [rng.randrange(each.length)]:
                block, offset = slot(each, place)
                assert block[offset] == history(each, place)
        tokens = [END if rng.random() < 0.02 else rng.randint(3, 5) for _ in batch]
        finished += scheduler.postprocess(batch, tokens, bool(prefilled))
    assert sorted(each.id for each in finished) == list(range(len(everything)))
    assert scheduler.blocks.available == count


def test_a_picture_is_prefilled_once_and_its_other_prompts_follow():
    scheduler, one, other = scheduler_of(99), new_picture(), new_picture()
    scheduler.waiting += [
        sequence(id, [2] * 5, picture, 64, [3 + id] * 4)
        for id, picture in enumerate([one, one, other, one])
    ]
    first = scheduler.schedule_prefill()
    assert [(each.id, each.cached.tokens) for each in first] == [(0, 0), (2, 0)]
    scheduler.postprocess(first, [9, 9], prefilled=True)
    rest = scheduler.schedule_prefill()
    assert [(each.id, each.cached.tokens) for each in rest] == [(1, 69), (3, 69)]
    assert scheduler.blocks.available == 99 - 8


def test_the_newest_make_way_and_keep_their_tokens():
    scheduler = scheduler_of(3)
    scheduler._reply_lengths += [1] * 9
    scheduler.waiting += [sequence(id, [], None, 0, [2 + id] * 31, limit=9) for id in range(3)]
    scheduler.postprocess(scheduler.schedule_prefill(), [9] * 3, prefilled=True)
    scheduler.postprocess(scheduler.schedule_decode(), [9] * 3, prefilled=False)
    assert [each.id for each in scheduler.schedule_decode()] == [0]
    assert [(each.id, each.output) for each in scheduler.waiting] == [(1, [9, 9]), (2, [9, 9])]


def test_blocks_are_kept_for_the_replies_that_come_and_not_for_the_limit():
    def admitted(earlier):
        scheduler = scheduler_of(40)
        scheduler._reply_lengths += earlier
        scheduler.waiting += [sequence(id, [], None, 0, [2] * 20, limit=620) for id in range(50)]
        return len(scheduler.schedule_prefill())

    assert [admitted([]), admitted([40] * 19 + [620])] == [2, 20]
