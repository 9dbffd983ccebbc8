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
from caption_assets.backends.load import load_model, load_scorer
from caption_assets.errors import Unavailable
from caption_assets.execution.worker.caption import CaptionFeed, engine_stats
from caption_assets.execution.worker.committer import Committer
from caption_assets.execution.worker.events import Event, EventWriter, error_event
from caption_assets.execution.worker.job import Job, WorkQueue
from caption_assets.execution.worker.score import ScoreFeed
from caption_assets.execution.worker.verify import VerifyFeed
from caption_assets.store.captions import ShardCaptions
from caption_assets.store.claims import ShardClaims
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
    "caption": (load_model, CaptionFeed, ShardCaptions),
    "verify": (load_model, VerifyFeed, ShardClaims),
    "score": (load_scorer, ScoreFeed, ShardScores),
}


class Rank:
    """Loads the job's model, and takes rows from the queue through it until that is closed."""

    def __init__(self, folder: Path, index: int, abort: Callable[[], None]) -> None:
        """`abort` ends it at once."""
        self._folder = folder
        self._index = index
        self._abort = abort
        self._events = EventWriter(folder, index)
        self._committer: Committer | None = None
        self._feed: CaptionFeed | ScoreFeed | None = None

    def run(self) -> int:
        """Returns the exit code."""
        self._events.send(Event("started"))
        try:
            self._work(Job.load(self._folder))
        except Exception as error:
            with contextlib.suppress(OSError):  # first, as the event may end the launch
                traceback.print_exc()
            # An engine gives up after failures in a row, which may be one captioner's doing.
            owner = self._feed.failing if self._feed and isinstance(error, Unavailable) else ""
            self._events.send(error_event(error, owner))
            return 1
        self._events.send(Event("stopped"))
        return 0

    def stop(self) -> None:
        """Commits what is finished, for a rank that is about to be ended. Any thread may call."""
        if self._committer:
            self._committer.close()
        self._events.send(Event("stopped"))

    def _work(self, job: Job) -> None:
        files, events, rank = Files(job.store), self._events, self._index
        load, make_feed, rows = _KINDS[job.kind]
        self._committer = committer = Committer(files, events, rows, self._abort)
        committer.start(rank)
        with contextlib.closing(committer):
            placement = Placement(
                job.device, rank, job.threads, job.sharing, self._warn, self._alive
            )
            model = load(job.model, job.load_settings, placement)
            self._feed = feed = make_feed(job, files, events, committer)
            feed.check(model)
            committer.provenance = {
                **model.provenance,
                "workers": str(job.ranks),
                "writer": __version__,
            }
            if stats := engine_stats(model):
                committer.pulse = lambda: sum(stats.seconds.values())
            events.send(Event("loaded", details=dict(committer.provenance)))
            self._log(f"loaded {job.model}: {committer.provenance}")
            feed.serve(model, WorkQueue(self._folder))
        self._log(f"finished {committer.count:,} results")

    def _log(self, message: str) -> None:
        print(f"rank {self._index}: {message}", flush=True)

    def _warn(self, message: str) -> None:
        self._log(message := valid_text(str(message)))
        self._events.send(Event("note", message=message))

    def _alive(self) -> None:
        self._events.send(Event("alive"))


def take_own_slice(rank: int) -> None:
    """Before CUDA starts. Of several MIG slices, a process would see only the first."""
    devices = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    if devices[0].startswith("MIG-"):
        os.environ["CUDA_VISIBLE_DEVICES"] = devices[rank % len(devices)]


def main() -> int:
    index = int(os.environ["LOCAL_RANK"])
    take_own_slice(index)
    rank = Rank(Path(sys.argv[1]), index, abort=lambda: os._exit(1))
    die_with_parents(rank.stop)
    return rank.run()


if __name__ == "__main__":
    code = main()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)  # all is committed; tearing torch down takes a second and can hang on threads
