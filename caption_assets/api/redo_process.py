"""Runs a redo's captioner in a process of its own, as Dagster needs a main thread."""

import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

from caption_assets.errors import describe
from caption_assets.project import Project

_STOP_SECONDS = 30
_TAIL_BYTES = 4000


class RedoProcess:
    def __init__(self, project: Project, captioner: str) -> None:
        self.captioner, self._log = captioner, project.logs / f"redo-{captioner}.log"
        project.logs.mkdir(exist_ok=True)
        command = [sys.executable, "-P", "-m", __name__, str(project.folder), captioner]
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, process_group=0
            )

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    def describe(self) -> dict[str, Any]:
        state = "running" if self.running else "failed" if self._process.returncode else "done"
        tail = self._log.read_bytes()[-_TAIL_BYTES:] if self._log.exists() else b""
        message = tail.decode(errors="replace").strip().rpartition("\n")[2]
        return {"captioner": self.captioner, "state": state, "message": message}

    def stop(self) -> None:
        """What it has finished is kept, and the next run does the rest."""
        self._process.send_signal(signal.SIGINT)
        try:
            self._process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()


def _run(folder: Path, captioner: str) -> str | None:
    """Why it has failed, if it has."""
    from caption_assets.api.progress import TerminalProgress
    from caption_assets.api.run import run_captioner

    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with TerminalProgress() as progress:
            summary = run_captioner(Project.open(folder), captioner, progress)
    except Exception as error:
        return describe(error)
    if summary.failures or summary.unfinished:
        why = " ".join(summary.failures[:1]) or f"{summary.unfinished:,} captions have failed."
        return f"{' '.join(why.split())} `caption-assets run` tries again."
    return None


if __name__ == "__main__":
    sys.exit(_run(Path(sys.argv[1]), sys.argv[2]))
