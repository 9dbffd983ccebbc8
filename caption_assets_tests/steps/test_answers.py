"""A run with a `schema`: what is sent, checked, stored and shown."""

import json

import pytest

from caption_assets.backends.base import Result
from caption_assets.config.schema import CaptionerSettings
from caption_assets.errors import UsageError
from caption_assets.execution.worker.answer_check import AnswerCheck
from caption_assets.project import Project
from caption_assets.steps.workspace import Workspace
from caption_assets_tests.support import fakes, inline
from caption_assets_tests.support.captioning import by_id, load, mixed_requests
from caption_assets_tests.support.pictures import write_photos
from caption_assets_tests.support.projects import Notes, table
from caption_assets_tests.support.server import completion, error
from caption_assets_tests.support.sources import write_files

PROPERTIES = {"text": {"type": "string"}, "n": {"type": "integer"}, "inner": {"type": "object"}}
SCHEMA = {"type": "object", "properties": PROPERTIES}
# Cleaning would cut this as prose, and flags would find a loop in it.
ANSWER = json.dumps({"text": 'One. \\" </think> <eos> ``` ' + "a b " * 30, "n": 1})


def project(folder, captioner, labels=("a",)):
    write_photos(folder / "in", *(f"{label}/1.jpg" for label in labels))
    text = f'[[sources]]\nname = "s"\npath = "in"\n[[captioners]]\nname = "facts"\n{captioner}'
    return write_files(folder, {"captions.toml": text, "facts.json": json.dumps(SCHEMA)})


@pytest.mark.parametrize(
    "reply",
    [
        ANSWER,
        f"```json\n{ANSWER}\n```",
        f'<think>Perhaps {{"n": 2}}, or [3]?</think>\n{ANSWER}<|im_end|>',
        f"Sure! Here it is:\n```\n{ANSWER}\n```\nLet me know if you need more.",
    ],
)
def test_what_wraps_an_answer_is_removed_and_nothing_in_it(reply):
    assert AnswerCheck(SCHEMA)(Result(0, reply, "stop")) == Result(0, ANSWER, "stop")


@pytest.mark.parametrize(
    ("reply", "finish", "reason"),
    [
        ('{"n": "one"}', "stop", "does not fit the schema: at $.n, 'one' is not of type 'integer'"),
        ('{"inner": {"n": 1}, "text": "a', "length", "raise max_new_tokens"),
        ('<think>{"n": 1}', "length", "raise max_new_tokens"),
        ('[{"n": 1}]', "stop", "not one JSON object"),
        ('{"n": 1} or {"n": 2}', "stop", "not one JSON object"),
        ("", "stop", "not one JSON object"),
        ('{"inner": {"x": NaN}}', "stop", "NaN"),
        ('{"n": 1e30}', "stop", "give it a maximum"),
        ('{"text": "\\ud800"}', "stop", "no column can"),
        ('{"inner": ' * 5000 + "{}" + "}" * 5000, "stop", "nested too deeply"),
    ],
    ids=lambda value: value[:20],
)
def test_a_reply_that_does_not_fit_fails_with_the_reason_and_is_kept(reply, finish, reason):
    result = AnswerCheck(SCHEMA)(Result(0, reply, finish))
    assert reason in result.error
    assert result.caption == reply


def test_a_served_models_answers_are_checked_and_left_as_they_are(
    tmp_path, server, control, monkeypatch
):
    replies = {"good": f"```json\n{ANSWER}\n```", "bad": '{"n": true}'}
    server.reply = lambda prompt, tries: completion(replies[prompt])
    settings = f'model = "served"\nendpoint = "{server.url}"\nschema = "facts.json"\n'
    settings += 'prompt = "{label}"\nfirst_sentence = true\nimage = false\n'
    project(tmp_path, f'{settings}[score]\nenabled = true\nmodel = "{fakes.JUDGE}"', replies)
    assert "does not fit the schema" in str(inline.run(tmp_path, monkeypatch, progress=Notes()))
    rows = table(tmp_path, "select status, caption, reply, flags, score from captions order by key")
    assert rows == [("failed", None, replies["bad"], [], None), ("ok", ANSWER, None, [], None)]
    assert table(tmp_path, "select key, n from answers_facts") == [("good/1.jpg", 1)]
    assert [entry["texts"] for entry in control.read("scored")] == [[], []]
    body = server.calls[0]["body"]
    assert body["messages"][0]["content"] in replies
    assert body["response_format"] == {
        "type": "json_schema",
        "json_schema": {"name": "answer", "schema": SCHEMA, "strict": False},
    }


@pytest.mark.parametrize("status", [400, 500])
def test_a_server_that_refuses_the_schema_stops_the_captioner_at_once(server, status):
    def reply(prompt, tries):
        if "response_format" in server.current.body:
            return error(status, "This response_format type is unavailable")
        return completion(ANSWER)

    server.reply, requests = reply, mixed_requests(3)
    closed = SCHEMA | {"properties": {"n": {}}, "required": ["n"], "additionalProperties": False}
    with pytest.raises(UsageError, match=r'does not take the schema.*"response_format": null'):
        by_id(load("served", endpoint=server.url, schema=closed, concurrency=1), requests)
    [call] = server.calls
    assert call["body"]["response_format"]["json_schema"]["strict"]
    without = load(
        "served", endpoint=server.url, schema=closed, extra_body={"response_format": None}
    )
    assert by_id(without, requests)[0].caption == ANSWER


def test_a_plug_in_that_writes_prose_is_stopped_by_the_breaker(tmp_path, control, monkeypatch):
    monkeypatch.setattr("caption_assets.execution.worker.feed._LEAST", 2)
    project(tmp_path, f'model = "{fakes.MODEL}"\nschema = "facts.json"', "abcd")
    problems = str(inline.run(tmp_path, monkeypatch))
    assert "2 of the last 2 images failed, the latest with: the reply is not one JSON" in problems


def test_the_fingerprint_follows_the_schema_and_not_its_file(tmp_path):
    def spec(schema):
        text = f'model = "{fakes.MODEL}"\nschema = {schema}\n'
        workspace = Workspace(Project.open(project(tmp_path, text)))
        (tmp_path / "other.json").write_text(json.dumps(SCHEMA, indent=4), "utf-16")
        return workspace.spec(workspace.config.captioners[0], "s")

    assert spec('"facts.json"') == spec('"other.json"') == spec(f"'{json.dumps(SCHEMA)}'")
    assert spec('"facts.json"') != spec('{ properties = { n = { type = "integer" } } }')


def test_an_endpoint_says_what_it_cannot_do_and_does_not_caption_again_for_it(
    tmp_path, server, monkeypatch
):
    served = f'model = "served"\nendpoint = "{server.url}"\n'
    assert not inline.run(
        project(tmp_path, served + 'start_with = "A"\nbanned_words = ["b"]'),
        monkeypatch,
        progress=(notes := Notes()),
    )
    assert "ignores the start_with setting" in notes.text
    assert "ignores the banned_words setting" in notes.text
    assert not inline.run(project(tmp_path, served), monkeypatch)
    assert len(server.calls) == 1


@pytest.mark.parametrize(
    ("field", "message"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "string", "pattern": "^(?=a)"}, "in a pattern, look-around"),
        ({"oneOf": [{"type": "string"}, {"maxLength": 3}]}, "Use anyOf"),
    ],
)
def test_what_no_grammar_can_hold_is_refused_before_a_model_loads(tmp_path, field, message):
    schema = {"properties": {"a": field}}
    workspace = Workspace(Project.open(project(tmp_path, 'model = "smolvlm2-256m"')))
    local = workspace.config.captioners[0].model_copy(update={"schema": schema})
    with pytest.raises(UsageError, match=f"cannot be held to the schema of facts .*{message}"):
        workspace.answer_schema(local)
    served = local.model_copy(update={"endpoint": "http://localhost:8000/v1"})
    assert workspace.answer_schema(served) == schema


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"schema": SCHEMA, "start_with": "{"}, "remove start_with and banned_words"),
        ({"schema": SCHEMA, "banned_words": ["a"]}, "remove start_with and banned_words"),
        ({"start_with": "A Photo of", "banned_words": ["photo"]}, "start_with holds 'photo'"),
        ({"start_with": "Look. A", "first_sentence": True}, "is a whole sentence"),
    ],
)
def test_settings_that_contradict_each_other_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        CaptionerSettings(name="a", model="m", **settings)
