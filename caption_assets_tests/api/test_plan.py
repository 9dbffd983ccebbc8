"""`try` and `estimate`."""

import html
import json
import shutil

import pytest

from caption_assets import CaptionProject, UsageError
from caption_assets.api.progress import TerminalProgress
from caption_assets.api.run import summarize
from caption_assets.cli.run import print_summary
from caption_assets.pipeline.graph import Graph
from caption_assets.pipeline.runner import run_steps
from caption_assets.project import Project
from caption_assets.steps.progress import Progress
from caption_assets.steps.scan.scan import scan
from caption_assets.steps.workspace import Workspace
from caption_assets_tests.support import fakes, inline
from caption_assets_tests.support.pictures import write_photos
from caption_assets_tests.support.projects import scripted, table
from caption_assets_tests.support.server import completion
from caption_assets_tests.support.sources import write_files


@pytest.fixture(autouse=True)
def _inline(monkeypatch):
    inline.use(monkeypatch)


def test_try_loads_each_model_once_and_saves_nothing(cli, photos, control, tmp_path):
    flags = [photos, "--model", fakes.MODEL, "--model", fakes.OTHER_MODEL, "--images", 5]
    flags += ["--prompt", "<b>a {label}", "--prompt", "plain", "--out", page := tmp_path / "t.html"]
    cli("try", *flags)
    calls = control.take("calls")
    assert (len(control.read("loads")), len(calls)) == (2, 20)
    assert len({call["image"][-8:].lower() for call in calls}) == 5
    assert not cli.project.exists()
    text = page.read_text()
    assert text.count("<img") == 5
    assert "<b>a " not in text
    assert all(call["image"].replace("<", "&lt;").replace(">", "&gt;") in text for call in calls)

    cli("try", *flags)
    assert [c["image"] for c in control.read("calls")] == [c["image"] for c in calls]
    page.write_text("mine")
    assert "no page of ours" in cli("try", *flags, code=2).err


def test_a_model_that_fails_is_an_error_of_try(cli, photos, control, tmp_path):
    control.set(refuse="")
    ran = cli("try", photos, "--model", fakes.MODEL, "--out", tmp_path / "t.html", code=1)
    assert "the model said no" in ran.err


def test_estimate_prices_only_what_is_left(cli, echo_flags, photos, control):
    def estimate(*flags):
        return json.loads(cli("estimate", "--json", "--images", 4, *flags).out)

    assert [step["images"] for step in estimate(*echo_flags[:5])["steps"]] == [12, 12]
    assert not cli.project.exists()
    cli("run", *echo_flags)
    assert "Nothing is left" in cli("estimate").out
    write_photos(photos, "dog/0.jpg", "dog/1.jpg")
    found = estimate("--price-per-hour", 3, "--gpus", 4, "--prompt", "new")
    assert [step["images"] for step in found["steps"]] == [2, 14]
    assert found["cost"] == pytest.approx([12 * hours for hours in found["hours"]])
    assert 0 < found["hours"][0] < found["hours"][1] < found["hours"][2]
    assert "cost" in cli("estimate", "--price-per-hour", 3, "--images", 4).out


@pytest.fixture
def recipe(cli, photos, control, tmp_path):
    """Drops the cats and a copy, and asks `long` only about the bees."""
    shutil.copy(photos / "ant/0.jpg", photos / "ant/copy.jpg")
    write_files(photos, {"bee/0.txt": "A bee's own words"})
    jobs = {
        "short": {"prompt": "see {label}", "variant": "short"},
        "long": {"prompt": "more on {captions.short}", "where": "short like '%bee%'"},
        "fused": {"prompt": "{source_text}: {captions.long}", "fallback_prompt": "{captions.long}"},
    }
    jobs["long"]["variant"] = "long"
    project = CaptionProject(cli.project)
    project.configure(
        photos,
        size=16,
        filter="label != 'cat' and width > 16 and duplicate_of is null",
        captioners={name: {"model": fakes.MODEL, **keys} for name, keys in jobs.items()},
        variants={"main": {"prefix": "ohwx, "}},
    )
    return project


def test_try_gives_what_a_run_of_the_recipe_gives(recipe, cli, tmp_path, monkeypatch):
    said = cli("try", "--out", page := tmp_path / "try.html").out
    tried = recipe.trial(quiet=True)
    assert not (cli.project / "store/shards").exists()
    assert [(c.captioner, c.asked) for c in tried.columns] == [
        ("short", 8),
        ("long", 4),
        ("fused", 4),
    ]
    assert {image.key: image.dropped_by for image in tried.sample if image.dropped_by} == {
        "ant/copy.jpg": ["duplicate_of is null"],
        **{f"cat/{n}.jpg": ["label != 'cat'"] for n in range(4)},
    }
    assert "4 fail label != 'cat', such as cat/0.jpg" in said

    assert inline.run(cli.project, monkeypatch) == []
    real = table(cli.project, "select key, variant, caption from final_variants")
    finals = [(i.key, name, text) for i in tried.sample for name, text in i.final.items() if text]
    assert sorted(finals) == sorted(real)
    assert any(text.startswith("ohwx, a bee's own words: more on see bee") for *_, text in real)
    assert all(text in html.unescape(page.read_text()) for *_, text in real)

    advice = summarize(Project.open(cli.project), TerminalProgress(True), True).advice
    assert sum("skipped by [filter]" in line for line in advice) == 2  # beside main's
    assert sum("After you loosen one" in line for line in advice) == 1


def test_try_compares_prompts_for_one_step_of_a_chain(recipe):
    with pytest.raises(UsageError, match="Which captioner is --prompt for"):
        recipe.trial(prompts=["a"], quiet=True)
    with pytest.raises(UsageError, match="cycle"):
        recipe.trial(prompts=["{captions.fused}"], captioner="long", quiet=True)
    tried = recipe.trial(prompts=["a {captions.short}", "b"], captioner="long", quiet=True)
    bee = [image.key for image in tried.sample].index("bee/1.jpg")
    starts = [(c.captioner, c.captions[bee].caption.split()[0]) for c in tried.columns]
    assert starts == [("short", "see"), ("long", "a"), ("long", "b"), ("fused", "a")]


def test_try_and_a_runs_summary_go_by_what_pruning_leaves(
    cli, control, tmp_path, capfd, monkeypatch
):
    rows = {"1.jpg": ("There is a dog. There is a unicorn.", ""), "2.jpg": ("A unicorn.", "")}
    scripted(cli.project, tmp_path / "in", rows)
    project = CaptionProject(cli.project)
    pruning = {"verify": "prune", "verify_with": fakes.DOUBTER}
    project.configure(captioners={"a": pruning, "b": None}, trigger="ohwx")
    assert [column.flagged for column in project.trial(quiet=True).columns] == [0.5]

    assert inline.run(cli.project, monkeypatch) == []
    print_summary(summarize(Project.open(cli.project), TerminalProgress(True), True), cli.project)
    lines = capfd.readouterr().out.splitlines()
    shown = [line.split(maxsplit=2)[2].strip() for line in lines if line[1:].startswith(".jpg")]
    assert shown == ["ohwx, there is a dog.", "A unicorn."]


def test_try_shows_a_schemas_answers(photos, tmp_path, server):
    server.reply = lambda *_: completion('{"legs": 6}')
    schema = {"type": "object", "properties": {"legs": {"type": "integer"}}}
    tried = CaptionProject(tmp_path / "none").trial(
        photos, endpoint=server.url, schema=schema, images=2, out=tmp_path / "t.html", quiet=True
    )
    assert [each.answer for each in tried.columns[0].captions] == [{"legs": 6}] * 2
    assert "<th>legs</th>" in tried.page.read_text()


def test_estimate_counts_what_the_conditions_let_through(recipe, cli):
    def left():
        return {s.name: (s.images, s.share) for s in recipe.estimate(quiet=True).steps}

    share = pytest.approx(4 / 13)
    chain = {"long": (4, share), "fused": (4, share)}
    assert left() == {"resize": (13, None), "short": (8, pytest.approx(8 / 13)), **chain}
    scan(workspace := Workspace(Project.open(cli.project)), Progress())
    prepared = {"resized_images", "filtered_images"}
    list(run_steps(Graph(workspace), workspace.shards(), Progress(), list, selected=prepared))
    assert left() == {"resize": (0, None), "short": (8, None), **chain}
    with pytest.raises(UsageError, match="Raise --images, or loosen"):
        recipe.estimate(filter="width > 9999", quiet=True)
