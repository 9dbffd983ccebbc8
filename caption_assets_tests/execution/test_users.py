"""Two accounts on one machine."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(os.getuid() != 0, reason="needs root, to act as other users")

# It imports first, since the other users may be unable to read this environment.
USER = """import os, pathlib, sys, tempfile
from caption_assets.system.locks import temporary_folder
from caption_assets.execution import devices
tempfile.tempdir, uid = sys.argv[1], int(sys.argv[2])
devices._LOCKS = pathlib.Path(tempfile.tempdir)
os.setgid(uid), os.setuid(uid), os.umask(0o077)
with temporary_folder():
    pass
layout = devices.Layout("cuda", 1, 1, (devices.Gpu("GPU-aa", "H100", 80_000),))
with devices.reserve(layout, lambda text: print(text, flush=True)):
    print("working", flush=True)
    sys.stdin.read()"""


@pytest.fixture
def shared():
    """A folder like /tmp."""
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o1777)
        yield Path(name)


def as_user(uid, folder):
    command = [sys.executable, "-c", USER, folder, str(uid)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def test_a_second_user_waits_for_the_gpu_of_one_with_a_strict_umask(shared):
    (job := shared / "caption-assets-job-another").mkdir(0o700)
    (job / "locked").touch()
    with as_user(61001, shared) as first:
        assert first.stdout.readline() == "working\n"
        with as_user(61002, shared) as second:
            assert second.stdout.readline().startswith("Waiting for another run on H100")
            first.stdin.close()
            assert second.stdout.readline() == "working\n"
    assert (first.returncode, second.returncode) == (0, 0)
    assert (job / "locked").exists()


def test_a_private_lock_file_stops_nobody_and_its_owner_mends_it(shared):
    (lock := shared / "caption-assets-GPU-aa.lock").touch(0o600)
    os.chown(lock, 61001, 61001)
    said = [as_user(uid, shared).communicate()[0] for uid in (61002, 61001, 61002)]
    assert said[0].startswith(f"Cannot open {lock}") and said[0].endswith("working\n")
    assert said[1:] == ["working\n"] * 2
