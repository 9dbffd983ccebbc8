"""Filters, orders and what is shown of one image."""

import io

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from caption_assets import ReviewFilter, UsageError
from caption_assets.review import condition, selection
from caption_assets.review.recent import Recent
from caption_assets_tests.support.projects import table
from caption_assets_tests.support.review import MARKUP


def names(review, **view):
    cards = review.find(ReviewFilter(**view)).cards
    return " ".join(c.key.replace(MARKUP, "markup.jpg")[5:-4] for c in cards)


@pytest.mark.parametrize(
    ("view", "expected"),
    [
        ({}, "cat dog dog_copy none markup bus myth tiny torn"),
        ({"show": "lacking"}, "none"),
        ({"show": "final"}, "cat dog dog_copy markup bus myth"),
        ({"show": "skipped"}, "tiny"),
        ({"show": "rejected"}, "torn"),
        ({"show": "duplicates"}, "dog dog_copy"),
        ({"show": "copies"}, "dog_copy"),
        ({"flag": "invented"}, "myth"),
        ({"flag": "mismatch"}, "none"),
        ({"flag": "mismatch", "captioner": "a"}, ""),
        ({"flag": "any", "captioner": "a"}, "none myth"),
        ({"label": "pets", "source": "s"}, "cat dog dog_copy none"),
        ({"words": "WALKS dog"}, "dog dog_copy"),
        ({"words": '"a man" wild/'}, "bus"),
        ({"words": "again", "captioner": "a"}, "dog_copy"),
        ({"words": "long", "variant": "long", "label": "pets"}, "cat dog dog_copy none"),
        ({"words": "%"}, ""),
        ({"words": "') or 1=1 --"}, ""),
        ({"sort": "worst", "captioner": "b", "label": "pets"}, "none cat dog_copy dog"),
        ({"sort": "best", "label": "pets"}, "cat dog dog_copy none"),
        ({"sort": "disagreement", "label": "pets"}, "cat dog dog_copy none"),
        ({"where": "width < 20"}, "tiny"),
        ({"where": "chosen_from = 'b' and images.label = 'wild'"}, "bus"),
        ({"where": "caption is null and status = 'ok'"}, "none tiny"),
        ({"where": "score < 0", "captioner": "b"}, "none"),
        ({"where": "image_id in (select image_id from claims where support < 0.1) -- hm"}, "myth"),
        ({"where": "key in (with Few as (select min(key) from images) from few)"}, "cat"),
        ({"meaning": "red", "nearest": 1}, "bus"),
    ],
)
def test_a_filter_finds_its_images_in_order(reader, view, expected):
    assert names(reader, **view) == expected


def test_likeness_ranks_as_the_stored_embeddings_do(reader, template, ids):
    stored = f"select image_id, embedding from '{template}/store/scores/*/*.parquet'"
    vectors = {id: np.frombuffer(v, np.float16).astype(float) for id, v in table(template, stored)}
    cards = reader.find(ReviewFilter(like=ids["bus"])).cards
    assert cards[0].image_id == ids["bus"]
    assert [c.similarity for c in cards] == sorted((c.similarity for c in cards), reverse=True)
    exact = {id: vector @ vectors[ids["bus"]] for id, vector in vectors.items()}
    assert {c.image_id: c.similarity for c in cards} == pytest.approx(exact, abs=0.003)


def test_a_search_can_be_prepared_and_outlives_the_loss_of_its_copy(review, folder):
    review.prepare_search()
    [copy] = (folder / ".scratch/embeddings").iterdir()
    copy.unlink()
    assert names(review, meaning="red", nearest=1) == "bus"


@given(st.lists(st.floats(width=32, allow_infinity=False) | st.just(float("nan"))))
def test_the_quick_sort_is_numpys_stable_one(values):
    array = np.array(values, np.float32)
    order = selection._sorted(np.arange(len(array)), array)
    assert order.tolist() == np.argsort(array, kind="stable").tolist()


def test_a_page_can_start_at_an_image(reader, ids):
    page = reader.find(limit=2, around=ids["bus"])
    assert (page.total, page.offset, page.cards[1].image_id) == (9, 4, ids["bus"])


def test_a_list_in_use_outlasts_those_of_another_tab(reader):
    mine = reader.find(limit=1).listing
    for number in range(12):
        reader.find(ReviewFilter(nearest=number + 1), limit=1)
    assert reader.find(listing=mine).listing == mine

    recent = Recent(room=30)
    first, second, third = (recent.add(value, images=10) for value in "abc")
    recent.get(first)
    recent.add("d", images=10)
    assert [recent.get(name) for name in (first, second, third)] == ["a", None, "c"]


def test_a_picture_is_its_own_after_its_file_was_written_anew(review, folder, ids):
    [file] = (folder / "store/resized").glob("*/*.parquet")
    rows, pictures = pq.read_table(file), review._live.tables().pictures
    before = review.picture(ids["cat"])
    pictures._group.cache_clear()  # as other pictures' reads do
    pq.write_table(rows.take(list(reversed(range(len(rows))))), file)
    assert review.picture(ids["cat"]) == before


def test_an_image_has_its_texts_answers_doubts_and_copies(reader, ids):
    myth = reader.image(ids["myth"])
    texts = {text.writer: text for text in myth.texts}
    assert myth.card.caption == "ohwx, there is a dog."
    assert myth.text == texts["a"].offer == "there is a dog."
    doubted = [(p["text"], p["dropped"], p["invented"]) for p in texts["a"].pieces if p["doubts"]]
    assert doubted == [("unicorn", True, True)]
    assert texts["facts"].answer == {"subject": "bird", "style": "photo"}
    assert texts["facts"].offer is None
    cat = reader.image(ids["cat"])
    assert (cat.text, cat.texts[-1].caption) == ("a cat on a mat.", "Our cat.")
    copies = reader.image(ids["dog_copy"]).copies
    assert [card.image_id for card in copies] == [ids["dog"], ids["dog_copy"]]
    assert reader.image(ids["torn"]).card.error
    assert Image.open(io.BytesIO(reader.picture(ids["cat"], side=12))).size == (12, 8)


def test_a_draft_is_counted_with_its_prefix_and_shown_under_the_rules(reader):
    plain, ruled = reader.draft("a cat"), reader.draft("ohwx, a park")
    assert (plain.tokens, plain.limit, plain.reworded) == (6, 24, False)  # with start and end
    assert (ruled.final, ruled.reworded) == ("ohwx, a big park", True)
    assert reader.draft("a cat", variant="long").tokens == 4


@pytest.mark.parametrize(
    ("view", "cause"),
    [
        ({"variant": "short"}, "no variant 'short'. Choose from main, long"),
        ({"flag": "ugly"}, "no flag"),
        ({"like": "../1"}, "No image has the id"),
        ({"sort": "disagreement", "variant": "long"}, "two captioners"),
        ({"where": "wdth > 1"}, "(?s)wdth.*The columns are image_id"),
        ({"where": "width >"}, "syntax error"),
        ({"where": "key::integer > 1"}, "Conversion"),
        ({"where": "true; select 1"}, "one condition"),
        ({"where": "true; set threads = 9"}, "one condition"),
        ({"where": "true from images"}, "one condition"),
        ({"where": "exists (from read_text('captions.toml'))"}, r"cannot read read_text\(\)"),
        ({"where": "exists (from 'rows.csv')"}, "cannot read rows.csv"),
        ({"where": "exists (from query('from images'))"}, "cannot read query"),
        ({"where": "exists (from duckdb_databases)"}, "cannot read duckdb_databases"),
        ({"where": "exists (from stored.bookkeeping.build)"}, "cannot read stored.book"),
        (
            {"where": "exists (with duckdb_databases as (from duckdb_databases) from images)"},
            "cannot read duckdb_databases",
        ),
        ({"words": "\ud800"}, "not valid Unicode"),
        ({"where": "current_setting('threads') > 0"}, "cannot read current_setting"),
    ],
)
def test_a_wrong_filter_names_its_cause(reader, view, cause):
    with pytest.raises(UsageError, match=cause):
        names(reader, **view)


def test_duckdb_bars_a_file_that_the_parse_lets_through(reader, tmp_path):
    (file := tmp_path / "rows.csv").write_text("a\n1\n")
    named_as_a_cte = f"""exists (with "{file}" as (select 1) select 1) and exists (from "{file}")"""
    with pytest.raises(UsageError, match="disabled by configuration"):
        names(reader, where=named_as_a_cte)


@pytest.mark.slow
def test_a_costly_condition_is_stopped_and_the_next_one_works(reader, monkeypatch):
    endless = "(select sum(a.range * b.range) from range(9999999) a, range(9999999) b) > 0"
    with monkeypatch.context() as patch, pytest.raises(UsageError, match="stopped after"):
        patch.setattr(condition, "SECONDS", 0.3)
        names(reader, where=endless)
    with monkeypatch.context() as patch, pytest.raises(UsageError, match="too much memory"):
        patch.setattr(condition, "MEMORY", 1_000_000)
        names(reader, where=endless)
    assert names(reader, where="width < 20") == "tiny"
