"""Captioners that read earlier ones: who is asked what, and what a change costs."""

import collections
import hashlib
import json
import os
import random

import dagster as dg
import pytest
import tomlkit

from caption_assets import CaptionProject
from caption_assets.defs import serve, sync
from caption_assets.defs.definitions import build_definitions
from caption_assets.defs.specs import OWN
from caption_assets.errors import UsageError
from caption_assets.pipeline.graph import Graph, is_done
from caption_assets.project import Project
from caption_assets.steps.workspace import Workspace
from caption_assets.store.captions import ShardCaptions
from caption_assets_tests.support import fakes, inline
from caption_assets_tests.support.pictures import write_photos
from caption_assets_tests.support.projects import statuses, table
from caption_assets_tests.support.sources import write_files

FACTS = {
    "type": "object",
    "properties": {"style": {"enum": ["photo", "drawing"]}, "has_text": {"type": "boolean"}},
    "required": ["style", "has_text"],
}
KEYS = [f"{label}/{number}.jpg" for label in ("ant", "bee", "cat") for number in range(2)]
CAPTIONS = "select key, captioner, status, prompt, caption from captions order by all"


class Answerer(fakes.Echo):
    """Bees are drawings and cats show text, unless the prompt says "ants too"."""

    def __init__(self, model, settings, placement):
        fakes.Control(os.environ[fakes.VARIABLE]).log("built", name=settings.name)
        super().__init__(model, settings, placement)
        self.settings = settings

    def reply(self, request):
        if self.settings.schema:
            drawn = "bee" in request.prompt or request.prompt.startswith("ant ants too")
            style = "drawing" if drawn else "photo"
            return json.dumps({"style": style, "has_text": "cat" in request.prompt})
        seen = request.image * self.settings.image + request.prompt.encode()
        word = hashlib.sha256(seen).hexdigest()[:6]
        return f"It is {word}{self.rules.get('mood', '')}. It sits on a mat."


MODEL = f"python:{__name__}:Answerer"


def chain(**changes):
    captioners = {
        "facts": {"prompt": "{label} facts", "schema": FACTS},
        "long": {
            "prompt": "long {captions.facts.style}",
            "where": "not facts.has_text",
            "variant": "long",
        },
        "fused": {"prompt": "fuse {captions.long} {source_text}", "image": False},
    }
    return {name: captioners.get(name, {}) | changes.get(name, {}) for name in captioners | changes}


def write(folder, source, captioners, **more):
    config = {
        "shard_size": 3,
        "sources": [{"name": "s", "path": str(source)}],
        "captioners": [{"name": name, "model": MODEL, **keys} for name, keys in captioners.items()],
        **more,
    }
    return write_files(folder, {"captions.toml": tomlkit.dumps(config)})


@pytest.fixture
def source(tmp_path):
    return write_files(write_photos(tmp_path / "in", *KEYS), {"ant/0.txt": "my ant"})


@pytest.fixture
def run(tmp_path, source, control, monkeypatch):
    """Gives how many requests began with each word."""

    def run(captioners, problems=False, automatic=False, **more):
        write(run.folder, source, captioners, **more)
        run.problems = inline.run(run.folder, monkeypatch, automatic=automatic)
        assert bool(run.problems) == problems, run.problems
        return collections.Counter(call["prompt"].split()[0] for call in control.take("calls"))

    run.folder = tmp_path / "project"
    return run


def of(folder, captioner, column="caption"):
    return dict(
        table(folder, f"select key, {column} from captions where captioner = '{captioner}'")
    )


def graph_of(folder):
    return Graph(Workspace(Project.open(folder)))


def test_prompts_hold_earlier_answers_and_where_routes_by_them(run):
    assert run(chain()) == {"ant": 2, "bee": 2, "cat": 2, "long": 4, "fuse": 4}
    styles = {"ant": "long photo", "bee": "long drawing"}
    assert of(run.folder, "long", "prompt") == {key: styles[key[:3]] for key in KEYS[:4]}
    assert of(run.folder, "fused", "prompt") == {
        key: f"fuse {text} {'my ant' * (key == 'ant/0.jpg')}"
        for key, text in of(run.folder, "long").items()
    }
    before = {file: file.stat().st_mtime_ns for file in run.folder.glob("store/**/*.parquet")}
    assert run(chain()) == {}
    assert {file: file.stat().st_mtime_ns for file in before} == before


def test_a_changed_answer_redoes_only_what_read_it(run):
    run(chain())
    again = run(chain(facts={"prompt": "{label} ants too"}))
    assert again == {"ant": 2, "bee": 2, "cat": 2, "long": 2, "fuse": 2}
    assert set(of(run.folder, "long", "prompt").values()) == {"long drawing"}
    assert run(chain()) == {}


def test_another_condition_costs_only_the_images_that_it_lets_in(run):
    run(chain())
    assert run(chain(long={"where": "label != 'ant' and width > 0"})) == {"long": 2, "fuse": 2}
    assert sorted(of(run.folder, "long")) == sorted(of(run.folder, "fused")) == KEYS[2:]


def test_a_filter_hides_captions_and_taking_it_away_is_free(run):
    plain = {"one": {"prompt": "say"}}
    assert run(plain, filter={"where": "label = 'ant'"}) == {"say": 2}
    assert run(plain) == {"say": 4}
    assert run(plain, filter={"where": "label = 'bee'"}) == {}
    assert sorted(of(run.folder, "one")) == KEYS[2:4]
    assert run(plain) == {}
    assert statuses(run.folder) == {"ok": 6}


def test_a_condition_reads_a_caption_as_text_whatever_the_order_in_the_file(run):
    run({"first": {"prompt": "say"}})
    word = of(run.folder, "first")["bee/1.jpg"].split()[2]
    second = {"prompt": "more", "where": f"First like '%{word}%'"}
    assert run({"second": second, "first": {"prompt": "say"}}) == {"more": 1}
    assert list(of(run.folder, "second")) == ["bee/1.jpg"]


def test_a_failure_upstream_leaves_the_rest_pending(run, control):
    control.set(refuse="bee")
    settings = {"compute": {"max_attempts": 1}}
    assert run(chain(), True, **settings) == {"ant": 2, "bee": 2, "cat": 2, "long": 2, "fuse": 2}
    assert "the model said no" in run.problems[0]
    for captioner in ("long", "fused"):
        expected = dict.fromkeys(KEYS[:2], "ok") | dict.fromkeys(KEYS[2:4], "pending")
        assert of(run.folder, captioner, "status") == expected
    graph = graph_of(run.folder)
    assert all(map(graph.attempts_exhausted, graph.survey().values()))
    assert run(chain(), True, automatic=True, **settings) == {}

    control.set()
    assert run(chain(), **settings) == {"bee": 2, "long": 2, "fuse": 2}
    assert statuses(run.folder) == {"ok": 14}


def test_excluding_the_image_that_fails_upstream_finishes_the_chain(run, control):
    control.set(refuse="bee")
    run(chain(), True)
    CaptionProject(run.folder).edit([{"key": key, "exclude": True} for key in KEYS[2:4]])
    assert all(map(is_done, graph_of(run.folder).survey().values()))
    assert statuses(run.folder) == {"ok": 8}


def test_dagster_shows_the_links_and_what_a_change_makes_stale(tmp_path, source):
    def assets(captioners):
        definitions = build_definitions(Project.open(write(tmp_path / "p", source, captioners)))
        return {node.key.path[-1]: node for node in definitions.resolve_asset_graph().asset_nodes}

    old, new = assets(chain()), assets(chain(long={"prompt": "more {captions.facts.style}"}))
    assert {name: {key.path[-1] for key in old[name].parent_keys} for name in chain()} == {
        "facts": {"resized_images"},
        "long": {"resized_images", "filtered_images", "facts"},
        "fused": {"resized_images", "long"},
    }
    assert [n for n in chain() if old[n].code_version != new[n].code_version] == ["long", "fused"]


def test_a_model_that_cannot_load_starts_none_that_reads_it(run, control):
    control.set(break_on_load=True)
    assert run(chain(), True, compute={"max_attempts": 1}) == {}
    assert {load["name"] for load in control.read("built")} == {"facts"}
    assert statuses(run.folder) == {"pending": 18}


def test_an_answer_that_is_made_again_after_damage_renews_what_read_it(run, control):
    run(chain())
    workspace = Workspace(Project.open(run.folder))
    file = workspace.captions(workspace.config.captioners[1], workspace.shards()[0]).file
    (run.folder / "store" / file).unlink()
    control.set(mood=", I think")
    assert run(chain()) == {"long": 3, "fuse": 3}
    prompts = of(run.folder, "fused", "prompt")
    assert all(text in prompts[key] for key, text in of(run.folder, "long").items())
    assert sum("I think" in prompt for prompt in prompts.values()) == 3


def test_a_condition_that_fails_on_real_values_stops_only_its_captioners(run):
    failing = chain(long={"where": "facts.style::int > 0"})
    assert run(failing, problems=True, shard_size=6) == {"ant": 2, "bee": 2, "cat": 2}
    assert "The `where` of long: Conversion Error" in run.problems[0]
    [long, fused] = CaptionProject(run.folder).status().next_run
    assert long.startswith("stop captioning with long: The `where` of long: Conversion Error")
    assert "try_cast" in long and fused.startswith("stop captioning with fused")
    assert set(of(run.folder, "facts", "status").values()) == {"ok"}
    assert set(of(run.folder, "long", "status").values()) == {"pending"}

    assert run(chain()) == {"long": 4, "fuse": 4}


def test_a_fallback_may_read_answers(run):
    run(chain(fused={"fallback_prompt": "shorten {captions.long}"}))
    openings = {key: text.split()[0] for key, text in of(run.folder, "fused", "prompt").items()}
    assert openings == dict.fromkeys(KEYS[:4], "shorten") | {"ant/0.jpg": "fuse"}


def test_a_text_only_step_is_not_asked_to_invent_a_caption(run):
    assert run({"tidy": {"prompt": "tidy {source_text}", "image": False}}) == {"tidy": 1}
    assert list(of(run.folder, "tidy")) == ["ant/0.jpg"]


def test_nor_is_it_sent_a_fallback_with_nothing_in_it(run, control):
    control.set(empty="bee")
    fused = {"prompt": "fuse {captions.first} {source_text}", "image": False}
    fused["fallback_prompt"] = "shorten {captions.first}"
    run({"first": {"prompt": "{label}"}, "fused": fused}, checks={"stop_on_garbage": False})
    assert sorted(of(run.folder, "fused")) == [*KEYS[:2], *KEYS[4:]]


def test_a_condition_is_tested_again_when_the_same_replies_are_cleaned_otherwise(run):
    first = {"prompt": "say", "where": "true"}
    second = {"prompt": "more", "where": "first not like '%mat.'"}
    assert run({"first": first, "second": second}) == {"say": 6}
    assert run({"first": first | {"first_sentence": True}, "second": second})["more"] == 6


def test_dagsters_catalog_hears_of_a_changed_schema_file(tmp_path, source):
    folder = write(tmp_path / "p", source, {"facts": {"schema": "facts.json"}})
    project, seen = Project.open(folder), []
    with dg.DagsterInstance.ephemeral() as instance:
        for name in ("style", "mood"):
            write_files(folder, {"facts.json": json.dumps({"properties": {name: {}}})})
            seen.append((serve._contents(project), sync._inputs(Workspace(project), instance, OWN)))
    assert all(old != new for old, new in zip(*seen, strict=True))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"long": {"prompt": "{captions.fact}"}}, "no such captioner; name one of facts, long"),
        ({"long": {"prompt": "{captions.facts.mood}"}}, "Its fields are style, has_text"),
        ({"fused": {"prompt": "{captions.long.text}"}}, "no schema, so write {captions.long}"),
        ({"fused": {"fallback_prompt": "{captions.x}"}}, "no such captioner"),
        ({"facts": {"prompt": "{captions.fused}"}}, "cycle"),
        ({"facts": {"where": "length(fused) > 9"}}, "cycle"),
        ({"long": {"where": "long = ''"}}, "cycle"),
        ({"long": {"where": "fact.has_text"}}, "The `where` of long"),
        ({"long": {"where": "facts.mood"}}, "mood"),
        ({"long": {"where": "facts.style"}}, "must be true or false"),
        ({"long": {"where": "random() < 0.5"}}, r"remove random\(\)"),
        ({"long": {"where": "true) or (true"}}, "not one SQL condition"),
    ],
)
def test_a_chain_that_cannot_work_is_refused_before_any_run(tmp_path, source, changes, message):
    with pytest.raises(UsageError, match=message):
        graph_of(write(tmp_path / "project", source, chain(**changes)))


CHOICES = {
    ("facts", "prompt"): ["{label} facts", "{label} ants too"],
    ("long", "prompt"): ["long {captions.facts.style}", "more {captions.facts}", "long"],
    ("long", "where"): ["not facts.has_text", "facts.style = 'photo'", "duplicate_of is null"],
    ("fused", "prompt"): ["fuse {captions.long} {source_text}", "fuse {captions.facts.style}"],
    ("fused", "where"): ["true", "long < 'It is 8'", "source_text is null"],
    ("filter", "where"): [None, "label != 'bee'", "duplicate_of is null and key not like '%1.jpg'"],
    ("main", "prefix"): ["", "ohwx, "],
    ("main", "max_tokens"): [0, 16],
}
STATE = [
    CAPTIONS,
    "select key, status, skipped from images order by all",
    "select key, variant, caption, chosen_from from final_variants order by all",
    "select key, style, has_text from answers_facts order by all",
]


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.acceptance) for n in range(1, 25))]
)
def test_any_history_of_a_chain_ends_as_a_fresh_project_would(
    tmp_path, source, control, monkeypatch, seed
):
    rng, picked = random.Random(seed), {key: values[0] for key, values in CHOICES.items()}
    pictures = [(source / key).read_bytes() for key in KEYS]
    committed, append = collections.Counter(), ShardCaptions.append

    def counting(self, rows, provenance):
        """Notes each request whose result has been stored by a model, not by a copy."""
        name = append(self, rows, provenance)
        if provenance.get("engine") != "reuse":
            committed.update((r["content_hash"], r["prompt"]) for r in rows if r["status"] == "ok")
        return name

    def configure(folder):
        changes = collections.defaultdict(dict)
        for (section, key), value in picked.items():
            changes[section] |= {key: value} if value else {}
        more = {"filter": changes.pop("filter"), "variants": {"main": changes.pop("main")}}
        return write(folder, source, chain(**changes), **more)

    monkeypatch.setattr(ShardCaptions, "append", counting)
    for step in range(6):
        for _ in range(rng.randint(1, 4)):
            file = source / rng.choice(["ant", "bee", "cat"]) / f"{rng.randrange(3)}.jpg"
            action = rng.choice(["write", "text", "delete", "rename", *["settings"] * 4])
            if action == "settings":
                key = rng.choice(list(CHOICES))
                picked[key] = rng.choice(CHOICES[key])
            elif action in ("write", "text"):
                file = file.with_suffix(".txt") if action == "text" else file
                content = rng.choice("xy" if action == "text" else pictures)
                write_files(file.parent, {file.name: content})
                os.utime(file, (step, rng.randrange(10**9)))
            elif file.exists() and action == "delete":
                file.unlink()
            elif file.exists():
                file.rename(file.with_stem(str(rng.randrange(3))))
        control.set(**rng.choice([{}, {}, {"refuse": rng.choice(["bee", "photo"])}]))
        inline.run(configure(tmp_path / "project"), monkeypatch, rng if step % 2 else None)
    control.set()
    assert inline.run(tmp_path / "project", monkeypatch) == []
    assert max(committed.values()) == 1
    assert inline.run(configure(tmp_path / "fresh"), monkeypatch) == []
    for query in STATE:
        assert table(tmp_path / "project", query) == table(tmp_path / "fresh", query)
