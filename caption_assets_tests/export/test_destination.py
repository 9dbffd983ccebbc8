"""The folder that an export goes to: after a kill, beside another export, and with files in it."""

import errno
import os
import signal
import subprocess
import sys

import filelock
import pytest

from caption_assets_tests.support.commands import Cli
from caption_assets_tests.support.sources import write_files

# The CLI, which sends itself a signal at its nth call of a method of Path.
SIGNALLED = """
import os, pathlib, sys
from caption_assets.cli.app import main

method, nth, signal = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
real, calls = getattr(pathlib.Path, method), []

def counted(*arguments, **options):
    calls.append(arguments)
    if len(calls) == nth:
        os.kill(os.getpid(), signal)
    return real(*arguments, **options)

setattr(pathlib.Path, method, counted)
del sys.argv[1:4]
main()
"""
WHOLE = ["README.md", "dataset.toml", "images"]


@pytest.fixture
def cli(classes, capfd):
    return Cli(classes, capfd)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def start(cli, out, method, nth, number):
    words = cli.arguments("export", "--format", "sidecar", "--out", out)
    return subprocess.Popen(
        [sys.executable, "-c", SIGNALLED, method, str(nth), str(number), *words]
    )


def names(folder):
    return sorted(os.listdir(folder))


@pytest.mark.slow
@pytest.mark.parametrize(("method", "nth"), [("write_text", 2), ("rename", 3)])
def test_a_killed_export_is_done_again(cli, out, method, nth):
    assert start(cli, out, method, nth, signal.SIGKILL.value).wait() == -signal.SIGKILL
    write_files(out, {"notes.txt": "mine"})
    left = names(out)
    assert "notes.txt" in cli("export", "--out", out, code=2).err
    assert names(out) == left
    (out / "notes.txt").unlink()
    cli("export", "--format", "jsonl", "--out", out)
    assert names(out) == ["README.md", "captions.jsonl", "images"]
    assert len(list(out.glob("images/**/*.*"))) == 39


@pytest.mark.slow
def test_a_live_export_keeps_its_folder(cli, out):
    first = start(cli, out, "write_text", 2, signal.SIGSTOP.value)
    try:
        os.waitpid(first.pid, os.WUNTRACED)
        assert "Another export is writing" in cli("export", "--out", out, code=2).err
    finally:
        first.send_signal(signal.SIGCONT)
    assert first.wait() == 0
    assert names(out) == WHOLE
    assert len(names(out / "images")) == 2 * 39


@pytest.mark.parametrize("name", ["README.md", ".env", ".mine.tmp/a.txt", "images/a.jpg"])
def test_the_users_own_file_is_named_and_kept(cli, out, name):
    write_files(out, {name: "mine"})
    top = name.partition("/")[0]
    assert f"is not empty: it holds {top}" in cli("export", "--out", out, code=2).err
    assert (names(out), (out / name).read_text()) == ([top], "mine")


def test_a_finished_export_is_not_overwritten(cli, out):
    cli("export", "--format", "sidecar", "--out", out)
    assert "not empty" in cli("export", "--out", out, code=2).err
    assert names(out) == WHOLE


def test_a_folder_without_locks_takes_an_export_but_loses_no_draft(cli, out, monkeypatch):
    def lock(descriptor, real=filelock.lock_descriptor, **options):
        if any(os.path.samestat(os.fstat(descriptor), file.stat()) for file in out.glob("*")):
            raise OSError(errno.ENOSYS, "Function not implemented")
        return real(descriptor, **options)

    monkeypatch.setattr(filelock, "lock_descriptor", lock)
    (draft := out / f".{'0' * 32}.tmp").mkdir(parents=True)
    assert draft.name in cli("export", "--out", out, code=2).err
    draft.rmdir()
    cli("export", "--format", "sidecar", "--out", out)
    assert names(out) == WHOLE
