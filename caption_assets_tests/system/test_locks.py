import errno
import fcntl
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from caption_assets import CaptionProject, UsageError
from caption_assets.system.locks import Lock

HOLDER = """import pathlib, sys
from caption_assets.system.locks import Lock
print(Lock(pathlib.Path(sys.argv[1])).take(), flush=True)
input()"""


def is_free(path):
    with Lock(path) as lock:
        return lock.take()


def test_a_lock_dies_with_its_process(tmp_path):
    command = [sys.executable, "-c", HOLDER, tmp_path / "lock"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"True\n"
        assert not is_free(tmp_path / "lock")
        holder.kill()
    assert is_free(tmp_path / "lock")


def test_a_lock_excludes_other_threads_and_any_thread_can_free_it(tmp_path):
    with ThreadPoolExecutor(1) as other:
        with Lock(tmp_path / "lock") as lock:
            assert other.submit(lock.take).result()
            assert not is_free(tmp_path / "lock")
            assert not other.submit(is_free, tmp_path / "lock").result()
        assert is_free(tmp_path / "lock")


def test_a_lock_and_the_first_releases_plain_flock_exclude_each_other(tmp_path):
    with (tmp_path / "lock").open("w") as plain:
        with Lock(tmp_path / "lock") as lock, pytest.raises(BlockingIOError):
            assert lock.take()
            fcntl.flock(plain, fcntl.LOCK_EX | fcntl.LOCK_NB)
        fcntl.flock(plain, fcntl.LOCK_EX | fcntl.LOCK_NB)
        assert not is_free(tmp_path / "lock")


def test_a_link_in_a_locks_place_does_not_make_its_target_public(tmp_path):
    (tmp_path / "private").touch(0o600)
    (tmp_path / "lock").symlink_to(tmp_path / "private")
    with pytest.raises(OSError, match="lock"):
        Lock(tmp_path / "lock")
    assert (tmp_path / "private").stat().st_mode & 0o777 == 0o600


@pytest.fixture
def refusing_flock(tmp_path, monkeypatch):
    """Makes `tmp_path` the mount point of a file system whose flock fails with an errno."""

    def mount(code):
        def flock(*_):
            raise OSError(code, os.strerror(code))

        monkeypatch.setattr(fcntl, "flock", flock)
        monkeypatch.setattr(os.path, "ismount", lambda path: path == tmp_path)

    return mount


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
@pytest.mark.parametrize("wait", [False, True])
def test_a_file_system_without_flock_is_named(tmp_path, refusing_flock, code, wait):
    refusing_flock(code)
    with Lock(tmp_path / "a/b/lock") as lock, pytest.raises(UsageError) as refusal:
        lock.take(wait=wait)
    assert f"mounted at {tmp_path} refuses flock ({os.strerror(code)})" in str(refusal.value)


def test_a_run_on_a_file_system_without_flock_names_it(cli, photos, tmp_path, refusing_flock):
    refusing_flock(errno.ENOSYS)
    assert f"mounted at {tmp_path} " in cli("prepare", photos, code=2).err
    with pytest.raises(UsageError, match="refuses flock"):
        CaptionProject(cli.project).prepare(quiet=True)
