"""The steps `claims/<name>`: what is asked, what is stored, and what is never asked again."""

import json
import random
import shutil
from types import SimpleNamespace

import pytest

from caption_assets import CaptionProject, UsageError
from caption_assets.backends import follow_ups
from caption_assets.claims import Claim
from caption_assets.engine.generate import Engine
from caption_assets.pipeline.graph import Graph
from caption_assets.project import Project
from caption_assets.steps.verify import Verify
from caption_assets.steps.workspace import Workspace
from caption_assets_tests.support import fakes, inline
from caption_assets_tests.support.pictures import write_photos
from caption_assets_tests.support.projects import Notes, scripted, table
from caption_assets_tests.support.server import completion, error

ROWS = {
    "1.jpg": ("There is a dog. A unicorn sleeps. It is a dog.", "A cat.", "A ghost."),
    "2.jpg": ("There is a ghost.", "A horse.", "A unicorn."),
    "3.jpg": ("It is so.", "A bird."),
    "4.jpg": ("There is a boat.", "A train."),
}
SUPPORTS = {
    "1.jpg": [("dog", 1), ("unicorn", 0), ("dog", 1)],
    "2.jpg": [("ghost", 0.5)],
    "3.jpg": [],
    "4.jpg": [("boat", 1)],
}


def verify(folder, name="a", verify="flag", verify_with=fakes.DOUBTER, **more):
    keys = {"verify": verify, "verify_with": verify_with, **more}
    return CaptionProject(folder).configure(captioners={name: keys})


def stored(folder, name="a"):
    """By key, each claim with its support."""
    graph = Graph(workspace := Workspace(Project.open(folder)))
    step = graph[f"claims/{name}"]
    return {
        step._keys(shard)[row["image_id"]]: [(c["claim"], c["support"]) for c in row["claims"]]
        for shard in workspace.shards()
        for row in step.rows(shard).to_pylist()
    }


@pytest.fixture
def folder(tmp_path, control, monkeypatch):
    """Captioned, and not yet verified."""
    inline.use(monkeypatch)
    scripted(tmp_path / "project", tmp_path / "in", ROWS)
    assert inline.run(tmp_path / "project", monkeypatch) == []
    control.take("calls")
    return tmp_path / "project"


def test_stored_captions_are_verified_once_and_not_made_again(folder, control, cli, monkeypatch):
    verify(folder)
    assert CaptionProject(folder).status().next_run == ["verify 4 captions of a"]
    cli("run")
    assert stored(folder) == SUPPORTS
    assert len(control.take("questions")) == 4  # the dog once
    assert CaptionProject(folder).status().next_run == []

    verify(folder, verify="prune")
    CaptionProject(folder).configure(invented_below=0.9, prune_below=0.95)
    shutil.copy(folder.parent / "in/4.jpg", folder.parent / "in/5.jpg")
    scripted_rows = (folder.parent / "in/metadata.jsonl").read_text()
    copy = scripted_rows.splitlines()[-1].replace("4.jpg", "5.jpg")
    (folder.parent / "in/metadata.jsonl").write_text(f"{scripted_rows}\n{copy}")
    assert inline.run(folder, monkeypatch) == []
    assert stored(folder) == SUPPORTS | {"5.jpg": SUPPORTS["4.jpg"]}
    assert control.take("questions") == control.take("calls") == []


def test_going_back_to_an_earlier_prompt_asks_nothing(folder, control, monkeypatch):
    for key, questions in (("a", 4), ("b", 4), ("a", 0)):
        verify(folder, prompt=f"a {{metadata.{key}}}")
        assert inline.run(folder, monkeypatch) == []
        assert len(control.take("questions")) == questions
    assert stored(folder) == SUPPORTS
    unused = [item for item in CaptionProject(folder).gc().items if "claims" in item.description]
    assert len(unused) == 1


def test_the_sources_text_is_verified_where_the_filter_lets_it(folder, control, monkeypatch):
    keys = {"verify": "flag", "verify_with": fakes.DOUBTER}
    CaptionProject(folder).configure(source_text=keys, filter="key != '1.jpg'")
    assert inline.run(folder, monkeypatch) == []
    assert stored(folder, "source_text") == {"2.jpg": [("unicorn", 0)]}
    CaptionProject(folder).configure(filter="")
    assert inline.run(folder, monkeypatch) == []
    assert stored(folder, "source_text") == {"1.jpg": [("ghost", 0.5)], "2.jpg": [("unicorn", 0)]}
    assert len(control.take("questions")) == 2


def test_unclear_answers_fail_an_image_only_if_they_are_most(folder, control, monkeypatch):
    verify(folder, "b")
    verify(folder)
    control.set(mumble="unicorn")
    assert inline.run(folder, monkeypatch) == []
    assert stored(folder)["1.jpg"] == [("dog", 1), ("unicorn", None), ("dog", 1)]

    verify(folder, "b", verify_with={"model": fakes.DOUBTER, "system_prompt": "Be sure."})
    control.set(mumble="horse")
    control.take("questions")
    problem, *_ = inline.run(folder, monkeypatch)
    assert "2.jpg: the verifier answered 'Hard to say.', and not Yes or No" in problem
    assert "retry 1 images that failed with verify_b" in CaptionProject(folder).status().next_run
    control.set()
    assert inline.run(folder, monkeypatch) == []
    assert len(control.take("questions")) == 4 + 1


def test_a_caption_that_failed_is_verified_when_it_comes(folder, control, monkeypatch):
    verify(folder, max_new_tokens=99)
    control.set(refuse="tsohg")
    assert "the model said no" in inline.run(folder, monkeypatch)[0]
    assert stored(folder).keys() == SUPPORTS.keys() - {"2.jpg"}
    control.set()
    assert inline.run(folder, monkeypatch) == []
    assert stored(folder) == SUPPORTS
    assert len(control.take("questions")) == 4


def test_a_question_that_crashes_the_verifier_costs_one_image(folder, control, monkeypatch):
    verify(folder)
    CaptionProject(folder).configure(retry_seconds=0)
    control.set(crash="ghost")
    assert "2.jpg: it crashes the worker" in inline.run(folder, monkeypatch)[0]
    assert stored(folder).keys() == SUPPORTS.keys() - {"2.jpg"}


@pytest.mark.parametrize("seed", range(2))
def test_interrupted_runs_end_as_a_whole_one_does(folder, control, monkeypatch, seed):
    verify(folder, max_new_tokens=99)
    rng, before = random.Random(seed), {}
    while inline.run(folder, monkeypatch, interrupt=rng) is None:
        before = stored_or_none(folder)
        control.take("questions")
    assert stored(folder) == SUPPORTS
    asked = " ".join(each["prompt"] for each in control.take("questions"))
    assert not [claim for claims in before.values() for claim, _ in claims if claim in asked]


def stored_or_none(folder):
    try:
        return stored(folder)
    except OSError:
        return {}


def test_a_native_captioner_verifies_in_its_own_look(small, tmp_path, monkeypatch):
    """Random weights write no nouns, so every reply is taken to claim two."""
    claims = [Claim(thing, 0, 1, 0, 1) for thing in ("dog", "red bus")]
    monkeypatch.setattr(follow_ups, "find_claims", lambda _: claims)
    monkeypatch.setattr("caption_assets.execution.worker.verify.find_claims", lambda _: claims)
    monkeypatch.setattr("caption_assets.backends.native.answer_ids", lambda _: ((5,), (5,)))
    engines, build = [], Engine.__init__
    monkeypatch.setattr(Engine, "__init__", lambda *a: engines.append(a[0]) or build(*a))
    photos, found = write_photos(tmp_path / "in", "1.jpg", "2.jpg", "3.jpg"), {}
    captioners = {name: {"model": small("smolvlm"), "prompt": f"Say {name}."} for name in "ab"}
    for when in ("at_once", "later"):
        project = CaptionProject(tmp_path / when)
        project.configure(photos, captioners=captioners, check=False, score=False, max_new_tokens=6)
        if when == "later":
            assert inline.run(project.folder, monkeypatch) == []
        engines.clear()
        project.configure(verify="prune")
        assert inline.run(project.folder, monkeypatch) == []
        assert [engine.stats.pictures for engine in engines] == [3 + 2]  # with two checks at load
        rows = [stored(project.folder, name) for name in "ab"]
        found[when] = [s for each in rows for key in sorted(each) for _, s in each[key]]
    assert len(found["later"]) == 12
    assert found["at_once"] == pytest.approx(found["later"], abs=1e-4)


def test_a_model_that_cannot_tell_a_circle_from_an_elephant_is_refused(small, folder, monkeypatch):
    monkeypatch.setattr("caption_assets.backends.native.answer_ids", lambda _: ((5,), (5,)))
    verify(folder, verify_with=small("smolvlm"))
    problem = inline.run(folder, monkeypatch)[0]
    assert "about as sure of an elephant" in problem
    assert problem.endswith("(Flags do not reach this model: set verify_with.check.)")


def test_dashes_in_an_error_are_no_flag_of_the_verifier(folder):
    verify(folder, verify_with=fakes.DOUBTER)
    [step] = Verify.instances(Workspace(Project.open(folder)))
    error = "1 of 3 images failed, as dog --final.jpg: slow -- use --device cpu"
    assert step.failure(SimpleNamespace(key="000000"), error).error == error


def with_logprobs(text, *tokens):
    """Each token is a dict of log-probabilities, the chosen one first."""
    status, body = completion(text)
    listed = [[{"token": k, "logprob": v} for k, v in each.items()] for each in tokens]
    body["choices"][0]["logprobs"] = {"content": [t[0] | {"top_logprobs": t} for t in listed]}
    return status, body


def test_a_server_is_judged_by_its_log_probabilities(folder, server, monkeypatch):
    replies = {
        "dog": with_logprobs(
            "**Yes**", {"**": 0}, {"Yes": -0.6931, " yes": -2.3026, "No": -1.6094}
        ),
        "unicorn": with_logprobs("No", {"No": -0.1054, "There": -4.6052}),  # Yes is under 1%
        "ghost": with_logprobs("<think>No, hm</think>Yes", {"<think>": 0}, {"No": 0}),
        "boat": completion("no, there is not"),
    }
    server.reply = lambda prompt, _: next(v for k, v in replies.items() if k in prompt)
    verify(folder, verify_with={"model": "served", "endpoint": server.url})
    assert inline.run(folder, monkeypatch) == []
    supports = dict(pair for claims in stored(folder).values() for pair in claims)
    expected = {"dog": 0.75, "unicorn": 0.01 / 0.91, "ghost": 1, "boat": 0}
    assert supports == pytest.approx(expected, abs=1e-3)
    assert all(
        call["body"]["logprobs"] and not call["body"]["temperature"] for call in server.calls
    )


def test_a_server_that_refuses_log_probabilities_is_judged_by_its_answer(
    folder, server, monkeypatch
):
    def reply(prompt, tries):
        if "logprobs" in json.dumps(server.current.body):
            return error(400, "Logprobs is not supported for this model.")
        return completion("No." if "unicorn" in prompt else "Yes.")

    server.reply = reply
    verify(folder, verify_with={"model": "served", "endpoint": server.url})
    assert inline.run(folder, monkeypatch, progress=(notes := Notes())) == []
    assert stored(folder) == SUPPORTS | {"2.jpg": [("ghost", 1)]}
    assert "gives no log-probabilities" in notes.text


def test_one_image_that_a_server_fails_on_stops_no_other(tmp_path, control, server, monkeypatch):
    things = [
        "dog",
        "cat",
        "horse",
        "cow",
        "bird",
        "boat",
        "bus",
        "train",
        "chair",
        "table",
        "lamp",
        "vase",
    ]
    many = " ".join(f"There is a {thing}." for thing in things)
    folder = scripted(tmp_path / "project", tmp_path / "in", {"1.jpg": (many, "A cat.")})
    server.reply = lambda *_: error(500, "bad image")
    keys = {"model": "served", "endpoint": server.url, "concurrency": 2, "max_retries": 0}
    verify(folder, verify_with=keys)
    assert "1 of 1 images failed" in inline.run(folder, monkeypatch)[0]


def test_texts_that_are_not_english_are_said_to_be_unchecked(tmp_path, control, monkeypatch):
    rows = {"1.jpg": ("Auf der Wiese steht ein Einhorn, und es schläft.", "A cat.")}
    verify(folder := scripted(tmp_path / "project", tmp_path / "in", rows))
    assert inline.run(folder, monkeypatch, progress=(notes := Notes())) == []
    assert "1 of 1 texts name nothing to ask about" in notes.text


def test_a_pruned_caption_that_was_cut_off_keeps_its_whole_sentences(
    tmp_path, control, monkeypatch
):
    rows = {"1.jpg": ("A dog runs. A unicorn sleeps. A cat sits on the", "")}
    verify(folder := scripted(tmp_path / "project", tmp_path / "in", rows), verify="prune")
    control.set(truncate="nrocinu")
    assert inline.run(folder, monkeypatch) == []
    assert table(folder, "select caption from final_captions") == [("A dog runs.",)]


def test_a_captioner_that_cannot_verify_itself_says_so_at_load(small, tmp_path, monkeypatch):
    def no_such_tokens(_):
        raise UsageError("This model has no tokens for Yes and No.")

    monkeypatch.setattr("caption_assets.backends.native.answer_ids", no_such_tokens)
    project, notes = CaptionProject(tmp_path / "project"), Notes()
    settings = {"check": False, "score": False, "max_new_tokens": 4, "verify": "flag"}
    project.configure(write_photos(tmp_path / "in", "1.jpg"), models=[small("smolvlm")], **settings)
    assert "no tokens for Yes" in inline.run(project.folder, monkeypatch, progress=notes)[0]
    assert "Its captions will stay unverified" in notes.text
    assert table(project.folder, "select 'unverified' in flags from captions") == [(True,)]


def test_estimate_times_the_verifying_of_stored_captions(folder):
    verify(folder)
    steps = CaptionProject(folder).estimate(images=4, quiet=True).steps
    assert [(step.name, step.images) for step in steps if step.images] == [("verify_a", 4)]


def test_a_redo_is_verified_as_the_captioner_that_it_stands_in_for(folder):
    verify(folder)
    project = CaptionProject(folder)
    project.run(quiet=True)
    name = project.redo(
        "key = '2.jpg'", captioner="a", prompt="a {metadata.b}", quiet=True
    ).captioner
    assert stored(folder, name) == {"2.jpg": [("horse", 1)]}
    assert project.status().next_run == []


def test_the_flag_is_for_the_captioners_that_can_be_verified(tmp_path, photos):
    project = CaptionProject(tmp_path / "project")
    captioners = {
        "prose": {"model": fakes.MODEL},
        "facts": {"model": fakes.MODEL, "schema": {"type": "object", "properties": {"a": {}}}},
        "fused": {"model": fakes.MODEL, "image": False, "prompt": "{captions.prose}"},
    }
    notes = project.configure(photos, captioners=captioners, verify="prune")
    assert "fused sees no picture, so it is verified only with --verify-with." in notes
    assert list(Project.open(project.folder).config.verified) == ["prose"]
    project.configure(verify="flag", verify_with=json.dumps({"model": fakes.DOUBTER}))
    verifiers = Project.open(project.folder).config.verifiers
    assert {name: each.model for name, each in verifiers.items()} == dict.fromkeys(
        ("prose", "fused"), fakes.DOUBTER
    )
    project.configure(verify="off")
    assert not Project.open(project.folder).config.verified


@pytest.mark.parametrize(
    ("settings", "fix"),
    [
        ({"verify": "yes"}, "'off', 'flag' or 'prune'"),
        ({"verify_with": fakes.DOUBTER}, "Add --verify flag"),
        ({"verify": "flag", "image": False}, "name a model that does in verify_with"),
        ({"verify": "flag", "schema": {"type": "object"}}, "only prose is verified"),
        ({"verify": "flag", "verify_with": 3}, "give a model, or a table"),
        ({"verify": "flag", "verify_with": "{model"}, "is not JSON"),
        ({"verify": "flag", "verify_with": {"prompt": "a"}}, "takes no prompt"),
        ({"verify": "flag", "verify_with": {"dtype": "float32"}}, "verify_with.model"),
        ({"verify": "flag", "verify_with": {"model": "m", "endpoint": "http://a:b@c"}}, "no key"),
        ({"source_text": {"verify": "flag"}, "image": False}, "give [source_text] a verify_with"),
    ],
)
def test_settings_that_cannot_work_are_refused(tmp_path, photos, settings, fix):
    with pytest.raises(UsageError) as refusal:
        CaptionProject(tmp_path / "project").configure(photos, models=[fakes.MODEL], **settings)
    assert fix in str(refusal.value)
    assert "a:b" not in str(refusal.value)
