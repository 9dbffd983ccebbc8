"""`[filter] where` and `[similarity]`: who is captioned, and what that costs."""

import functools
import json
import random
import re
import shutil

import numpy as np
import pytest
from PIL import Image, ImageFilter

from caption_assets import CaptionProject, UsageError
from caption_assets.defs.specs import OWN
from caption_assets.pipeline.graph import Graph
from caption_assets.pipeline.runner import run_steps
from caption_assets.project import Project
from caption_assets.steps.progress import Progress
from caption_assets.steps.resize import resize_shard
from caption_assets.steps.scan.scan import scan
from caption_assets.steps.workspace import Workspace
from caption_assets.store.captions import ShardCaptions
from caption_assets.store.filtered import PICTURES_FILE
from caption_assets.tables import build
from caption_assets_tests.defs.test_automation import Ticks
from caption_assets_tests.support import fakes, inline
from caption_assets_tests.support.catalog import shown
from caption_assets_tests.support.pictures import encode
from caption_assets_tests.support.projects import project, table
from caption_assets_tests.support.sources import write_files

UNIQUE = "sharpness > 20 and duplicate_of is null"
COPIES = """select images.key, kept.key from images
    join images kept on kept.image_id = images.duplicate_of"""
LISTED = """select duplicates.key, kept.key from duplicates
    join images kept on kept.image_id = duplicates.duplicate_of"""


def photo(seed, width=96, blur=0, tint=(0, 0, 0)):
    """Sharp, as it has grain."""
    rng = np.random.default_rng(seed)
    blocks = Image.fromarray(rng.integers(0, 128, (12, 12, 3), dtype=np.uint8))
    scene = np.asarray(blocks.resize((width, width * 2 // 3))) + tint
    grain = rng.normal(0, 4, (*scene.shape[:2], 1))
    image = Image.fromarray((scene + grain).clip(0, 255).astype(np.uint8))
    return encode(image.filter(ImageFilter.GaussianBlur(blur)), quality=90)


class Filtered:
    """A project with two images in a shard. Its captioner's prompt is each image's label."""

    def __init__(self, folder, control, patch):
        self.folder, self.photos = folder / "project", folder / "in"
        self.api, self._control, self._patch = CaptionProject(self.folder), control, patch

    def add(self, **files):
        write_files(self.photos, {f"{name}/x.jpg": data for name, data in files.items()})

    def set(self, where, more=""):
        settings = f"[filter]\nwhere = {json.dumps(where)}\n" if where else ""
        settings += f'{more}\n[score]\nenabled = true\nmodel = "{fakes.JUDGE}"'
        project(self.folder, self.photos, "{label}", settings, "shard_size = 2")

    def run(self):
        """The labels of the images that the captioner got, and how many were embedded."""
        assert inline.run(self.folder, self._patch) == []
        embedded = sum(call["embedded"] for call in self._control.take("scored"))
        return "".join(sorted(call["prompt"] for call in self._control.take("calls"))), embedded

    def labels(self, sql):
        return "".join(sorted(key[0] for (key,) in table(self.folder, sql)))

    def copies(self):
        found = sorted(table(self.folder, COPIES))
        assert found == sorted(table(self.folder, LISTED))
        return {copy[0]: kept[0] for copy, kept in found}

    def reasons(self):
        status = self.api.status(scan=False, quiet=True)
        return [(r.condition, r.images, r.nulls, r.examples) for r in status.skip_reasons]


@pytest.fixture
def filtered(cli, tmp_path, control, monkeypatch):
    return Filtered(tmp_path, control, monkeypatch)


def test_no_model_gets_junk_and_loosening_costs_only_what_it_lets_in(filtered, cli, tmp_path):
    blank = encode(Image.new("RGB", (64, 64), "white"))
    filtered.add(a=photo(0), b=photo(1, blur=3), c=blank, d=photo(3), e=photo(4))
    write_files(filtered.photos, {f"{name}/x.txt": "<b>Alt</b> text." for name in "abce"})
    filtered.set("sharpness > 20 and entropy > 1 and source_text like '<b>%'")
    assert filtered.run() == ("ae", 2)
    filtered.api.edit([{"key": "e/x.jpg", "exclude": True}], quiet=True)
    assert filtered.labels("select key from images where skipped = 'filter'") == "bcd"
    assert filtered.reasons() == [
        ("sharpness > 20", 2, 0, ["b/x.jpg", "c/x.jpg"]),
        ("entropy > 1", 1, 0, ["c/x.jpg"]),
        ("source_text like '<b>%'", 1, 1, ["d/x.jpg"]),
        (None, 1, 0, ["e/x.jpg"]),
    ]
    said = cli("status").out
    assert "4 of the 5 are skipped:\n  2 fail sharpness > 20: b/x.jpg, c/x.jpg\n" in said
    assert "1 fail source_text like '<b>%' (null for 1): d/x.jpg" in said
    page = filtered.api.report(tmp_path / "report.html", quiet=True).page.read_text()
    sections = re.findall('<section class="skipped">(.*?)</section>', page, re.S)
    assert [each.count("<img src=") for each in sections] == [2, 1, 1, 1]
    assert "like &#39;&lt;b&gt;%&#39;" in sections[2]
    assert "entropy <b>0</b>" in sections[1]

    filtered.set("entropy > 1")
    assert filtered.run() == ("bd", 2)
    assert filtered.labels("select key from captions where score is not null") == "abde"


def test_the_copy_that_is_kept_is_the_largest_that_nothing_else_skips(filtered):
    blank, other = (encode(Image.new("RGB", (64, 64), colour)) for colour in ("white", "black"))
    filtered.add(a=photo(0, 192, blur=5), b=blank, c=photo(0, 72), d=other, e=photo(0), f=blank)
    filtered.set(UNIQUE)
    assert filtered.run() == ("e", 1)
    assert filtered.copies() == {"a": "e", "c": "e", "f": "b"}

    filtered.api.edit([{"key": "e/x.jpg", "exclude": True}], quiet=True)
    assert filtered.copies() == {"a": "c", "e": "c", "f": "b"}
    filtered.add(g=photo(0, 120))
    assert filtered.run() == ("g", 1)
    assert filtered.copies() == {"a": "g", "c": "g", "e": "g", "f": "b"}


def test_a_run_of_one_shard_resizes_all_and_new_images_leave_the_others_done(filtered, control):
    def graph():
        scan(workspace := Workspace(Project.open(filtered.folder)), Progress())
        return Graph(workspace)

    def filter_only(graph, index):
        shards = [graph.workspace.shards()[index]]
        outcomes = run_steps(graph, shards, Progress(), lambda: None, selected=["filtered_images"])
        assert {(each.shard, each.error) for each in outcomes} == {(shards[0].key, None)}
        return graph.filter.rows(shards[0])["skipped"].to_pylist()

    def done(graph):
        return [states["filtered_images"].done for states in graph.survey().values()]

    filtered.add(a=photo(0), b=photo(1), c=photo(2), d=photo(1, 120))
    filtered.set(UNIQUE)
    assert filter_only(graph(), 0) == [None, "filter"]
    assert filter_only(graph(), 1) == [None, None]
    filtered.add(e=photo(2, 120))
    assert done(graph()) == [True, True, False]
    filter_only(graph(), 2)
    assert done(graph()) == [True, False, True]
    assert not control.read("loads") + control.read("scored")


def test_a_phrase_filters_and_a_new_one_embeds_no_image(filtered, control):
    filtered.add(a=photo(0, tint=(120, 0, 0)), b=photo(1, tint=(0, 0, 120)), c=photo(2))
    filtered.set("similarity_Red < 0.8", '[similarity]\nRed = "all red"')
    assert filtered.run() == ("bc", 3)
    filtered.set("similarity_blue < 0.8", '[similarity]\nRed = "all red"\nblue = "a blue one"')
    assert filtered.api.status(quiet=True).next_run[0] == "embed the phrase 'a blue one'"
    assert filtered.run() == ("a", 0)
    assert filtered.labels("select key from final_captions") == "ac"
    colour = np.asarray(Image.open(filtered.photos / "b/x.jpg")).mean((0, 1))
    found = table(
        filtered.folder, "select similarity_red, similarity_blue from images order by key"
    )
    assert found[1] == pytest.approx(colour[::2] / np.linalg.norm(colour), abs=0.01)


@pytest.mark.parametrize(
    ("where", "problem"),
    [
        ("sharpnes > 20", "sharpnes.*\nThe columns are .* sharpness"),
        ("similarity_cat > 0", "similarity_cat"),
        ("skipped is null", "skipped"),
        ("sharpness >", "not one SQL condition"),
        ("sharpness", "must be true or false"),
        ("source_score > 0", "scoring model, and that is turned off"),
    ],
)
def test_a_wrong_condition_is_refused_with_the_graph(tmp_path, where, problem):
    project(tmp_path, tmp_path, more=f'[score]\nenabled = false\n[filter]\nwhere = "{where}"')
    with pytest.raises(UsageError, match=problem):
        Graph(Workspace(Project.open(tmp_path)))


@pytest.mark.acceptance
def test_prepare_shows_the_effect_and_embeds_with_no_captioner(filtered, cli, control, monkeypatch):
    inline.use(monkeypatch)
    filtered.add(a=photo(0, tint=(120, 0, 0)), b=photo(1, blur=3), c=photo(2), d=photo(2))
    filtered.set(UNIQUE, '[similarity]\nred = "red"')
    assert "2 of the 4 are skipped:\n  1 fail sharpness > 20: b/x.jpg" in cli("prepare").out
    assert not control.read("scored")
    summary = json.loads(cli("prepare", "--score", "--json").out)
    assert (summary["skipped"], len(control.take("scored"))) == ({"filter": 2, "excluded": 0}, 2)
    assert filtered.labels("select key from images where similarity_red > 0.8") == "a"
    assert [hit.key for hit in filtered.api.search("red", quiet=True)] == ["a/x.jpg", "c/x.jpg"]
    assert not control.read("loads")
    assert "2 of the 4 have a final caption" in cli("run").out
    assert not any(call["embedded"] for call in control.read("scored"))

    # The last image of a shard goes, and with it the reason to drop its copy in another.
    filtered.add(e=photo(0, 120, tint=(120, 0, 0)))
    cli("run")
    assert filtered.labels("select key from final_captions") == "ce"
    shutil.rmtree(filtered.photos / "e")
    cli("run")
    assert filtered.labels("select key from final_captions") == "ac"
    assert "Nothing is left to do" in cli("status").out
    assert [item.kind for item in filtered.api.gc(quiet=True).items] == ["removed"]
    filtered.set(None)
    assert "leftovers" in [item.kind for item in filtered.api.gc(delete=True, quiet=True).items]
    assert not cli.stamps("steps/filtered_images/*/*")


@pytest.mark.acceptance
def test_dagster_shows_and_launches_what_a_change_in_another_shard_lets_in(filtered, monkeypatch):
    def run(request):
        job = ticks.definitions().resolve_job_def("caption")
        assert job.execute_in_process(instance=ticks.instance, tags=request.tags).success

    def rows():
        return [shown(ticks.instance, name) for name in ("filtered_images", "captions/echo")]

    inline.use(monkeypatch)
    filtered.add(a=photo(0), b=photo(1), c=photo(2), d=photo(1, 120))
    filtered.set(UNIQUE, '[schedule]\ncron = "0 2 * * *"')
    with (ticks := Ticks(filtered.folder)).instance:
        ticks.schedule()
        run(*ticks.sensor("launch_missing"))
        assert (rows(), ticks.launched()) == (["MM", "MM"], [])
        events = ticks.instance.fetch_materializations(OWN.asset("filtered_images"), 9).records
        counts = {e.partition_key: e.asset_materialization.metadata for e in events}["000000"]
        assert [counts[n].value for n in ("kept", "fails duplicate_of is null")] == [1, 1]

        shutil.rmtree(filtered.photos / "d")
        ticks.schedule()
        assert rows() == ["M.", "M."]
        run(*ticks.sensor("launch_missing"))
        assert rows() == ["MM", ".M"]
        run(*ticks.sensor("launch_missing"))
        assert (rows(), ticks.launched()) == (["MM", "MM"], [])
    assert filtered.labels("select key from final_captions") == "abc"


@pytest.mark.acceptance
def test_an_image_that_crashes_the_scorer_is_null_and_holds_up_no_other(filtered, control):
    filtered.add(a=photo(0), b=photo(1), c=photo(2))
    write_files(filtered.photos, {"a/x.txt": "A text.", "b/x.txt": "Poison.", "c/x.txt": "Text."})
    filtered.set("source_score > 0 and duplicate_of is null", "[compute]\nretry_seconds = 0")
    control.set(unscorable="Poison")
    assert filtered.run()[0] == "ac"
    assert filtered.reasons()[0] == ("source_score > 0", 1, 1, ["b/x.jpg"])
    assert filtered.api.status(quiet=True).next_run == []


@pytest.mark.acceptance
def test_no_duplicate_is_judged_while_a_shard_cannot_be_resized(filtered, control, monkeypatch):
    def failing(workspace, shard, *rest):
        if shard.key == "000001":
            raise OSError("the disk is away")
        resize_shard(workspace, shard, *rest)

    filtered.add(a=photo(0), b=photo(1), c=photo(1, 120))
    filtered.set(UNIQUE, "[compute]\nretry_seconds = 0")
    with monkeypatch.context() as patch:
        patch.setattr("caption_assets.steps.resize.resize_shard", failing)
        problems = inline.run(filtered.folder, patch)
    assert "duplicate_of takes all shards, and of shard 000001 it lacks resized" in problems[0]
    assert not control.read("calls")
    assert filtered.run() == ("ac", 2)


@pytest.mark.acceptance
@pytest.mark.parametrize("seed", range(3))
def test_any_history_ends_as_a_fresh_project_does(filtered, tmp_path, control, monkeypatch, seed):
    monkeypatch.setattr(build, "_MOST_CHANGED", 99)  # so that a small project is updated too
    rng, names = random.Random(seed), iter("abcdefghijklmnopqrstuvwxyz")
    conditions = [UNIQUE, "duplicate_of is null", "sharpness > 20", None]
    conditions += [f"similarity_red < 0.65 and {UNIQUE}", "width > 100 or duplicate_of is null"]
    where, excluded, asked = UNIQUE, set(), ""
    rows = """select key, skipped, images.duplicate_of, kind, caption, score from images
        left join duplicates using (key) left join final_captions using (key) order by key"""

    def add():
        scene, blur = rng.randrange(4), rng.choice([0, 0, 4])
        made = photo(scene, rng.choice([72, 96, 120]), blur, (30 * scene, 0, 0))
        filtered.add(**{next(names): made})

    def exclude(user, keys, value=True):
        user.api.edit([{"key": key, "exclude": value} for key in keys], quiet=True)

    settings = functools.partial(Filtered.set, more='[similarity]\nred = "red"')
    for _ in range(6):
        add()
    for number in range(8):
        settings(filtered, where)
        if rng.random() < 0.5:
            inline.run(filtered.folder, monkeypatch, interrupt=rng)
            control.take("calls")  # those that were not stored are made again
        asked += filtered.run()[0]
        assert len(asked) == len(set(asked))
        assert filtered.api.status(quiet=True).next_run == []
        fresh = Filtered(tmp_path / str(number), control, monkeypatch)
        fresh.photos = filtered.photos
        settings(fresh, where)
        fresh.run()
        if excluded:
            exclude(fresh, excluded)
            fresh.run()
        assert table(filtered.folder, rows) == table(fresh.folder, rows), (number, where)

        key = rng.choice(sorted(f"{each.name}/x.jpg" for each in filtered.photos.iterdir()))
        change = rng.choice(["add", "remove", "exclude", "filter"])
        if change == "add":
            add()
        elif change == "remove":
            shutil.rmtree(filtered.photos / key[0])
            excluded -= {key}
        elif change == "exclude":
            excluded ^= {key}
            exclude(filtered, [key], key in excluded)
        else:
            where = rng.choice(conditions)


def test_until_a_changed_filter_is_applied_the_captions_count_and_are_held_back(filtered):
    filtered.add(a=photo(0), b=photo(1, blur=3), c=photo(2))
    filtered.set("sharpness > 20")
    filtered.run()
    filtered.set("similarity_red < 0.1", '[similarity]\nred = "red"')
    status = filtered.api.status(quiet=True)
    assert "caption up to 1 images with echo, after the filter" in status.next_run
    assert status.captioners["echo"]["ok"] == 2
    build.build_tables(Workspace(Project.open(filtered.folder)), Progress())
    assert filtered.labels("select key from final_captions") == ""


def test_an_exclusion_that_the_filter_has_yet_to_see_takes_no_other_caption_away(filtered):
    filtered.add(a=photo(0), b=photo(1), c=photo(2))
    filtered.set(UNIQUE)
    filtered.run()
    filtered.add(d=photo(3))  # scanned and not resized, so that no copies can be looked for
    scan(Workspace(Project.open(filtered.folder)), Progress())
    filtered.api.edit([{"key": "a/x.jpg", "exclude": True}], quiet=True)
    assert filtered.labels("select key from final_captions") == "bc"


def test_a_filter_that_only_the_tables_applied_leaves_no_rows_for_status_to_read(
    filtered, monkeypatch
):
    filtered.add(a=photo(0), b=photo(1, blur=3))
    filtered.set(None)
    filtered.run()
    for where, ok in (("sharpness > 20", 1), (None, 2)):
        filtered.set(where)
        build.build_tables(Workspace(Project.open(filtered.folder)), Progress())
        with monkeypatch.context() as patch:
            patch.delattr(ShardCaptions, "read")
            assert filtered.api.status(quiet=True).captioners["echo"]["ok"] == ok


@pytest.mark.parametrize("lost", [[], ["000000"]])
def test_one_run_mends_the_damaged_hashes_of_all_shards(filtered, lost):
    filtered.add(a=photo(0), b=photo(0, 72))
    filtered.set(UNIQUE, "[compute]\nretry_seconds = 0")
    filtered.run()
    file = filtered.folder / "store" / PICTURES_FILE
    file.write_bytes(b"PAR1" + bytes(99) + file.read_bytes()[103:])
    for key in lost:
        file.with_stem(key).unlink()
    if not lost:
        filtered.add(c=photo(1))
    assert filtered.run()[0] == ("" if lost else "c")
    assert filtered.copies() == {"b": "a"}


def test_a_filter_that_drops_everything_loads_no_captioner(filtered, control):
    filtered.add(a=photo(0))
    filtered.set("sharpness > 999")
    assert filtered.run() == ("", 0)
    assert not control.read("loads")
    assert filtered.api.status(quiet=True).next_run == []
