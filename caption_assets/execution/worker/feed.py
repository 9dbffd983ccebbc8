"""Turns the rows that a rank claims into requests to its model, and the results into rows."""

import abc
import contextlib
import itertools
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, Generic, TypeVar

import pyarrow as pa

from caption_assets.backends.base import (
    Request,
    ToScore,
)
from caption_assets.errors import Unavailable
from caption_assets.execution.worker.committer import Committer
from caption_assets.execution.worker.events import Event, EventWriter, Kind
from caption_assets.execution.worker.job import Claim, Job, ShardWork, WorkQueue
from caption_assets.store.captions import Row
from caption_assets.store.files import Files
from caption_assets.store.parquet import Parquet
from caption_assets.store.schemas import RESIZED_GROUP_ROWS
from caption_assets.store.store import resized_file
from caption_assets.system.prefetch import pauses

_LEAST, _MOST = 100, 500  # of the latest results
_IDLE_EVENT_SECONDS = 1.0


class Breaker:
    """A circuit breaker over the latest results."""

    def __init__(
        self, what: str = "images failed", fix: str = "Put that right and run again."
    ) -> None:
        self._what, self._fix = what, fix
        self._latest: deque[bool] = deque()
        self._bad = 0

    def add(self, fault: str | None) -> None:
        """Raises `Unavailable` once most of them have a fault."""
        self._latest.append(fault is not None)
        self._bad += fault is not None
        if len(self._latest) > _MOST:
            self._bad -= self._latest.popleft()
        count = len(self._latest)
        if fault is not None and count >= _LEAST and self._bad * 2 > count:
            raise Unavailable(
                f"Stopped, as {self._bad} of the last {count} {self._what}, the latest with: "
                f"{fault}. {self._fix}"
            )


class Reader:
    """Reads resized images. Keeps the latest shard open, and its latest row group."""

    def __init__(self, files: Files, resize: str) -> None:
        self._files = files
        self._resize = resize
        self._open = contextlib.ExitStack()
        self._shard: tuple[str, Parquet] | None = None
        self._group: tuple[str, int, pa.Table] | None = None

    def read(self, key: str, rows: range) -> list[Row]:
        """The rows lie in one group."""
        if self._shard is None or self._shard[0] != key:
            self.close()
            name = resized_file(self._resize, key)
            self._shard = key, self._open.enter_context(self._files.parquet(name))
        group, offset = divmod(rows.start, RESIZED_GROUP_ROWS)
        if self._group is None or self._group[:2] != (key, group):
            columns = ["image_id", "image", "content_hash"]
            self._group = (key, group, self._shard[1].read(columns, group))
        return self._group[2].slice(offset, len(rows)).to_pylist()

    def close(self) -> None:
        self._shard = None
        self._open.close()


Model = TypeVar("Model")
Asked = TypeVar("Asked", Request, ToScore)
Answer = TypeVar("Answer")


class Feed(abc.ABC, Generic[Model, Asked]):
    """One rank's loop. A subclass says what a request and a row are for its kind of model."""

    def __init__(self, job: Job, files: Files, events: EventWriter, committer: Committer) -> None:
        self.failing = ""  # the captioner of the latest result, if that was a failure
        self._job = job
        self._files = files
        self._events = events
        self._committer = committer
        self._reader = Reader(files, job.resize)
        self._ids = itertools.count()
        self._in_flight: dict[int, tuple[ShardWork, Row]] = {}
        self._unanswered: set[int] = set()  # of the requests that the model has taken
        self._last_taken = -1
        self._noted: set[tuple[str, str]] = set()
        self._stopped: set[str] = set()  # captioners, by this rank
        self._next_claim: Claim | None = None  # a suspect, at which the last stream ended
        self._stream_ended = False
        self._strays = Breaker("results belong to no request", "Correct the plug-in and run again.")

    @abc.abstractmethod
    def _request(self, shard: ShardWork, index: int, image: Row) -> Asked | None:
        """For the image in row `index`. None if it has dealt with that image itself."""

    @abc.abstractmethod
    def _work(self, model: Model, requests: Iterable[Asked]) -> None:
        """Gives the committer a row for each."""

    def check(self, model: Model) -> None:
        """Refuses a model that has just been loaded, if it cannot do the job."""

    def serve(self, model: Model, queue: WorkQueue) -> None:
        """Until the queue is closed and empty.

        A model holds its results back until it has a full batch or its requests end. So they end
        whenever the queue runs dry, and before a suspect, and the model is then called again.
        """
        with contextlib.closing(self._reader):
            while claim := self._next_claim or self._wait_for_claim(queue):
                self._next_claim, self._stream_ended = None, False
                self._work(model, self._stream(claim, queue))
                self._committer.flush()
                self._events.send(Event("idle"))  # so a later crash is not blamed on these rows
                if self._unanswered or not self._stream_ended:
                    return  # the model has skipped some, and the parent judges that

    def _wait_for_claim(self, queue: WorkQueue) -> Claim | None:
        reported = -_IDLE_EVENT_SECONDS
        for pause in pauses():
            closed = queue.closed  # first, or the last work could come between the two
            if (claim := queue.claim(self._job.ranks)) or closed:
                break
            if time.monotonic() - reported >= _IDLE_EVENT_SECONDS:
                reported = time.monotonic()
                self._events.send(Event("idle"))
            time.sleep(pause)
        return claim

    def _stream(self, first: Claim, queue: WorkQueue) -> Iterator[Asked]:
        claim: Claim | None = first
        while claim and (claim is first or not claim.alone):
            if parts := self._accept(claim, queue):
                yield from self._requests(parts, claim.rows)
            claim = None if claim.alone else queue.claim(self._job.ranks)
        self._next_claim, self._stream_ended = claim, True

    def _accept(self, claim: Claim, queue: WorkQueue) -> list[ShardWork]:
        """The parts that are still to be done. Tells the parent what becomes of each."""
        stopped, accepted = self._stopped.union(queue.dropped), []
        for part in claim.parts:
            if self._committer.gave_up(part):
                continue
            kind: Kind = "skipped"
            if part.owner not in stopped:
                kind = "trying" if claim.alone else "claimed"
                accepted.append(part)
            rows = claim.rows
            self._events.send(Event(kind, part.key, len(rows), row=rows.start, owner=part.owner))
        return accepted

    def _answers(
        self, ask: Callable[[Iterable[Asked]], Iterable[Answer]], requests: Iterable[Asked]
    ) -> Iterator[Answer]:
        """The first answer to each request. Any other that a plug-in gives is reported."""

        def taken() -> Iterator[Asked]:
            for request in requests:
                self._unanswered.add(request.id)
                self._last_taken = request.id
                yield request

        for answer in ask(taken()):
            id: Any = getattr(answer, "id", None)
            if isinstance(id, Hashable) and id in self._unanswered:
                self._unanswered.remove(id)
                self._strays.add(None)
                yield answer
            elif isinstance(id, int) and 0 <= id <= self._last_taken:
                self._note("The plug-in answered a request twice. Its first answer is kept.")
            else:
                stray = "an id that no request has"
                if id is None:
                    stray = f"a {type(answer).__name__} in place of a result"
                self._note(f"The plug-in gave {stray}. Yield results with their requests' ids.")
                self._strays.add(stray)

    def _note(self, message: str, owner: str = "") -> None:
        """Tells the user, once."""
        if (owner, message) not in self._noted:
            self._noted.add((owner, message))
            self._events.send(Event("note", message=message, owner=owner))

    def _requests(self, parts: list[ShardWork], rows: range) -> list[Asked]:
        """Those for one picture are side by side."""
        try:
            images = zip(rows, self._reader.read(parts[0].key, rows), strict=True)
            made = [self._request(part, index, image) for index, image in images for part in parts]
        except OSError as error:
            for part in parts:
                self._committer.give_up(part, error)
            return []
        return [request for request in made if request is not None]
