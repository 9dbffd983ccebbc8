from dataclasses import dataclass

from hypothesis import given
from hypothesis import strategies as st

from caption_assets.export.packing import pack


@dataclass(eq=False)
class Item:
    length: int
    images: int = 1


@given(st.lists(st.builds(Item, st.integers(1, 130), st.integers(1, 6))))
def test_packing_keeps_every_item_and_both_budgets(items):
    batches = pack(items, max_tokens=100, max_images=5)
    assert sorted(id(item) for batch in batches for item in batch) == sorted(map(id, items))
    for batch in batches:
        fits = sum(item.length for item in batch) <= 100 and sum(item.images for item in batch) <= 5
        assert fits or len(batch) == 1


def test_packing_beats_arrival_order():
    batches = pack([Item(n) for n in (30, 30, 30, 70, 70, 70)], max_tokens=100, max_images=9)
    assert [[item.length for item in batch] for batch in batches] == [[70, 30]] * 3
