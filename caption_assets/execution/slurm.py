"""Runs each task as a Slurm job of one node, through submitit.

Jobs report through files in the project, which the nodes must share.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Mapping
from pathlib import Path

import submitit

from caption_assets.config.schema import Compute
from caption_assets.errors import UsageError, describe
from caption_assets.execution.launcher import Inbox, Task, run_task
from caption_assets.execution.worker.events import Event, EventReader, EventWriter, LineReader

_DEFAULTS = {"time": "4:00:00"}
_BEAT_SECONDS = 5
_ORPHAN_SECONDS = 120  # longer than a network file system caches a file
_QUEUE_SECONDS = 10  # between questions to the controller
_GRACE_SECONDS = 30


class SlurmLauncher:
    def __init__(self, compute: Compute, scratch: Path) -> None:
        if not shutil.which("sbatch"):
            raise UsageError(
                'launcher is "slurm", but there is no sbatch here. Run this on a login node.'
            )
        self.nodes = compute.nodes or 1
        self._compute = compute
        self._folder = scratch / "slurm"
        # One run at a time launches, so these are a killed run's.
        for folder in self._folder.glob("caption-assets-*"):
            _slurm("scancel", f"--name={folder.name}")
            shutil.rmtree(folder, ignore_errors=True)

    def start(self, task: Task, *, gpus: bool) -> "_Launch":
        options = sbatch_options(self._compute, gpus)
        return _Launch(task, self._folder / f"caption-assets-{uuid.uuid4().hex[:12]}", options)

    def close(self) -> None:
        pass


def sbatch_options(compute: Compute, gpus: bool) -> dict[str, object]:
    """For a job that captions, or without `gpus` for one that resizes."""

    def spelt(options: Mapping[str, object]) -> dict[str, object]:
        return {key.replace("_", "-"): value for key, value in options.items()}

    given = spelt(compute.slurm)
    cards = compute.gpus_per_node
    cards = int(compute.device != "cpu") if cards is None else cards
    if not gpus:
        others = [part for part in str(given.pop("gres", "")).split(",") if "gpu" not in part]
        given = {key: value for key, value in given.items() if "gpu" not in key}
        given |= {"gres": ",".join(others)} if any(others) else {}
        given |= spelt(compute.slurm_resize)
    options: dict[str, object] = dict(_DEFAULTS)
    # Slurm refuses two ways of asking for the same thing.
    if gpus and cards and not compute.slurm_asks_for_gpus:
        options["gpus-per-node"] = cards
    if "cpus-per-gpu" not in given:
        options["cpus-per-task"] = compute.cpus_per_node or 8 * max(1, cards)
    # A job's remainder is planned again instead of requeued. Before the time limit, submitit would
    # have SIGUSR2 sent, of which ranks die with no last commit.
    options |= {**given, "no-requeue": True, "signal": "TERM@30"}
    return {key: value for key, value in options.items() if value is not False}


class _Launch:
    """The job is named for its folder. A name, unlike an id, is never given to another job."""

    def __init__(self, task: Task, folder: Path, options: dict[str, object]) -> None:
        self._folder = folder
        self._reader = EventReader(folder)
        folder.mkdir(parents=True)
        (folder / "inbox").touch()
        executor = submitit.SlurmExecutor(folder, max_num_timeout=0)
        cpus = options.get("cpus-per-task")
        executor.update_parameters(
            job_name=folder.name,
            stderr_to_stdout=True,
            time=None,
            wckey=None,  # submitit's own is refused where keys are enforced
            # From Slurm 22.05 to 23.02, srun does not inherit it.
            srun_args=[f"--cpus-per-task={cpus}"] if cpus else [],
            additional_parameters=options,
        )
        try:
            # From within an allocation, its own SLURM_* variables would bind the new job.
            kept = {k: v for k, v in os.environ.items() if k.startswith(("SLURM_CONF", "SBATCH_"))}
            with submitit.helpers.clean_env():
                os.environ.update(kept)
                self._job = executor.submit(_serve, task, folder)
        except submitit.core.utils.FailedJobError as error:
            shutil.rmtree(folder, ignore_errors=True)
            raise UsageError(
                f"Slurm refused the job: {describe(error)[:500]}. Check cpus_per_node, "
                "gpus_per_node and [compute.slurm] in captions.toml."
            ) from None
        self._news = [Event("note", message=f"submitted Slurm job {self._job.job_id}")]
        self._asked = time.monotonic()
        self._closed = threading.Event()
        threading.Thread(target=self._beat, daemon=True).start()

    def send(self, line: str) -> None:
        with (self._folder / "inbox").open("a", encoding="utf-8") as stream:
            stream.write(f"{line}\n")

    def poll(self) -> list[Event]:
        gone = False
        if time.monotonic() - self._asked > _QUEUE_SECONDS:
            gone, self._asked = self._gone(), time.monotonic()
        events, self._news = self._news + self._reader.read(), []
        if gone and not (events and events[-1].kind == "ended"):
            reason = f"Slurm job {self._job.job_id} ended early"
            output = (self._job.stdout() or "")[-20_000:]
            events += [Event("output", message=output), Event("ended", message=reason)]
        return events

    def cancel(self) -> None:
        _slurm("scancel", f"--name={self._folder.name}")

    def close(self) -> None:
        deadline, pause = time.monotonic() + _GRACE_SECONDS, 0.25
        while not self._gone() and time.monotonic() < deadline:
            time.sleep(pause := min(2 * pause, 4))
        self.cancel()
        self._closed.set()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _gone(self) -> bool:
        """False while the controller does not answer."""
        return _slurm("squeue", "--all", "--noheader", f"--name={self._folder.name}") == ""

    def _beat(self) -> None:
        while not self._closed.wait(_BEAT_SECONDS):
            with contextlib.suppress(OSError):
                (self._folder / "heartbeat").write_text(str(time.time()))


def _slurm(*command: str) -> str | None:
    # The user's own filters would hide our jobs, or show those that have ended.
    plain = {k: v for k, v in os.environ.items() if not k.startswith(("SQUEUE_", "SCANCEL_"))}
    process = subprocess.run(command, capture_output=True, text=True, env=plain)
    return None if process.returncode else process.stdout.strip()


def _serve(task: Task, folder: Path) -> None:
    """On the node. Stops when the parent's heartbeat does; their clocks need not agree."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # submitit would ignore it
    writer, beat, heard = EventWriter(folder, 0), "", time.monotonic()
    inbox, sent = Inbox(), LineReader(folder / "inbox")
    with contextlib.closing(run_task(task, inbox)) as polls:
        for events in polls:
            for event in events:
                writer.send(event)
            inbox += sent.read()
            with contextlib.suppress(OSError):
                if (latest := (folder / "heartbeat").read_text()) != beat:
                    beat, heard = latest, time.monotonic()
            if time.monotonic() - heard > _ORPHAN_SECONDS:
                return
            time.sleep(0.25)
