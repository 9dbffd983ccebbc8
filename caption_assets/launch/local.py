"""One torchrun on this machine."""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import psutil

from caption_assets.worker.events import Event, EventReader
from caption_assets.worker.job import Job

_POLL_SECONDS = 0.1
_GRACE_SECONDS = 15


class Torchrun:
    """As a context manager, leaves no process behind."""

    def __init__(self, job: Job, environment: Mapping[str, str], log: Path) -> None:
        self.log = log
        # The system's temporary folder is on this node, where file locks work.
        self._scratch = tempfile.TemporaryDirectory(prefix="caption-assets-")
        folder = Path(self._scratch.name)
        job.save(folder)
        self._reader = EventReader(folder)
        self._ranks: list[psutil.Process] = []
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("ab") as output:
            self._process = subprocess.Popen(
                [
                    *(sys.executable, "-m", "torch.distributed.run"),
                    *("--nnodes=1", f"--nproc-per-node={job.ranks}", "--max-restarts=0"),
                    *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"),  # any free port
                    *("--local-addr=127.0.0.1", f"--log-dir={folder / 'torchrun'}"),
                    *("-m", "caption_assets.worker", str(folder)),
                ],
                # PYTHONSAFEPATH: a user's own torch.py in the current folder is not ours.
                env={**os.environ, **environment, "PYTHONSAFEPATH": "1"},
                stdin=subprocess.PIPE,  # the ranks' lifeline
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # Ctrl-C reaches us alone, and we stop the ranks in order
            )

    def __enter__(self) -> "Torchrun":
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()
        self._scratch.cleanup()

    def events(self) -> Iterator[Event]:
        """Until torchrun and its ranks have ended."""
        while self._process.poll() is None:
            yield from self._read()
            time.sleep(_POLL_SECONDS)
        self._stop()
        yield from self._read()

    def failure(self) -> str | None:
        """Why it ended badly, as far as torchrun knows; None if it ended well."""
        if self._process.returncode == 0:
            return None
        text = self.log.read_text(errors="replace")[-20_000:]
        cause = text.rpartition("Root Cause")[2]
        if killed := re.search(r"\((SIG[A-Z]+)\)", cause):
            hint = ", as the system does when memory runs out" if killed[1] == "SIGKILL" else ""
            return f"a worker was ended by {killed[1]}{hint}"
        return f"torchrun ended with code {self._process.returncode}"

    def _read(self) -> list[Event]:
        events = self._reader.read()
        for event in events:
            if event.kind == "started":
                with contextlib.suppress(psutil.NoSuchProcess):
                    self._ranks.append(psutil.Process(event.pid))
        return events

    def _stop(self) -> None:
        """Closing the lifeline makes each rank commit what it has and exit."""
        if self._process.stdin:
            self._process.stdin.close()
        with contextlib.suppress(psutil.NoSuchProcess):
            if self._process.poll() is None:
                self._ranks += psutil.Process(self._process.pid).children()
        deadline = time.monotonic() + _GRACE_SECONDS
        while any(map(_runs, self._ranks)) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS / 2)
        for rank in filter(_runs, self._ranks):
            with contextlib.suppress(psutil.NoSuchProcess):
                rank.kill()
        self._process.kill()
        self._process.wait()


def _runs(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
