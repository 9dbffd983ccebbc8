"""Saving, undoing and changing many images, beside other tabs, commands and runs."""

import dataclasses
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import duckdb
import pytest

from caption_assets import CaptionProject, Conflict, ReviewFilter, UsageError
from caption_assets.config.schema import Config, Variant
from caption_assets.project import Project
from caption_assets.review import plans, snapshot
from caption_assets.review.cards import editable
from caption_assets.steps.progress import Progress
from caption_assets.steps.workspace import Workspace
from caption_assets.system.locks import Lock, hold
from caption_assets.tables import build
from caption_assets.tables.wording import Wording
from caption_assets_tests.support import inline
from caption_assets_tests.support.commands import wait_for
from caption_assets_tests.support.projects import script_captioner, table

ALL, PETS = ReviewFilter(), ReviewFilter(label="pets")


def caption(review, id):
    return review.image(id).card.caption


def finals(review, variant="main"):
    cards = review.find(ReviewFilter(variant=variant, show="final")).cards
    return {card.image_id: card.caption for card in cards}


@pytest.mark.acceptance
@pytest.mark.parametrize("seed", range(6))
def test_the_overlay_answers_as_the_tables_do_once_they_have_the_edits(review, folder, ids, seed):
    rng, numbers = random.Random(seed), []
    texts = ["", "A zebra in a park.", "ohwx, A zebra.", "One zebra. " + "And more words. " * 9]
    CaptionProject(folder).edit([{"image_id": ids[n], "exclude": True} for n in ("cat", "tiny")])
    review.status()
    for name in ("cat", "tiny"):
        review.save(ids[name], exclude=False)
    for _ in range(12):
        id = rng.choice(sorted(set(ids.values()) - {ids["torn"], ids["tiny"]}))
        change = rng.choice(
            [{"caption": rng.choice(texts)}] * 3 + [{"exclude": rng.random() < 0.6}]
        )
        numbers.append(
            review.save(id, variant=rng.choice(["main", "main", "long"]), **change).number
        )
        if numbers[-1] and rng.random() < 0.2:
            review.undo(numbers[-1])

    views = [{}, {"show": "edited"}, {"show": "skipped"}, {"show": "lacking"}, {"flag": "any"}]
    views += [{"words": "zebra"}, {"words": "dog"}, {"sort": "worst"}, {"variant": "long"}]
    views += [{"where": "caption like '%zebra%' or skipped is not null"}]
    views += [{"where": "image_id in (select image_id from edits where variant = 'long')"}]
    overlaid = [review.find(ReviewFilter(**view)).cards for view in views]
    shown, before = (
        {name: finals(review, name) for name in ("main", "long")},
        review.status().tables,
    )
    build.build_tables(Workspace(Project.open(folder)), Progress())
    for name, captions in shown.items():
        built = f"select image_id, caption from final_variants where variant = '{name}'"
        assert captions == dict(table(folder, built))
    assert review.status().tables != before
    assert overlaid == [review.find(ReviewFilter(**view)).cards for view in views]


def test_the_second_of_two_savers_is_told_and_undo_spares_later_changes(review, folder, ids):
    cat, seen = ids["cat"], review.image(ids["cat"]).card.version
    with CaptionProject(folder).review(quiet=True) as other, ThreadPoolExecutor(2) as pool:
        savers = {"One.": review, "Two.": other}
        saves = [pool.submit(r.save, cat, caption=t, based_on=seen) for t, r in savers.items()]
        [won] = [each.result() for each in saves if not isinstance(each.exception(), Conflict)]
        assert caption(review, cat) == caption(other, cat) == won.cards[0].caption

        later = other.save(cat, caption="Three.")
        with pytest.raises(Conflict, match="changed again"):
            review.undo(won.number)
        review.save(cat, exclude=True)
        review.undo(later.number)  # the exclusion is another change, and stays
        review.undo(won.number)
    assert table(folder, "select caption, exclude from edits") == [(None, True)]


def test_what_cannot_be_an_edit_is_refused(review, ids):
    for id, text, cause in [
        (ids["torn"], "A cat.", "could be read"),
        (ids["cat"], "ohwx, ", "leave nothing"),
        (ids["cat"], "\ud800", "not valid Unicode"),
        ("0" * 32, "A cat.", "No image"),
    ]:
        with pytest.raises(UsageError, match=cause):
            review.save(id, caption=text)
    assert review.save(ids["cat"], caption=" ", exclude=False).number is None
    assert review.status().edits == 0


def test_a_listing_keeps_its_images_while_they_are_mended(review, ids):
    view = ReviewFilter(words="dog")
    first = review.find(view, limit=2)
    review.save(ids["myth"], caption="A horse.")
    [card] = review.find(view, offset=2, listing=first.listing).cards
    assert (card.caption, review.find(view).total) == ("ohwx, A horse.", 2)


def test_replacing_does_what_was_previewed_and_one_undo_takes_it_back(review, ids, monkeypatch):
    monkeypatch.setattr(snapshot, "_OVERLAY_BATCH", 1)
    before = finals(review)
    assert review.preview_replace(ALL, "ohwx", "x").images == 0
    assert review.preview_replace(ALL, "MAN", "x", match_case=True).images == 0
    assert review.preview_replace(ALL, "man", "x", whole_words=False).images == 3
    [(_, deleted)] = review.preview_replace(ALL, "woman", "").examples
    assert deleted == "ohwx, a walks a dog."
    emptied = review.preview_replace(ALL, "a bus and a man", "")
    assert (emptied.images, emptied.notes[0][-3:]) == (0, " 1.")

    preview = review.preview_replace(ALL, "man", r"\1 boy")
    expected = {
        ids["dog"]: r"ohwx, a \1 boy walks a dog in the big park.",
        ids["bus"]: r"ohwx, a bus and a \1 boy.",
    }
    assert {card.image_id: after for card, after in preview.examples} == expected
    late = review.save(ids["cat"], caption="A man.")  # it matches now, but was not previewed
    change = review.apply(preview.plan)
    assert finals(review) == before | expected | {ids["cat"]: "ohwx, A man."}
    with pytest.raises(Conflict, match="2 of these images have changed"):
        review.apply(preview.plan)

    review.undo(late.number)
    review.save(ids["bus"], caption="Mine.")
    undone = review.undo(change.number)
    assert (undone.images, undone.left) == (1, 1)
    assert finals(review) == before | {ids["bus"]: "ohwx, Mine."}
    monkeypatch.setattr(plans, "MOST_EDITS", 1)
    with pytest.raises(UsageError, match="takes at most 1"):
        review.preview_exclude(PETS)


def test_replacing_takes_words_as_the_rules_do_and_accents_in_either_form(review, ids):
    review.save(ids["cat"], caption="A man's man-made cafe\u0301. Don't.")
    view = ReviewFilter(words="CAF\u00c9")
    for old, expected in [
        ("man", ["ohwx, A x's man-made cafe\u0301. Don't."]),
        ("caf\u00e9", ["ohwx, A man's man-made x. Don't."]),
        ("don", []),
    ]:
        assert [after for _, after in review.preview_replace(view, old, "x").examples] == expected


def test_excluding_groups_of_copies_warns_of_the_kept_ones(reader):
    [note] = reader.preview_exclude(ReviewFilter(show="duplicates")).notes
    assert note.startswith("The kept ones go too") and note.endswith(" 1.")
    assert reader.preview_exclude(ReviewFilter(show="copies")).notes == []


def test_tables_that_cannot_be_taken_in_are_reported(review, folder, monkeypatch):
    def fail(_):
        raise duckdb.OutOfMemoryException("no room")

    monkeypatch.setattr(snapshot.Snapshot, "_index", fail)
    os.utime(folder / "captions.duckdb", (1, 1))
    assert all("no room" in review.status().problem for _ in range(2))
    assert review.find().total == 9


@pytest.mark.acceptance
def test_a_run_can_start_while_new_rules_are_applied(review, folder, ids, cli, monkeypatch):
    project, write, free = Project.open(folder), build._Build._write, []

    def try_the_lock(*arguments):
        with Lock(project.run_lock) as lock:
            free.append(lock.take())
        return write(*arguments)

    monkeypatch.setattr(build._Build, "_write", try_the_lock)
    cli.edit("ohwx, ", "sks, ")
    assert not review.status().running
    assert (free, caption(review, ids["cat"])) == ([True], "sks, a cat on a mat.")
    review.close()
    assert build.tables_are_current(Workspace(Project.open(folder)))


@pytest.mark.parametrize(("computed", "rest"), [(2, 100), (50, 500), (800, 1000)])
def test_a_refresh_that_only_waited_does_not_put_off_the_next(
    tmp_path, monkeypatch, computed, rest
):
    """Each takes 100 s of a clock that goes on by a second whenever it is read."""
    clock, starts = {"wall": 0, "cpu": 0}, []

    def tick():
        clock["wall"] += 1
        return clock["wall"]

    def refresh(*_):
        starts.append(clock["wall"])
        clock.update(wall=clock["wall"] + 99, cpu=clock["cpu"] + computed)

    monkeypatch.setattr(
        build, "time", Mock(time=time.time, monotonic=tick, process_time=lambda: clock["cpu"])
    )
    monkeypatch.setattr(build, "build_tables", refresh)
    config = Config(schedule={"refresh_seconds": 1e-5})
    with build.refreshing_tables(Project(tmp_path, config), Progress()):
        wait_for(lambda: len(starts) > 1)
    assert starts[1] - starts[0] == 100 + rest


def test_rules_that_would_undo_themselves_act_once_on_an_edit():
    wording = Wording(Variant(prefix="x, ", replace={"left": "right", "right": "left"}))
    for is_edit in (False, True):
        text = editable(wording, "x, a right hand", "a left hand", is_edit)
        assert wording.whole(wording.body(text)) == "x, a right hand"


def test_excluding_many_keeps_a_caption_saved_since_the_preview(review, ids):
    view = ReviewFilter(variant="long", label="wild")
    preview = review.preview_exclude(view)
    assert (preview.images, preview.notes[0][-3:]) == (4, " 1.")
    review.save(ids["bus"], caption="Mine.")
    review.apply(preview.plan)
    assert review.status().counts == {
        "ok": 4,
        "excluded": 4,
        "filter": 0,
        "rejected": 1,
        "pending": 0,
    }
    review.apply(review.preview_exclude(view, exclude=False).plan)
    assert (review.status().counts["filter"], caption(review, ids["bus"])) == (1, "ohwx, Mine.")


@pytest.mark.acceptance
def test_a_save_during_a_build_waits_for_nothing_and_reaches_the_next_reader(
    review, folder, ids, cli
):
    review.save(ids["cat"], caption="Before.")
    write = build._Build._write

    def save_meanwhile(*arguments):
        quality = write(*arguments)
        review.save(ids["bus"], caption="During.")  # the build holds its lock and the run's
        return quality

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(build._Build, "_write", save_meanwhile)
        build.build_tables(Workspace(Project.open(folder)), Progress())
    assert review.find(ReviewFilter(where="chosen_from = 'edit'")).total == 2
    edited = cli.sql("select caption from final_captions where chosen_from = 'edit' order by key")
    assert [row["caption"] for row in edited] == ["ohwx, Before.", "ohwx, During."]


@pytest.mark.acceptance
def test_it_keeps_up_with_a_run_and_with_the_config(review, folder, ids, cli, monkeypatch):
    project, listing = Project.open(folder), review.find().listing
    review.save(ids["cat"], caption="Mine.")
    cli.edit("ohwx, ", "sks, ")
    project.unbuilt.touch()
    with hold(project.run_lock, "", print):  # it leaves the building to the run
        assert review.status().running
        assert review.image(ids["bus"]).text == "a bus and a man."
    assert not review.status().running
    assert caption(review, ids["cat"]) == "sks, Mine."

    with project.config_file.open("a") as config:
        config.write(script_captioner("c").replace("metadata.c", "metadata.a"))
    assert inline.run(folder, monkeypatch) == []
    assert review.status().captioners[-1]["name"] == "c"
    assert review.find(ReviewFilter(captioner="c")).total == 7
    assert review.find(listing=listing).listing == listing

    project.config_file.write_text("[broken")
    assert "captions.toml" in review.status().problem
    assert review.find().total == 9


def test_a_project_without_tables_says_so(cli, photos):
    CaptionProject(cli.project).configure(photos)
    with CaptionProject(cli.project).review(quiet=True) as review:
        assert "There are no tables" in review.status().problem
        with pytest.raises(UsageError, match="caption-assets run"):
            review.find()


def test_a_redo_is_previewed_without_the_skipped(review, ids):
    review.save(ids["cat"], caption="Mine.")
    preview = review.preview_redo(ALL, "Again", captioner="b")
    assert (preview.images, [note[-3:] for note in preview.notes]) == (7, [" 2.", " 1."])
    with pytest.raises(UsageError, match="another prompt"):
        review.preview_redo(dataclasses.replace(ALL, variant="long"), "Long")


@pytest.mark.acceptance
def test_a_redo_that_fails_says_why(review, control):
    control.set(break_on_load=True)
    review.apply(review.preview_redo(PETS, "Again", captioner="b").plan)
    wait_for(lambda: review.status().redo["state"] != "running")
    redo = review.status().redo
    assert redo["state"] == "failed"
    assert "cursed" in redo["message"]
