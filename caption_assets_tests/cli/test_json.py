"""Every command's `--json`: one document on stdout, whether it succeeds or fails."""

import json
import subprocess

import numpy as np
import pytest
import typer

from caption_assets.api import search
from caption_assets.cli.app import app
from caption_assets.errors import RunFailed
from caption_assets_tests.support import fakes

COMMANDS = typer.main.get_command(app).commands
# For each command, its arguments and the keys of its document, or of its first row.
CALLS = {
    "prepare": ([], "images worked unfinished failures"),
    "run": ([], "images captioners final_captions left_out examples usage_error"),
    "status": ([], "images shards captioners sources next_run notes"),
    "sql": (["select key, 1 as n from images"], "key n"),
    "ui": (["--port", 3456], "url dagster_exit_code"),
    "try": (["--images", 1], "page images columns"),
    "estimate": ([], "steps sample measured_on gpus hours cost disk_bytes extrapolated"),
    "evaluate": ([], "images drawn_from references boxes rows comparisons notes"),
    "report": ([], "page images final_captions cards"),
    "review": (["--port", 38457], "url"),
    "search": (["an ant"], "score image_id source key label caption"),
    "redo": (["--where", "key = 'a.jpg'", "--prompt", "again"], "images captioner run"),
    "edit": (["edits.csv"], "corrected excluded unchanged taken_back"),
    "export": (["--out", "out"], "folder format exported chosen_from left_out missing notes"),
    "gc": ([], "kind name description bytes files deleted"),
}
OWN_TESTS = {"bench", "doctor"}  # they load torch; test_bench.py and test_doctor.py read their JSON


def noisy_server(*_):
    """Stands in for Dagster's server, which ends only when it is stopped."""
    print("from Python")
    return subprocess.call(["echo", "from a child"])


@pytest.mark.slow
def test_each_command_prints_its_result_and_nothing_else(cli, judged, tmp_path, monkeypatch):
    assert CALLS.keys() | OWN_TESTS == COMMANDS.keys()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(search, "embed_texts", lambda *_: np.ones((1, 3), np.float32))
    monkeypatch.setattr("caption_assets.defs.serve.serve", noisy_server)
    monkeypatch.setattr("caption_assets.web.server.serve", noisy_server)
    judged({"a.jpg": ("An ant.", "A bee.", "An insect.")}, "[flags]\nmismatch_below = -1")
    (tmp_path / "edits.csv").write_text("key,caption\na.jpg,Mine.\n")
    for name, (words, keys) in CALLS.items():
        if name == "gc":
            (cli.project / "store/merged/.left.tmp").touch()
        document = json.loads(cli(name, *words, "--json").out)
        first = document[0] if name in ("sql", "search", "gc") else document
        assert first.keys() >= set(keys.split()), name


@pytest.mark.parametrize("name", COMMANDS)
def test_a_wrong_call_of_each_command_is_a_json_error(cli, name):
    calls = [(["--no-such-flag"], "--no-such-flag")]
    if name != "doctor":
        calls.append((CALLS.get(name, [[]])[0], "There is no project"))
    for words, message in calls:
        ran = cli(name, *words, "--json", code=2)
        error = json.loads(ran.out)["error"]
        assert (error["type"], error["exit_code"]) == ("UsageError", 2)
        assert message in error["message"]
        assert message in ran.err


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (RunFailed("it broke"), "RunFailed"),
        (KeyboardInterrupt(), "Stopped"),
        (OSError(28, "No space left on device"), "DiskFull"),
        (PermissionError(13, "Permission denied"), "OSError"),
    ],
)
def test_a_run_that_breaks_off_keeps_its_exit_code(cli, photos, monkeypatch, error, kind):
    def execute(*_, **__):
        raise error

    monkeypatch.setattr("caption_assets.defs.execute.execute", execute)
    ran = cli("run", photos, "--model", fakes.MODEL, "--json", code=1)
    reported = json.loads(ran.out)["error"]
    assert (reported["type"], reported["exit_code"]) == (kind, 1)
    assert reported["message"] in ran.err


def test_a_query_that_fails_half_way_prints_only_its_error(cli, judged):
    judged({"a.jpg": ("An ant.", "A bee.")})
    query = "select if(range < 150000, 1, error('late')) as n from range(200000)"
    assert "late" in json.loads(cli("sql", query, "--json", code=2).out)["error"]["message"]
    assert "two formats" in cli("sql", "select 1", "--json", "--format", "csv", code=2).err
