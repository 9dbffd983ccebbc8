from dataclasses import dataclass

from hypothesis import given
from hypothesis import strategies as st

from caption_assets.engine.scheduler import Slots, pack


@dataclass(eq=False)
class Item:
    length: int
    tiles: int = 1


@given(st.lists(st.builds(Item, st.integers(1, 130), st.integers(1, 6))))
def test_packing_keeps_every_item_and_both_budgets(items):
    batches = pack(items, max_tokens=100, max_tiles=5)
    assert sorted(id(item) for batch in batches for item in batch) == sorted(map(id, items))
    for batch in batches:
        fits = sum(item.length for item in batch) <= 100 and sum(item.tiles for item in batch) <= 5
        assert fits or len(batch) == 1


def test_packing_beats_arrival_order():
    batches = pack([Item(n) for n in (30, 30, 30, 70, 70, 70)], max_tokens=100, max_tiles=9)
    assert [[item.length for item in batch] for batch in batches] == [[70, 30]] * 3


@given(st.lists(st.booleans(), max_size=12))
def test_released_slots_close_up_and_the_cache_can_follow(ends):
    slots = Slots(12)
    slots.running = list(range(len(ends)))
    cache = list(slots.running)
    for source, target in slots.release(slot for slot, end in enumerate(ends) if end):
        cache[target] = cache[source]
    assert sorted(slots.running) == [slot for slot, end in enumerate(ends) if not end]
    assert cache[: len(slots.running)] == slots.running
