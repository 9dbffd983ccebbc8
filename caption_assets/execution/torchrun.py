"""One torchrun on this machine, and its watchdog."""

import contextlib
import os
import re
import subprocess
import sys
import time
from collections.abc import Mapping

import psutil

from caption_assets.config.schema import Compute
from caption_assets.execution.devices import Layout, lay_out, take_gpus
from caption_assets.execution.launcher import DROP, NO_MORE_WORK, Inbox, Polls
from caption_assets.execution.worker.events import Event, EventReader
from caption_assets.execution.worker.job import Job, WorkQueue
from caption_assets.models.locate import ModelName
from caption_assets.system.locks import temporary_folder


def run_on_node(job: Job, compute: Compute, model: ModelName, version: str, inbox: Inbox) -> Polls:
    """Completes the job with this node's devices and copy of the model, and runs it."""
    # A server does the work, and one rank keeps `concurrency` a bound.
    layout = Layout("cpu", 1, 1) if job.settings.endpoint else lay_out(compute, job.images)
    here = {name: getattr(layout, name) for name in ("device", "ranks", "threads", "sharing")}
    job = job.model_copy(update={**here, "model": job.model or model.fetch(version)})
    with contextlib.ExitStack() as stack:
        for notes in take_gpus(layout, stack):
            yield [Event("note", message=text) for text in notes]
        torchrun = stack.enter_context(Torchrun(job, layout.environment(), compute.stall_seconds))
        while torchrun.running:
            while inbox:
                if (line := inbox.popleft()) == NO_MORE_WORK:
                    torchrun.work.close()
                elif line.startswith(DROP):
                    torchrun.work.drop(line.removeprefix(DROP))
                else:
                    torchrun.work.put(line)
            yield torchrun.poll()


_GRACE_SECONDS = 15
_TAIL_CHARS = 20_000


class Torchrun:
    """As a context manager, leaves no process behind."""

    def __init__(self, job: Job, environment: Mapping[str, str], stall_seconds: float) -> None:
        self.running = True
        self._stall_seconds = stall_seconds
        # The system's temporary folder is on this node, where file locks work.
        self._held = contextlib.ExitStack()
        folder = self._held.enter_context(temporary_folder())
        job.save(folder)
        self.work = WorkQueue(folder)
        self._reader = EventReader(folder)
        self._ranks: dict[int, psutil.Process] = {}
        self._tail = ""
        with (folder / "output").open("ab") as output:
            self._process = subprocess.Popen(
                [
                    *(sys.executable, "-m", "torch.distributed.run"),
                    *("--nnodes=1", f"--nproc-per-node={job.ranks}", "--max-restarts=0"),
                    *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"),  # any free port
                    *("--local-addr=127.0.0.1", f"--log-dir={folder / 'torchrun'}"),
                    *("-m", "caption_assets.execution.worker", str(folder)),
                ],
                # PYTHONSAFEPATH: a user's own torch.py in the current folder is not ours.
                env={**os.environ, **environment, "PYTHONSAFEPATH": "1"},
                stdin=subprocess.PIPE,  # the ranks' lifeline
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # Ctrl-C reaches us alone, and we stop the ranks in order
            )
        self._output = (folder / "output").open(encoding="utf-8", errors="replace")
        # When each rank that should be working was last heard, and torchrun until all have started.
        self._heard = {self._process.pid: time.monotonic()}
        self._unstarted = job.ranks

    def __enter__(self) -> "Torchrun":
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()
        self._output.close()
        self._held.close()

    def poll(self) -> list[Event]:
        """What has happened since the last call. `running` is false once that is all."""
        events = self._read()
        if self._process.poll() is None:
            return events + self._watch()
        self._stop()
        self.running = False
        events += self._read()
        if self._process.returncode:
            events.append(Event("crashed", message=self._cause()))
        return events

    def _cause(self) -> str:
        if killed := re.search(r"\((SIG[A-Z]+)\)", self._tail.rpartition("Root Cause")[2]):
            hint = ", as the system does when memory runs out" if killed[1] == "SIGKILL" else ""
            return f"a worker was ended by {killed[1]}{hint}"
        return f"torchrun ended with code {self._process.returncode}"

    def _read(self) -> list[Event]:
        events = self._reader.read()
        for event in events:
            self._heard[event.pid] = time.monotonic()
            if event.kind == "started":
                with contextlib.suppress(psutil.NoSuchProcess):
                    self._ranks[event.pid] = psutil.Process(event.pid)
                self._unstarted -= 1
                if not self._unstarted:
                    self._heard.pop(self._process.pid, None)
            elif event.kind == "stopped":
                del self._heard[event.pid]
                if not self._heard:  # all that is left for torchrun is to exit
                    self._heard[self._process.pid] = time.monotonic()
        if text := self._output.read():
            self._tail = (self._tail + text)[-_TAIL_CHARS:]
            events.insert(0, Event("output", message=text))  # before any that ends the launch
        return events

    def _watch(self) -> list[Event]:
        """Kills one rank that has been silent too long. torchrun then stops the others."""
        for pid, heard in self._heard.items():
            # Starting is slow on a cold network disk, whatever the limit on a rank is.
            limit = self._stall_seconds if pid in self._ranks else max(self._stall_seconds, 300)
            if time.monotonic() - heard > limit:
                with contextlib.suppress(psutil.NoSuchProcess):
                    self._ranks.get(pid, self._process).kill()
                self._heard = {self._process.pid: time.monotonic()}
                reason = f"a worker did nothing for {limit:g} s (stall_seconds), and was ended"
                return [Event("crashed", message=reason)]
        return []

    def _stop(self) -> None:
        """Closing the lifeline makes each rank commit what it has and exit."""
        if self._process.stdin:
            self._process.stdin.close()
        ranks = list(self._ranks.values())
        with contextlib.suppress(psutil.NoSuchProcess):
            if self._process.poll() is None:
                ranks += psutil.Process(self._process.pid).children()
        deadline = time.monotonic() + _GRACE_SECONDS
        while any(map(_runs, ranks)) and time.monotonic() < deadline:
            time.sleep(0.05)
        for rank in filter(_runs, ranks):
            with contextlib.suppress(psutil.NoSuchProcess):
                rank.kill()
        self._process.kill()
        self._process.wait()


def _runs(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
