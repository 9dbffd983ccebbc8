"""`CaptionProject.configure`: every key, and captioners and sources by name."""

import inspect
import json
import re
import tomllib
from typing import Literal, get_args, get_origin

import pytest

from caption_assets import CaptionProject, UsageError
from caption_assets.cli.run import run
from caption_assets.config.overrides import SETTINGS
from caption_assets.config.schema import CaptionerSettings, Config, Section, SourceSettings, Variant
from caption_assets.project import Project
from caption_assets_tests.support import fakes


@pytest.fixture
def project(tmp_path, photos, monkeypatch):
    monkeypatch.chdir(tmp_path)
    made = CaptionProject("project")
    made.configure(photos, models=[fakes.MODEL], prompt="first")
    return made


def config(project):
    return Project.open(project.folder).config


def text(project):
    return (project.folder / "captions.toml").read_text()


def every_key():
    lists = {"sources": SourceSettings, "captioners": CaptionerSettings}
    for name, field in Config.model_fields.items():
        if isinstance(field.default, Section) or name in lists:
            fields = lists.get(name, type(field.default)).model_fields
            yield from ((name, key, info) for key, info in fields.items() if key != "schema")
        elif name not in ("recipe", "similarity", "variants"):  # as `schema`, tested below
            yield "", name, field


def another_value(old, field):
    """A valid one, for a key that holds a bool, a choice or a number."""
    types = [field.annotation, *get_args(field.annotation)]
    if choices := [c for t in types if get_origin(t) is Literal for c in get_args(t)]:
        return next(choice for choice in choices if choice != old)
    if bool in types:
        return not old
    if float in types:
        return old / 2 if old else 1.5
    return old + 1 if old is not None else 1000 if field.metadata[0].ge > 1 else 2


def test_every_key_of_the_schema_can_be_set_and_no_comment_is_lost(project, tmp_path, monkeypatch):
    # No real source has a split, a manifest's columns and a folder of annotations at once.
    monkeypatch.setattr("caption_assets.api.configure.preview", lambda *_: None)
    monkeypatch.setattr("caption_assets.api.configure.remember_preview", lambda *_: None)
    paths = ("store", "path", "labels", "image_root", "annotations")
    words = ("name", "revision", "subset", "split", "ray_address")
    words += ("image_column", "label_column", "text_column")
    texts = {key: str(tmp_path / key) for key in paths} | dict.fromkeys(words, "other")
    texts |= dict.fromkeys(["prompt", "fallback_prompt", "system_prompt"], 'Say "it".\n# more')
    texts |= {"model": fakes.OTHER_MODEL, "only": "0" * 16, "encoding": "gbk"}
    texts |= {"endpoint": "http://127.0.0.1:1/v1", "api_key_env": "KEY"}
    texts |= {"extra_body": {"top_k": 5, "seed": None}, "slurm": {"time": 5}}
    texts |= {"slurm_resize": {"mem": "4G"}, "cron": "0 2 * * *", "timezone": "Asia/Tokyo"}
    texts |= {
        "where": "width > 1",
        "start_with": "It",
        "banned_words": ("a b",),
        "variant": "other",
        "verify_with": fakes.DOUBTER,
    }
    lists = ("sources", "captioners")
    comments = re.findall(r"# .*", text(project))

    def holder(section):
        found = getattr(config(project), section) if section else config(project)
        return found[0] if section in lists else found

    wanted = {}
    # `verify` comes last, as a text-only step needs its `verify_with` first.
    for section, key, field in sorted(every_key(), key=lambda each: each[1] == "verify"):
        old = getattr(holder(section), key)
        wanted[section, key] = value = texts[key] if key in texts else another_value(old, field)
        assert value != old, key
        settings = {holder(section).name: {key: value}} if section in lists else {key: value}
        assert project.configure(**({section: settings} if section else settings)), key
    assert {(s, key): getattr(holder(s), key) for s, key in wanted} == wanted
    assert [comment for comment in comments if comment not in text(project)] == []


def test_each_flag_of_run_is_a_keyword_and_shared_names_keep_their_section(project):
    own = {"sources", "models", "project", "allow_removals", "as_json"}
    assert inspect.signature(run).parameters.keys() - own <= SETTINGS
    assert sorted(project.configure(seed=1, sample_seed=2, batch_size=3, score=True)) == [
        "captions.toml: echo.batch_size: None -> 3",
        "captions.toml: echo.seed: 0 -> 1",
        "captions.toml: score.enabled: None -> True",
        "captions.toml: select.seed: 0 -> 2",
    ]
    assert project.configure(token_window=9) == ["captions.toml: flags.token_window: 0 -> 9"]
    assert project.configure(size=None, flags=None) == []


def test_captioners_are_added_changed_and_removed_by_name(project):
    (project.folder / "captions.toml").write_text(text(project) + "# my reasons\n")
    long = {"model": fakes.MODEL, "prompt": "long", "max_new_tokens": 300}
    project.configure(captioners={"long": long, "plain": {"model": fakes.MODEL}}, max_new_tokens=9)
    assert [(c.name, c.prompt[:5], c.max_new_tokens) for c in config(project).captioners] == [
        ("echo", "first", 9),
        ("long", "long", 300),
        ("plain", "Capti", 9),
    ]
    assert project.configure(captioners={"echo": None, "long": {"max_new_tokens": None}}) == [
        "captions.toml: removed captioner echo (its results stay)",
        "captions.toml: long.max_new_tokens: 300 -> 128",
    ]
    assert "# my reasons" in text(project)
    project.configure(models=[fakes.OTHER_MODEL], captioners={"long": {"seed": 4}})
    assert [c.model for c in config(project).captioners] == [fakes.MODEL, fakes.OTHER_MODEL]


def test_a_new_project_can_be_made_of_names_alone(photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    made = CaptionProject("named")
    made.configure(sources={"mine": {"path": "photos"}}, captioners={"a": {"model": fakes.MODEL}})
    written = tomllib.loads(text(made))
    assert written["sources"] == [{"name": "mine", "path": str(photos)}]
    assert written["captioners"] == [{"name": "a", "model": fakes.MODEL}]


def test_a_table_is_replaced_whole_and_keeps_its_comments(project):
    more = '\n[compute.slurm]\npartition = "a" # ours\ntime = 5\n'
    (project.folder / "captions.toml").write_text(text(project) + more)
    project.configure(compute={"slurm": {"partition": "b", "mem": "4G"}, "nodes": 2})
    assert config(project).compute.slurm == {"partition": "b", "mem": "4G"}
    assert config(project).compute.nodes == 2
    assert 'partition = "b" # ours' in text(project)


def test_variants_and_phrases_are_set_by_name_and_reported(project):
    rules = {"prefix": "A, ", "flags": ["empty"], "replace": {"labels": "", "b": "c"}}
    changes = project.configure(variants={"main": rules}, similarity={"dog": "a dog", "b": "bees"})
    assert [line.removeprefix("captions.toml: ") for line in changes] == [
        "similarity.dog: None -> 'a dog'",
        "similarity.b: None -> 'bees'",
        "variants.main.prefix: '' -> 'A, '",
        "variants.main.replace: {} -> {'labels': '', 'b': 'c'}",
        "variants.main.flags: None -> ['empty']",
    ]
    project.configure(variants={"main": {"flags": None}}, similarity=["b=", "sum=1 + 1 = 2"])
    assert config(project).similarity == {"dog": "a dog", "sum": "1 + 1 = 2"}
    assert config(project).variants == {"main": Variant(prefix="A, ", replace=rules["replace"])}
    project.configure(variants={"main": None}, filter="width > 1", banned_words="image, a photo")
    assert (config(project).variants, config(project).filter.where) == ({}, "width > 1")
    assert config(project).captioners[0].banned_words == ("image", "a photo")
    assert len(project.configure(filter="", banned_words="")) == 2


def test_a_schema_keeps_its_order_and_its_file_is_found_from_anywhere(project, tmp_path):
    fields = {"z": {"type": "array", "items": {"anyOf": [{"enum": ["", 1]}]}}, "a": {"enum": [2]}}
    for properties in (fields, dict(reversed(fields.items()))):
        schema = {"properties": properties, "type": "object"}
        assert project.configure(schema=schema)
        assert json.dumps(config(project).captioners[0].schema) == json.dumps(schema)
        assert project.configure(schema=json.dumps(schema)) == []
    (tmp_path / "facts.json").write_text(json.dumps(schema))
    project.configure(schema="facts.json")
    assert config(project).captioners[0].schema == str(tmp_path / "facts.json")
    project.configure(schema="")
    assert config(project).captioners[0].schema is None


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"flags": {"token_windo": 1}}, "Did you mean token_window"),
        ({"flags": {"nope": None}}, "flags.nope is no setting"),
        ({"flags": 5}, "flags takes a dict"),
        ({"model": "x"}, "Did you mean models"),
        ({"size": 64, "resize": {"size": 32}}, "given twice"),
        ({"size": [64]}, "size must be"),
        ({"annotations": 5}, "annotations must be a str"),
        ({"cron": "a b c d e"}, "no cron expression"),
        ({"captioners": [{"name": "a"}]}, "captioners takes a dict"),
        ({"captioners": {"ecko": {"prompt": "x"}}}, "has echo. To add it, give its model"),
        ({"captioners": {"ecko": None}}, "no captioner 'ecko'"),
        ({"captioners": {"echo": None}}, "needs a captioner"),
        ({"captioners": {"echo": {"model": None}}}, "required"),
        ({"captioners": {"a b": {"model": fakes.MODEL}}}, "only letters"),
        ({"captioners": {"a": {"model": "smolvml2-256m"}}}, "Did you mean smolvlm2-256m"),
        ({"filter": "sharpnes > 1"}, "sharpness"),
        ({"where": "nobody.style = 'a'"}, "nobody"),
        ({"fallback_prompt": "{captions.ecko}"}, "no such captioner"),
        ({"where": "echo = 'a'"}, "cycle"),
        ({"schema": "nowhere.json"}, "nowhere.json"),
        ({"schema": "{type"}, "schema is not JSON"),
        ({"schema": {"enum": [None]}}, "save this schema as a file"),
        ({"banned_words": 5}, "takes a list"),
        ({"similarity": "a dog"}, "a name and a phrase"),
        ({"similarity": {"a b": "c"}}, "similarity.a b.*only letters"),
        ({"variants": {"main": {"prefx": "a"}}}, "Did you mean prefix"),
        ({"variant": "a b"}, "only letters"),
        ({"captioner": "ecko"}, "no captioner 'ecko'. The project has echo"),
        ({"recipe": "lorra"}, "Did you mean lora"),
        ({"sources": {"more": {"path": "nowhere"}}}, "does not exist"),
    ],
)
def test_a_wrong_call_names_its_cause_and_changes_nothing(project, settings, message):
    before = text(project)
    with pytest.raises(UsageError, match=message):
        project.configure(prompt="changed", **settings)
    assert text(project) == before
