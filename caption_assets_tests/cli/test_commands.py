import csv
import io
import os
import pty
import re
import subprocess
import sys

import pytest
import typer

from caption_assets.cli.app import app
from caption_assets_tests.support.pictures import write_photos


@pytest.fixture
def prepared(cli, tmp_path):
    cli("prepare", write_photos(tmp_path / "in", "=1+1.jpg", "[bold]\x1b[2Jx.jpg", 'a,"b"\n.jpg'))
    return cli


@pytest.mark.parametrize(
    ("words", "unwanted"),
    [
        (["run", "--help"], {"torch", "dagster", "pyarrow", "duckdb", "rich"}),
        (["status"], {"torch", "dagster", "transformers"}),
    ],
)
def test_quick_commands_import_nothing_heavy(prepared, words, unwanted):
    command = [sys.executable, "-X", "importtime", "-m", "caption_assets"]
    ran = subprocess.run([*command, *prepared.arguments(*words)], capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in ran.stderr.splitlines()}
    assert "typer" in imported
    assert ran.stdout
    assert not imported & unwanted


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["run"], "There is no project"),
        (["status"], "There is no project"),
        (["sql", "select 1"], "There is no project"),
        (["ui"], "There is no project"),
        (["run", "nowhere"], "does not exist"),
        (["run", "texts"], "only 1 .txt files"),
        (["run", "texts/names.txt"], "has no rows"),
        (["run", "photos/{ant,asp}"], "asp does not exist"),
        (["run", "photos", "--max-aspect", "0.5"], "1 or more"),
        (["run", "photos", "--prompt", "x" * 100_001], "max_prompt_chars"),
        (["run", "photos", "--model", "smolvlm2-256"], "Did you mean smolvlm2-256m?"),
        (["run", "photos", "--model", "./texts"], "has no weights"),
        (["run", "photos", "--size", "0"], "resize.size = 0"),
        (["run", "photos", "--dtype", "int3"], "bfloat16"),
        (["run", "photos", "--labels", "texts/names.txt"], "names none of the labels"),
        (["run", "nope://photos"], "fsspec"),
    ],
)
def test_a_wrong_call_exits_2_and_leaves_nothing(cli, photos, monkeypatch, words, message):
    monkeypatch.chdir(photos.parent)
    os.mkdir("texts")
    (photos.parent / "texts/names.txt").write_text("n01 tench\n")
    assert message in cli(*words, code=2).err
    assert not cli.project.exists()


def test_json_has_native_values(prepared):
    query = (
        "select 1.5 as a, sum(width) as b, ['x'] as c, 'nan'::double as d, 1 as a,"
        " any_value(metadata) as e, true as f, now() as g from images"
    )
    [row] = prepared.sql(query)
    assert isinstance(row.pop("g"), str)
    assert row == {"a": 1.5, "b": 144, "c": ["x"], "d": None, "e": {}, "a_1": 1, "f": True}
    assert prepared.sql("from images where false") == []


def test_names_stay_text_in_every_format(prepared):
    query = "select key, -1 as n from images order by key"
    rows = list(csv.reader(io.StringIO(prepared("sql", query, "--format", "csv").out)))
    assert rows[1:] == [["'=1+1.jpg", "-1"], ["[bold]\x1b[2Jx.jpg", "-1"], ['a,"b"\n.jpg', "-1"]]
    assert "\n=1+1" in prepared("sql", query, "--format", "csv", "--no-guard-formulas").out
    assert "[bold]\\x1b[2Jx.jpg" in prepared("sql", query).out


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("drop table images", "read-only"),
        ("select capton from captions", "caption"),
        (" ", "empty"),
    ],
)
def test_a_bad_query_is_explained(prepared, query, message):
    assert message in prepared("sql", query, code=2).err
    assert len(prepared.sql("from images")) == 3


@pytest.mark.acceptance
def test_a_terminal_gets_a_bar_with_rate_and_eta(cli, echo_flags, control):
    control.set(delay=0.4)
    ours, theirs = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "120"}
    process = cli.start("run", *echo_flags, stdout=theirs, stderr=theirs, env=environment)
    os.close(theirs)
    screen = b""
    with os.fdopen(ours, "rb", buffering=0) as terminal:
        try:
            while chunk := terminal.read(4096):
                screen += chunk
        except OSError:  # how Linux says that the other end has closed
            pass
    assert process.wait() == 0
    assert "\u2501" in screen.decode()
    assert b"images/s, ETA 0:00:0" in screen
    assert b"Next: caption-assets sql" in screen


@pytest.mark.parametrize("name", ["run", "prepare", "ui"])
def test_grouped_help_lists_each_flag_once(cli, name):
    listed = re.findall(r"(?m)^  (?:-h, )?(--[\w-]+)", cli(name, "--help").out)
    flags = [p.opts[0] for p in typer.main.get_command(app).commands[name].params]
    assert sorted(listed) == sorted(["--help", *(flag for flag in flags if flag[0] == "-")])


def test_the_first_screen_of_runs_help_has_the_ten_common_flags(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    screen = cli("run", "--help").out.splitlines()[:24]
    assert max(map(len, screen)) <= 80
    assert [line.split()[0] for line in screen if line.startswith("  --")] == [
        *("--recipe", "--model", "--prompt", "--max-new-tokens", "--limit", "--labels"),
        *("--size", "--endpoint", "--project", "--json"),
    ]
