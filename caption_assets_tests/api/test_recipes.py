"""`--recipe`, and flags in a project whose captioners have different jobs."""

import io
import json
import re
import sys
from importlib import resources

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from caption_assets import CaptionProject, UsageError
from caption_assets.api.configure import configure, unsaved_project
from caption_assets.config.overrides import Overrides
from caption_assets.config.recipes import NAMES
from caption_assets.project import Project
from caption_assets_tests.support import fakes, inline
from caption_assets_tests.support.projects import table

TEXT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
SERVER = "http://127.0.0.1:1/v1"  # only saved


class Folder:
    """A project that is configured with no model being looked up."""

    def __init__(self, path, photos):
        self.path, self.file, self._photos = path, path / "captions.toml", photos

    def __call__(self, *models, **keywords):
        said, flags = [], Overrides.parse([self._photos], list(models), keywords)
        configure(self.path, flags, said.append, pin_models=False)
        return said

    @property
    def config(self):
        return Project.open(self.path).config

    def each(self, key):
        return {c.name: getattr(c, key) for c in self.config.captioners}

    def edit(self, old, new):
        text = self.file.read_text()
        assert old in text
        self.file.write_text(text.replace(old, new, 1))

    def refuses(self, message, *models, **keywords):
        before = self.file.read_bytes()
        with pytest.raises(UsageError, match=re.compile(message, re.DOTALL)):
            self(*models, **keywords)
        assert self.file.read_bytes() == before


@pytest.fixture
def folder(cli, photos):
    return Folder(cli.project, photos)


@pytest.mark.parametrize("name", NAMES)
def test_a_recipe_is_written_with_its_comments_and_once(folder, name):
    folder("smolvlm2-256m", recipe=name, trigger="ohwx dog")
    source = resources.files("caption_assets.config.recipes").joinpath(f"{name}.toml").read_text()
    assert [c for c in re.findall(r"# .*", source) if c not in folder.file.read_text()] == []
    assert {c.model for c in folder.config.captioners if c.image} == {"smolvlm2-256m"}
    assert {v.prefix for v in folder.config.variants.values()} == {"ohwx dog, "}

    folder.edit('\nprompt = "', '\nprompt = "Mine. ')
    folder.edit('"ohwx dog, "', '"a photo of ohwx dog, "')
    edited = folder.file.read_bytes()
    [note] = folder("smolvlm2-256m", recipe=name, trigger="ohwx dog")
    assert "holds the trigger word already" in note
    assert folder.file.read_bytes() == edited


def test_lora_needs_its_trigger_word_only_the_first_time(folder):
    with pytest.raises(UsageError, match='--trigger "ohwx dog"'):
        folder(recipe="lora")
    assert not folder.path.exists()
    folder(recipe="lora", trigger="ohwx dog, ")
    assert folder(recipe="lora") == []
    assert folder(trigger="sks") == ["captions.toml: variants.main.prefix: 'ohwx dog, ' -> 'sks, '"]
    folder(trigger="")
    assert folder.config.variants["main"].prefix == ""


@settings(max_examples=5)
@given(word=st.text(min_size=1).filter(lambda text: text.strip() == text.strip(", ") == text))
def test_any_trigger_word_survives_the_file(folder, word):
    folder.file.unlink(missing_ok=True)
    folder(fakes.MODEL, recipe="lora", trigger=word)
    assert folder.config.variants["main"].prefix == f"{word}, "


def test_try_sets_a_projects_captioners_aside_for_another_recipe(folder):
    folder("smolvlm2-256m", recipe="text-to-image")
    flags = Overrides.parse([], [fakes.MODEL], {"recipe": "lora"})
    config = unsaved_project(folder.path, flags).config
    assert [(c.name, c.model) for c in config.captioners] == [("caption", fakes.MODEL)]
    assert (config.filter.where, config.variants["main"].flags) == (None, ())
    assert folder.config.recipe == "text-to-image"


def test_model_changes_the_vision_captioners_and_nothing_else(folder):
    folder("smolvlm2-256m", recipe="text-to-image")
    before = folder.file.read_text()
    folder("qwen3-vl-2b")
    assert folder.file.read_text() == before.replace("smolvlm2-256m", "qwen3-vl-2b")
    assert folder.each("model")["fused"] == TEXT_MODEL
    folder.refuses("give it once", "smolvlm2-256m", "smolvlm2-500m")

    assert len(folder("joycaption", captioner="long")) == 1
    folder.refuses("Which captioner is --model for.*short.*long", "smolvlm2-256m")
    assert folder("qwen3-vl-2b", recipe="text-to-image") == []


def test_an_endpoint_serves_a_new_recipe_whole_and_of_a_local_one_the_vision_steps(folder):
    folder("big", recipe="text-to-image", endpoint=SERVER)
    assert {(c.model, c.endpoint) for c in folder.config.captioners} == {("big", SERVER)}
    folder(endpoint=f"{SERVER}/moved")
    assert set(folder.each("endpoint").values()) == {f"{SERVER}/moved"}

    folder.file.unlink()
    folder("smolvlm2-256m", recipe="text-to-image")
    local = folder.config
    folder("big", endpoint=SERVER)
    assert [name for name, url in folder.each("endpoint").items() if not url] == ["fused"]
    folder("smolvlm2-256m")
    assert folder.config == local


@pytest.mark.parametrize(("model", "verify"), [("smolvlm2-256m", "prune"), (fakes.MODEL, "off")])
def test_a_recipe_prunes_long_captions_where_that_is_cheap(folder, model, verify):
    folder(model, recipe="alt-text")
    assert folder.each("verify") == {"alt": "off", "description": verify}


def test_a_recipe_takes_the_place_of_no_captioner_that_was_used_or_edited(
    folder, monkeypatch, control
):
    folder(fakes.MODEL, prompt="mine")
    folder.refuses("captioners echo already.*--project", recipe="alt-text")
    folder(captioners={"echo": {"prompt": None}})
    inline.run(folder.path, monkeypatch)
    folder.refuses("captioners echo already", recipe="alt-text")
    said = folder(fakes.MODEL, recipe="alt-text", captioners={"echo": None})
    assert "captions.toml: removed captioner echo (its results stay)" in said
    folder.refuses("already", recipe="lora", trigger="a")


def test_a_recipe_after_prepare_keeps_the_model_and_the_filter(folder):
    folder("smolvlm2-256m", filter="width > 9")
    said = folder(recipe="text-to-image")
    assert "smolvlm2_256m" not in folder.each("model")
    assert folder.each("model")["short"] == "smolvlm2-256m"
    assert folder.config.filter.where == "width > 9"
    assert "keeps its filter.where" in said[-1]


def test_a_flag_that_would_make_captioners_alike_needs_a_name(folder):
    folder("smolvlm2-256m", recipe="text-to-image")
    for key, value in {
        "prompt": "x",
        "max_new_tokens": 9,
        "start_with": "A",
        "image": True,
    }.items():
        flag = key.replace("_", "-")
        folder.refuses(f"Which captioner is --{flag} for.*long.*fused.*--captioner", **{key: value})
    folder.refuses("so give one of those", captioner="long", size=64)
    before = folder.each("prompt")
    folder(prompt="x", captioner=["short", "long"])
    assert folder.each("prompt") == before | {"short": "x", "long": "x"}
    folder(temperature=0.5, batch_size=2, captioners={"long": {"batch_size": 1}})
    folder(batch_size=3)
    assert {(c.temperature, c.batch_size) for c in folder.config.captioners} == {(0.5, 3)}


def test_several_prompts_are_kept_without_a_recipe_too(folder):
    folder(captioners={name: {"model": "smolvlm2-256m", "prompt": name} for name in "ab"})
    folder.refuses("Which captioner is --prompt for", prompt="x")
    folder("smolvlm2-500m")
    assert [(c.model, c.prompt) for c in folder.config.captioners] == [
        ("smolvlm2-500m", "a"),
        ("smolvlm2-500m", "b"),
    ]


def without_dagster(patch):
    def execute(project, *_, **__):
        assert inline.run(project.folder, patch) == []

    patch.setattr("caption_assets.api.run._execute", execute)


def test_a_terminal_is_asked_and_a_script_gets_the_list(cli, folder, control, monkeypatch):
    without_dagster(monkeypatch)
    folder(captioners={name: {"model": fakes.MODEL, "prompt": f"say {name}"} for name in "ab"})
    assert "  b  say b\n" in cli("run", "--prompt", "x", code=2).err
    monkeypatch.setattr("caption_assets.cli.app.is_interactive", lambda: True)
    assert json.loads(cli("run", "--prompt", "x", "--json", code=2).out)["error"]["exit_code"] == 2
    monkeypatch.setattr(sys, "stdin", io.StringIO("c\n2\n"))
    assert "There is no 'c'" in cli("run", "--prompt", "x").err
    assert folder.each("prompt") == {"a": "say a", "b": "x"}


def test_a_redo_names_its_job_and_competes_in_that_variant(folder, control, monkeypatch):
    without_dagster(monkeypatch)
    jobs = {
        "notes": {"prompt": "notes", "output": False},
        "short": {"prompt": "short"},
        "long": {"prompt": "long {label} {captions.notes}", "variant": "long"},
    }
    folder(captioners={name: {"model": fakes.MODEL, **keys} for name, keys in jobs.items()})
    control.set(empty="long bee")
    inline.run(folder.path, monkeypatch)
    project, lacking = CaptionProject(folder.path), "chosen_from is null"
    for keywords, message in (
        ({}, "Which captioner's images.*\n  short.*\n  long"),
        ({"captioner": "notes"}, "gives no final caption"),
        ({"variant": "lang"}, "There are main, long"),
        ({"variant": "main", "captioner": "long"}, "not of the variant main"),
    ):
        with pytest.raises(UsageError, match=message):
            project.redo(lacking, model=fakes.OTHER_MODEL, quiet=True, **keywords)
    assert project.redo(lacking, model=fakes.OTHER_MODEL, captioner="short").images == 0
    assert project.redo(lacking, model=fakes.OTHER_MODEL, variant="long").images == 4
    chosen = "select variant, chosen_from, count(*), min(caption)[:14] from final_variants"
    assert table(folder.path, f"{chosen} group by all order by all")[:2] == [
        ("long", "long", 8, "long ant notes"),
        ("long", "long_redo", 4, "LONG BEE NOTES"),
    ]
    assert table(folder.path, "select distinct chosen_from from final_captions") == [("short",)]


@pytest.mark.parametrize(
    ("keywords", "timed"),
    [
        ({}, ["short", "long", "facts"]),
        ({"workload": "short"}, ["bench"]),
        ({"models": ["smolvlm2-500m", "qwen3-vl-2b"]}, ["smolvlm2_500m", "qwen3_vl_2b"]),
    ],
)
def test_bench_times_a_recipes_vision_captioners(folder, monkeypatch, keywords, timed):
    folder("smolvlm2-256m", recipe="text-to-image")
    monkeypatch.setattr("caption_assets.bench.race._race", lambda _, captioner, *rest: captioner)
    raced = CaptionProject(folder.path).bench(images=1, quiet=True, **keywords)
    assert [(c.name, c.variant) for c in raced] == [(name, None) for name in timed]
