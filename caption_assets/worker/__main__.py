"""One rank: `torchrun -m caption_assets.worker JOB_FOLDER`. Ranks share no collectives."""

import contextlib
import os
import sys
import traceback
from pathlib import Path
from typing import Any

from caption_assets import __version__
from caption_assets.captioners.base import Placement, valid_text
from caption_assets.captioners.load import load_captioner, load_scorer
from caption_assets.store.captions import ShardCaptions
from caption_assets.store.files import Files
from caption_assets.store.scores import ShardScores
from caption_assets.worker.captioning import CaptionFeed, engine_stats
from caption_assets.worker.committer import Committer
from caption_assets.worker.events import Event, EventWriter, error_event
from caption_assets.worker.job import Job
from caption_assets.worker.lifeline import die_with_parents
from caption_assets.worker.scoring import ScoreFeed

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
