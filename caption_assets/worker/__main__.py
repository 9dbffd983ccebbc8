"""One rank: `torchrun -m caption_assets.worker JOB_FOLDER`. Ranks share no collectives."""

import os
import sys
import time
import traceback
from pathlib import Path

from caption_assets.captioners.base import Placement
from caption_assets.captioners.load import load_captioner
from caption_assets.errors import Unavailable, UsageError, describe
from caption_assets.store.files import Files
from caption_assets.worker.committer import Committer
from caption_assets.worker.events import Event, EventWriter, Kind
from caption_assets.worker.feed import Feed
from caption_assets.worker.job import Job
from caption_assets.worker.lifeline import die_with_parents


def run(folder: Path, rank: int, events: EventWriter) -> None:
    job = Job.load(folder)
    files = Files(job.store)
    committer = Committer(files, events)
    committer.start()
    die_with_parents(committer.flush)

    def warn(message: str) -> None:
        print(f"rank {rank}: {message}", flush=True)
        events.send(Event("warning", message=message))

    placement = Placement(job.device, rank, job.threads, job.sharing, warn)
    captioner = load_captioner(job.model, job.settings, placement)
    committer.provenance = {**captioner.provenance, "workers": str(job.ranks)}
    events.send(Event("loaded", details=dict(committer.provenance)))
    print(f"rank {rank} loaded {job.model}: {committer.provenance}", flush=True)

    feed = Feed(job, files, events, committer)
    last = time.monotonic()
    try:
        for result in captioner.caption(feed.requests(folder)):
            now = time.monotonic()
            feed.finish(result, (now - last) / job.ranks)
            last = now
    finally:
        committer.flush()


def main() -> int:
    folder, rank = Path(sys.argv[1]), int(os.environ["LOCAL_RANK"])
    events = EventWriter(folder, rank)
    events.send(Event("started"))
    try:
        run(folder, rank, events)
    except Exception as error:
        traceback.print_exc()
        kinds: dict[type, Kind] = {UsageError: "refused", Unavailable: "unavailable"}
        events.send(Event(kinds.get(type(error), "crashed"), message=describe(error)))
        return 1
    return 0


if __name__ == "__main__":
    code = main()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)  # all is committed; tearing torch down takes a second and can hang on threads
