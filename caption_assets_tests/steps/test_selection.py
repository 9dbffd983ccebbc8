from collections import Counter
from functools import partial
from hashlib import blake2b

from hypothesis import given, settings
from hypothesis import strategies as st

from caption_assets.config.schema import Select
from caption_assets.sources.base import Member
from caption_assets.sources.tree import Entry
from caption_assets.steps.scan import selection
from caption_assets.steps.scan.diff import Diff, Listing
from caption_assets.steps.scan.selection import ContainerSample
from caption_assets_tests.support.pictures import encode, picture, write_photos
from caption_assets_tests.support.sources import write_files

IMAGES = [(f"{n:032}", "rare" if n < 30 else "common" if n < 900 else None) for n in range(1000)]


def choose(images, select, samples=()):
    """The ids that a scan would take."""
    listing = Listing((id, Member(id, label=label)) for id, label in images)
    with Diff() as diff:
        diff.add_listed(0, listing, partial(selection.lot_of, select.seed))
        selection.choose(diff, select, samples)
        listings = [listing, *(Listing(sample.finish()) for sample in samples)]
        for number, each in enumerate(listings):
            if number:
                diff.add_listed(number, each)
            diff.compare(number, each, take_all=False)
    return {id for each in listings for id, _ in each}


def test_the_sample_is_the_start_of_the_order_of_seeded_hashes():
    order = sorted(dict(IMAGES), key=lambda id: blake2b(f"7 {id}".encode(), digest_size=8).digest())
    assert choose(IMAGES, Select(limit=50, seed=7)) == set(order[:50])


@settings(max_examples=10)
@given(limit=st.integers(1, 1100), seed=st.integers(), stratify=st.booleans())
def test_a_larger_limit_only_adds_and_order_does_not_matter(limit, seed, stratify):
    small = choose(IMAGES, Select(limit=limit, seed=seed, stratify=stratify))
    assert len(small) == min(limit, 1000)
    assert small <= choose(reversed(IMAGES), Select(limit=limit + 7, seed=seed, stratify=stratify))


def test_the_sample_spans_the_dataset_and_can_be_even():
    chosen = choose(IMAGES, Select(limit=120))
    assert {int(id) // 100 for id in chosen} == set(range(10))
    assert chosen != choose(IMAGES, Select(limit=120, seed=1))
    even = choose(IMAGES, Select(limit=120, stratify=True))
    assert Counter(label for id, label in IMAGES if id in even) == {
        "rare": 30,
        "common": 45,
        None: 45,
    }


class Packed:
    """Containers of so many images."""

    def __init__(self, counts):
        self.entries = [Entry(str(n), f"{100 * count + 1}:") for n, count in enumerate(counts)]

    def members(self, entry):
        return [Member(f"{entry.name}/{n}") for n in range(entry.size // 100)]

    def finish(self, members, partial):
        return members


def drawn(counts, limit, seed=0, loose=()):
    """The ids, and how many containers were opened."""
    sample = ContainerSample("s", Packed(counts), seed)
    chosen = choose(loose, Select(limit=limit, seed=seed), [sample])
    return chosen, len(counts) - len(sample.unopened)


@settings(max_examples=15)
@given(st.lists(st.integers(0, 40), max_size=30), st.integers(1, 700), st.integers(), st.booleans())
def test_by_container_a_larger_limit_only_adds(counts, limit, seed, mixed):
    loose = IMAGES[: 50 * mixed]
    small, _ = drawn(counts, limit, seed, loose)
    assert len(small) == min(limit, sum(counts) + len(loose))
    assert small <= drawn(counts, limit + 7, seed, loose)[0]


def test_a_larger_sample_spans_more_containers_however_many_there_are():
    for count in (20, 2000):
        opened = [drawn([500] * count, limit)[1] for limit in (1, 4, 16, 64, 1000)]
        assert opened == [1, 2, 3, 4, 6]
    assert not drawn([500] * 2000, 16)[0] & drawn([500] * 2000, 16, seed=1)[0]
    chosen, _ = drawn([100] * 30, 400, loose=IMAGES)  # a quarter of all images are loose
    assert 80 < len(chosen & dict(IMAGES).keys()) < 120


def test_the_limit_spans_sources_and_raising_it_keeps_what_is_done(cli, photos, tmp_path):
    more = write_photos(tmp_path / "more", "dog/0.jpg", "dog/1.jpg")
    cli("prepare", photos, more, "--limit", 4, "--stratify")
    assert set(cli.pairs("select label, 1 from images")) == {"ant", "bee", "cat", "dog"}
    before = cli.stamps("resized/*/*")
    assert (
        "found 12 images in image files, and selected 6 (3 new" in cli("prepare", "--limit", 8).err
    )
    assert before.items() < cli.stamps("resized/*/*").items()
    assert "1 images: 1 ok" in cli("prepare", "--limit", 1).out  # which is no disappearance


def test_filters_give_rejected_rows(cli, tmp_path):
    sizes = {"ok.jpg": (64, 32), "small.jpg": (31, 40), "thin.jpg": (40, 81)}
    folder = write_files(tmp_path / "in", {k: encode(picture(size=v)) for k, v in sizes.items()})
    cli("prepare", folder, "--min-side", 32, "--max-aspect", 2)
    assert cli.pairs("select key, error from images") == {
        "ok.jpg": None,
        "small.jpg": "its shorter side of 31 px is under min_side (32)",
        "thin.jpg": "its aspect ratio of 2.02 is over max_aspect (2)",
    }
