"""The endpoint captioner: its faults on a loopback server, its protocol on a real one."""

import base64
import dataclasses
import email.utils
import os
import subprocess
import sys
import threading
import time
from importlib import resources
from pathlib import Path

import httpx
import psutil
import pytest

from caption_assets.backends import endpoint
from caption_assets.backends.base import Request
from caption_assets.backends.chat_client import request_body, retry_after
from caption_assets.config.schema import CaptionerSettings
from caption_assets.errors import Unavailable, UsageError
from caption_assets_tests.support import inline
from caption_assets_tests.support.captioning import by_id, load
from caption_assets_tests.support.checkpoints import edit_json
from caption_assets_tests.support.commands import wait_for
from caption_assets_tests.support.data import real_model
from caption_assets_tests.support.projects import project, statuses
from caption_assets_tests.support.server import completion, error

KEY = "sk-test-5ecret5ecret"


@pytest.fixture(autouse=True)
def _quick_retries_and_a_key(monkeypatch):
    monkeypatch.setattr(endpoint, "BACKOFF_SECONDS", 0.002)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)


def requests(count):
    return [Request(id, b"jpeg", f"p{id}", seed=2**63 + id) for id in range(count)]


def caption(server, count=3, **settings):
    return by_id(load("served", endpoint=server.url, check=True, **settings), requests(count))


def test_each_image_is_one_request_and_there_is_no_probe(server):
    [result] = caption(server, 1, temperature=0.5).values()
    assert (result.caption, result.finish_reason, result.output_tokens) == ("Seen: p0", "stop", 4)
    [call] = server.calls
    body = call["body"]
    assert call["key"] == f"Bearer {KEY}"
    assert (body["model"], body["max_tokens"], body["temperature"]) == ("served", 16, 0.5)
    assert 0 <= body["seed"] < 2**31
    url = body["messages"][0]["content"][0]["image_url"]["url"]
    assert url == f"data:image/jpeg;base64,{base64.b64encode(b'jpeg').decode()}"


def test_a_text_only_step_sends_no_picture():
    settings = CaptionerSettings(name="a", model="m", image=False, system_prompt="Be brief.")
    assert request_body("m", settings, requests(1)[0], without=())["messages"] == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "p0"},
    ]


def refuse_fields(server, **faults):
    server.reply = lambda *_: next((f for k, f in faults.items() if k in server.current.body), None)


def unsupported(name):
    return error(400, f"'{name}' is not available with this model. Code: unsupported_value")


def test_extra_body_and_system_prompt_change_the_request(server):
    extra = '{"chat_template_kwargs": {"thinking": false}, "temperature": null, "max_tokens": 9}'
    caption(server, 1, system_prompt="Be {label}.", extra_body=extra)
    caption(server, 1, extra_body={"max_completion_tokens": 7})
    first, second = (call["body"] for call in server.calls)
    assert first.pop("messages")[0] == {"role": "system", "content": "Be {label}."}
    assert first == {
        "model": "served",
        "stream": False,
        "max_tokens": 9,
        "chat_template_kwargs": {"thinking": False},
    }
    assert (second["max_completion_tokens"], second.get("max_tokens")) == (7, None)


@pytest.mark.parametrize(
    ("faults", "settings"),
    [
        ({"temperature": unsupported("temperature")}, {}),
        ({"seed": error(400, 'Unknown name "seed": Cannot find field.')}, {"temperature": 0.7}),
        ({"seed": (422, {"detail": [{"loc": ["body", "seed"]}]})}, {"temperature": 0.7}),
        ({"seed": unsupported("seed"), "top_p": unsupported("top_p")}, {"temperature": 1}),
    ],
)
def test_a_refused_default_is_dropped_and_said_once(server, faults, settings):
    refuse_fields(server, **faults)
    results = caption(server, 20, concurrency=4, warn=(said := []).append, **settings)
    assert [result.error for result in results.values()] == [None] * 20
    assert len(server.calls) <= 20 + 4 * len(faults)
    assert len(said) == len(faults)
    assert all(f"default {name}" in " ".join(said) for name in faults)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("temperature", {"temperature": 0.5}),
        ("seed", {"temperature": 1, "seed": 7}),
        ("top_p", {"temperature": 1, "top_p": 0.5}),
        ("temperature", {"extra_body": {"temperature": 0}}),
    ],
)
def test_a_refused_value_that_the_user_chose_is_never_dropped(server, name, settings):
    refuse_fields(server, **{name: unsupported(name)})
    with pytest.raises(UsageError, match=f"{name}.*null in --extra-body"):
        caption(server, **settings)
    assert all(name in call["body"] for call in server.calls)


def test_an_error_that_only_mentions_a_default_drops_nothing(server):
    fault = error(400, "Cannot read the image for: what is the temperature?")
    server.reply = lambda prompt, _: fault if prompt in ("p0", "p2") else None
    results = caption(server, 4, concurrency=1)
    assert [bool(results[id].error) for id in range(4)] == [True, False, True, False]
    assert ["temperature" in call["body"] for call in server.calls] == [True, False, *[True] * 3]


def test_sixteen_requests_are_in_flight(server):
    together = threading.Barrier(16, timeout=30)

    def reply(*_):
        together.wait()

    server.reply = reply
    assert not any(result.error for result in caption(server, 64).values())
    assert server.most_busy == 16


@pytest.mark.parametrize(
    "fault",
    [
        error(429, "slow down"),
        error(500, "oops"),
        (503, "<html>"),
        error(503, "The model is loading and is not available yet"),
        error(500, "model not found in the cache, so it is loading"),
        error(502, "the upstream does not support images now: insufficient_quota"),
        (200, {"error": {"code": 502, "message": "upstream"}}),
        (200, "{cut"),
        (200, {}),
        "hang up",
        completion("A dog on", "abort"),
    ],
)
def test_a_passing_fault_is_retried(server, fault):
    server.reply = lambda prompt, tries: fault if tries < 2 else None
    assert [result.caption for _, result in sorted(caption(server).items())] == [
        f"Seen: p{id}" for id in range(3)
    ]
    assert len(server.calls) == 9


def test_a_request_that_hangs_times_out(server):
    released = threading.Event()
    server.reply = lambda prompt, tries: None if tries or released.wait(60) else "hang up"
    assert caption(server, 1, timeout=0.5)[0].caption == "Seen: p0"
    released.set()
    assert len(server.calls) > 1


def test_retry_after_is_honoured(server):
    server.reply = lambda prompt, tries: None if tries else error(429, "later", Retry_After=1)
    caption(server, 1)
    assert server.calls[1]["time"] - server.calls[0]["time"] >= 1
    date = email.utils.formatdate(time.time() + 600, usegmt=True)
    assert retry_after({"retry-after": date}) == pytest.approx(600, abs=60)
    assert [retry_after({"retry-after": text}) for text in ("soon", "-1", "")] == [None] * 3


@pytest.mark.parametrize(
    ("fault", "reason", "tries"),
    [
        (error(400, f"bad image for {KEY}"), "bad image for [key]", 1),
        (error(400, "This model's maximum context length is 2048 tokens"), "context length", 1),
        (error(413, "too large"), "HTTP 413", 1),
        (error(403, "flagged by moderation"), "flagged", 1),
        (completion(None, refusal="I cannot help"), "I cannot help", 1),
        (completion("", "content_filter"), "content filter", 1),
        *(
            ((200, {"choices": [{"finish_reason": finish}]}), "content filter", 1)
            for finish in ("content_filter: PROHIBITED_CONTENT", "SAFETY", "RECITATION")
        ),
        (completion("Half a", "sensitive"), "content filter", 1),
        ((200, {"choices": [], "promptFeedback": {"blockReason": "OTHER"}}), "content filter", 1),
        ((200, {"choices": [{"finish_reason": "OTHER", "message": None}]}), "no message", 1),
        ((200, {"error": {"code": 403, "message": "flagged"}}), "flagged", 1),
        ((200, {"choices": [{"finish_reason": "MAX_TOKENS"}]}), "raise max_new_tokens", 1),
        (completion("", "length"), "raise max_new_tokens", 1),
        (error(500, "cannot decode it"), "after 7 tries", 7),
    ],
)
def test_a_refusal_fails_only_its_image(server, fault, reason, tries):
    server.reply = lambda prompt, _: fault if prompt == "p1" else None
    results = caption(server)
    assert reason in results.pop(1).error
    assert all(result.caption for result in results.values())
    assert len(server.calls) == 2 + tries


@pytest.mark.parametrize(
    ("fault", "advice"),
    [
        (error(401, f"Incorrect API key provided: {KEY[:12]}***"), r"Set \$OPENAI_API_KEY"),
        (error(400, "API key not valid"), r"Set \$OPENAI_API_KEY"),
        (error(403, "Forbidden"), "denies access"),
        (error(404, "The model `served` does not exist."), "It lists served"),
        (error(400, "served is not a valid model ID"), "Check --model"),
        (error(500, "image input is not supported"), "Check --model"),
        (error(500, "this model is missing data required for image input"), "Check --model"),
        (error(400, "Model only supports text input"), "Check --model"),
        (error(400, "unsupported_value: messages"), "does not take a setting"),
        (error(429, "insufficient_quota"), "no credit"),
        (error(307, "moved", Location="/v1/elsewhere"), "base URL"),
    ],
)
def test_a_wrong_key_or_model_stops_at_once(server, fault, advice):
    server.reply = lambda *_: fault
    with pytest.raises(UsageError, match=advice) as caught:
        caption(server, 500)
    assert len(server.calls) <= 16
    assert KEY[:12] not in str(caught.value)


def test_once_an_image_is_captioned_an_errors_words_stop_nothing(server):
    faults = {"p1": error(400, "no model found: API key"), "p2": error(500, "not support images")}
    server.reply = lambda prompt, _: faults.get(prompt)
    results = caption(server, 4, concurrency=1)
    assert [bool(results[id].error) for id in range(4)] == [False, True, True, False]


def test_a_server_that_fails_on_every_image_is_not_sent_the_dataset(server):
    server.reply = lambda *_: error(500, "no projector")
    with pytest.raises(Unavailable, match=r"no projector.*takes images"):
        caption(server, 500, max_retries=1)
    assert len(server.calls) < 70


def test_results_in_flight_at_a_stop_are_kept(server):
    arrived, results = threading.Barrier(2, timeout=30), []

    def reply(prompt, _):
        arrived.wait()
        return error(401, "no") if prompt == "p0" else time.sleep(0.2)

    server.reply = reply
    with pytest.raises(UsageError):
        results.extend(load("served", endpoint=server.url, concurrency=2).caption(requests(2)))
    assert [result.caption for result in results] == ["Seen: p1"]


def test_an_outage_stops_the_captioner_and_keeps_what_came_before(server):
    server.reply = lambda prompt, _: error(503, "down") if int(prompt[1:]) >= 5 else None
    results = []
    with pytest.raises(Unavailable, match="keeps failing"):
        results.extend(load("served", endpoint=server.url, concurrency=2).caption(requests(500)))
    assert sum(result.error is None for result in results) == 5
    assert len(results) < 20


def test_images_that_failed_before_do_not_look_like_an_outage(server):
    server.reply = lambda prompt, _: error(500, "bad image") if int(prompt[1:]) < 30 else None
    again = [dataclasses.replace(r, failed_before=r.id < 30) for r in requests(35)]
    results = by_id(load("served", endpoint=server.url, concurrency=2, max_retries=0), again)
    assert sum(result.error is None for result in results.values()) == 5


def test_a_server_that_refuses_everything_is_not_sent_the_dataset(server):
    server.reply = lambda *_: error(400, "max_tokens is too large")
    with pytest.raises(UsageError, match=r"every image.*max_tokens is too large"):
        caption(server, 500)
    assert len(server.calls) < 70


def test_a_rate_limit_is_waited_out_for_a_while(server, monkeypatch):
    server.reply = lambda prompt, tries: error(429, "slow down") if tries < 5 else None
    assert caption(server, 1, max_retries=1)[0].caption
    server.calls.clear()
    monkeypatch.setattr(endpoint, "RATE_LIMIT_SECONDS", 0)
    assert "after 2 tries" in caption(server, 1, max_retries=1)[0].error


def test_a_server_that_queues_its_requests_gets_each_image_once(server):
    turn = threading.Lock()

    def reply(*_):
        with turn:
            time.sleep(0.08)

    server.reply = reply  # 16 at once wait for longer than the timeout
    assert not any(result.error for result in caption(server, 30, timeout=0.6).values())
    assert len(server.calls) <= 33


@pytest.mark.parametrize("busy", [error(503, "busy"), error(429, "busy"), "hang up"])
def test_concurrency_falls_to_what_a_server_takes(server, busy):
    turn = threading.Lock()

    def reply(*_):
        if not turn.acquire(blocking=False):
            return busy
        time.sleep(0.03)
        return turn.release()

    server.reply = reply
    assert not any(result.error for result in caption(server, 50).values())
    assert len(server.calls) <= 50 + 15 + 10  # the first round's, and a few probes


def test_concurrency_rises_again(server):
    together = threading.Barrier(8, timeout=30)

    def reply(prompt, tries):
        if (number := int(prompt[1:])) >= 60:
            together.wait()
        return error(503, "busy") if number < 8 and not tries else None

    server.reply = reply
    assert not any(result.error for result in caption(server, 68, concurrency=8).values())
    assert not together.broken


def test_a_hanging_request_times_out_while_others_are_answered(server):
    released = threading.Event()
    server.reply = lambda prompt, _: (prompt == "p0" and released.wait(60) and "hang up") or None
    results = caption(server, 20, timeout=1, max_retries=0, concurrency=2)
    released.set()
    assert "no answer in 1 s" in results[0].error
    assert results[19].caption


@pytest.mark.acceptance
def test_waiting_for_a_server_is_no_stall(cli, photos, server):
    def reply(*_):
        if (number := len(server.calls)) == 1:
            return error(429, "later", Retry_After=7)
        return time.sleep(7 * (number == 2))

    server.reply = reply
    project(cli.project, photos, more="[compute]\nstall_seconds = 6")
    ran = cli("run", "--endpoint", server.url, "--model", "served", "--concurrency", 1)
    assert "did nothing" not in ran.err + ran.out
    assert (statuses(cli.project), len(server.calls)) == ({"ok": 12}, 13)


def test_a_reply_is_stored_as_it_is_and_read_clean(cli, photos, server, monkeypatch):
    inline.use(monkeypatch)
    reply = "<think>I see fur. So a dog.</think>Here is a caption:\n```\nA dog. It runs.\n```"
    server.reply = lambda *_: completion(reply)
    flags = ["--extra-body", '{"top_k": 1}', "--system-prompt", "Be brief.", "--first-sentence"]
    cli("run", photos, "--endpoint", server.url, "--limit", 2, *flags)
    joined = "select reply, raw_caption from captions join final_captions using (key)"
    assert cli.pairs(joined) == {reply: "A dog."}
    body = server.calls[0]["body"]
    assert (body["top_k"], body["messages"][0]["content"]) == (1, "Be brief.")


@pytest.mark.parametrize(
    ("reply", "finish"),
    [
        ("<think>One. Two. And", "length"),
        ("Okay, so the user wants a caption. I see", "length"),
        ("<think>One. Two.</think>A dog on", "length"),
        ("<think>One.</think>A dog. It is", "stop"),
        ("A dog<eos>dog dog dog", "stop"),
    ],
)
def test_a_cut_reply_is_whole_only_if_its_caption_is(server, reply, finish):
    server.reply = lambda *_: completion(reply, "length")
    [result] = caption(server, 1, first_sentence=True).values()
    assert (result.caption, result.finish_reason) == (reply, finish)


def test_a_server_that_is_not_there_is_named(server):
    server.shutdown()
    server.server_close()
    with pytest.raises(Unavailable, match="correct --endpoint"):
        caption(server)


def test_odd_replies_become_plain_captions(server):
    parts = [("thinking", "Hm. "), ("text", " In "), ("text", "parts")]
    replies = [
        completion([{"type": kind, "text": text} for kind, text in parts]),
        completion("Half \ud83d a face", "length"),
        completion("One. Two and", "length"),
        (200, {"choices": [{"message": {"content": None}}], "usage": {"prompt_tokens": "many"}}),
    ]
    server.reply = lambda prompt, _: replies[int(prompt[1:])]
    results = [result for _, result in sorted(caption(server, 4, first_sentence=True).items())]
    assert [(result.caption, result.finish_reason) for result in results] == [
        ("In parts", "stop"),
        ("Half \ufffd a face", "length"),
        ("One. Two and", "stop"),
        ("", "stop"),
    ]
    assert results[3].prompt_tokens is None


def test_the_newer_name_of_the_token_limit_is_used_when_asked_for(server):
    refusal = error(400, "Use 'max_completion_tokens' instead.")
    server.reply = lambda *_: refusal if "max_tokens" in server.calls[-1]["body"] else None
    assert not any(result.error for result in caption(server, concurrency=1).values())
    assert len(server.calls) == 4


def test_a_key_with_a_line_break_is_refused_unseen(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", f"{KEY}\nmore")
    with pytest.raises(UsageError, match="Set it again") as caught:
        caption(server)
    assert KEY not in str(caught.value)


@pytest.mark.parametrize("url", [f"http://me:{KEY}@127.0.0.1/v1", f"http://127.0.0.1/v1?key={KEY}"])
def test_a_key_in_the_url_is_refused_unseen(cli, photos, url):
    ran = cli("run", photos, "--endpoint", url, "--model", "served", code=2)
    assert "must hold no key" in ran.err
    assert KEY not in ran.err
    assert not cli.project.exists()


def test_the_model_must_be_named_if_the_server_has_several(cli, photos, server):
    server.models = ["one", "two"]
    assert "lists one, two" in cli("run", photos, "--endpoint", server.url, code=2).err


@pytest.mark.slow
def test_a_whole_run_keeps_the_key_out_of_every_file(cli, photos, server):
    server.reply = lambda *_: error(401, f"bad key {KEY}")
    runs = [cli("run", photos, "--endpoint", server.url, "--prompt", "a {label}", code=2)]
    assert len(list((cli.project / "logs").iterdir())) == 1
    server.reply = lambda prompt, _: error(400, f"no, {KEY}") if "bee" in prompt else None
    runs.append(cli("run", code=1))
    assert cli.pairs("select status, count(*) from captions group by 1") == {"ok": 8, "failed": 4}
    assert KEY not in str(cli.sql("from captions"))

    server.reply, server.calls = lambda *_: None, []
    runs.append(cli("run", "--endpoint", server.url.replace("127.0.0.1", "localhost") + "/"))
    assert [call["prompt"] for call in server.calls] == ["a bee"] * 4
    assert KEY not in str(runs)
    files = [path for path in cli.project.rglob("*") if path.is_file()]
    assert not [path for path in files if KEY.encode() in path.read_bytes()]


@pytest.mark.acceptance
def test_transformers_serve_captions_a_photo(cli, tmp_path, port):
    # With one tile, a caption takes seconds and not a minute.
    (model := tmp_path / "model").mkdir()
    for file in Path(real_model()).iterdir():
        (model / file.name).symlink_to(file)
    settings = model / "preprocessor_config.json"
    text = settings.read_text()
    settings.unlink()
    settings.write_text(text)
    edit_json(settings, lambda config: config.update(do_image_splitting=False))
    (photos := tmp_path / "photos").mkdir()
    (photos / "a.png").write_bytes((resources.files("skimage") / "data/chelsea.png").read_bytes())

    command = [Path(sys.executable).with_name("transformers"), "serve", model, "--dtype", "float32"]
    options = ["--host", "127.0.0.1", "--port", str(port), "--device", "cpu"]
    url = f"http://127.0.0.1:{port}"

    def is_up():
        assert process.poll() is None
        try:
            return httpx.get(f"{url}/health", trust_env=False).is_success
        except httpx.TransportError:
            return False

    with subprocess.Popen(
        [*command, *options], env={**os.environ, "HF_HUB_OFFLINE": "1"}
    ) as process:
        try:
            wait_for(is_up)
            cli("run", photos, "--endpoint", f"{url}/v1", "--model", model)
            [row] = cli.sql("from captions")
            cli("run", "--max-new-tokens", 3)
            [cut] = cli.sql("from captions")
            wrong = cli("run", "--model", "other", "--endpoint", f"{url}/v1", code=2)
        finally:
            for member in [*psutil.Process(process.pid).children(recursive=True), process]:
                member.kill()
    assert "cat" in row["caption"]
    assert (row["finish_reason"], cut["finish_reason"], cut["output_tokens"]) == (
        "stop",
        "length",
        3,
    )
    assert row["prompt_tokens"] > 64
    assert "Check --model" in wrong.err
