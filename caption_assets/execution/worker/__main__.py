"""One rank: `torchrun -m caption_assets.execution.worker JOB_FOLDER`."""

import contextlib
import ctypes
import os
import select
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from caption_assets import __version__
from caption_assets.backends.base import Placement, valid_text
from caption_assets.backends.load import load_captioner, load_scorer
from caption_assets.execution.worker.captioning import CaptionFeed, engine_stats
from caption_assets.execution.worker.committer import Committer
from caption_assets.execution.worker.events import Event, EventWriter, error_event
from caption_assets.execution.worker.job import Job
from caption_assets.execution.worker.scoring import ScoreFeed
from caption_assets.store.captions import ShardCaptions
from caption_assets.store.files import Files
from caption_assets.store.scores import ShardScores

_PR_SET_PDEATHSIG = 1


def die_with_parents(last_words: Callable[[], None]) -> None:
    """Calls `last_words` and exits on SIGTERM, when torchrun is gone, or when stdin closes.

    stdin is a pipe from the process that started torchrun, which never writes to it.
    """
    torchrun = os.getppid()
    if sys.platform == "linux":  # works even where the interpreter is stuck
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # Python runs handlers only on the main thread, between kernels. The wakeup pipe hears at once.
    signalled, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.signal(signal.SIGTERM, lambda *_: None)
    signal.set_wakeup_fd(wakeup)

    def watch() -> None:
        while os.getppid() == torchrun and not select.select([0, signalled], [], [], 0.5)[0]:
            pass
        try:
            last_words()
        finally:
            os._exit(128 + signal.SIGTERM)

    threading.Thread(target=watch, name="lifeline", daemon=True).start()


_KINDS: dict[str, tuple[Any, Any, type[ShardCaptions]]] = {
    "caption": (load_captioner, CaptionFeed, ShardCaptions),
    "score": (load_scorer, ScoreFeed, ShardScores),
}


def run(folder: Path, rank: int, events: EventWriter) -> None:
    job = Job.load(folder)
    files = Files(job.store)
    load, feed, rows = _KINDS[job.kind]
    committer = Committer(files, events, rows)
    committer.start(rank)

    def stop() -> None:
        committer.flush()
        events.send(Event("stopped"))

    def warn(message: str) -> None:
        message = valid_text(str(message))
        print(f"rank {rank}: {message}", flush=True)
        events.send(Event("note", message=message))

    def alive() -> None:
        events.send(Event("alive"))

    die_with_parents(stop)
    placement = Placement(job.device, rank, job.threads, job.sharing, warn, alive)
    captioner = load(job.model, job.settings, placement)
    committer.provenance = {
        **captioner.provenance,
        "workers": str(job.ranks),
        "writer": __version__,
    }
    if stats := engine_stats(captioner):
        committer.pulse = lambda: sum(stats.seconds.values())
    events.send(Event("loaded", details=dict(committer.provenance)))
    print(f"rank {rank} loaded {job.model}: {committer.provenance}", flush=True)
    try:
        feed(job, files, events, committer).drain(captioner, folder)
    finally:
        committer.flush()
    print(f"rank {rank} finished {committer.count:,} images", flush=True)
    events.send(Event("stopped"))


def take_own_slice(rank: int) -> None:
    """Before CUDA starts. Of several MIG slices, a process would see only the first."""
    devices = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    if devices[0].startswith("MIG-"):
        os.environ["CUDA_VISIBLE_DEVICES"] = devices[rank % len(devices)]


def main() -> int:
    folder, rank = Path(sys.argv[1]), int(os.environ["LOCAL_RANK"])
    take_own_slice(rank)
    events = EventWriter(folder, rank)
    events.send(Event("started"))
    try:
        run(folder, rank, events)
    except Exception as error:
        with contextlib.suppress(OSError):  # first, as the event may end the launch
            traceback.print_exc()
        events.send(error_event(error))
        return 1
    return 0


if __name__ == "__main__":
    code = main()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)  # all is committed; tearing torch down takes a second and can hang on threads
