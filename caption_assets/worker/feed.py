"""Takes the rows that a rank claims through its model."""

import abc
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator
from pathlib import Path
from typing import Any, Generic, TypeVar

from caption_assets.captioners import base
from caption_assets.store.captions import Row
from caption_assets.store.files import Files
from caption_assets.worker.breaker import Breaker
from caption_assets.worker.claims import claims
from caption_assets.worker.committer import Committer
from caption_assets.worker.events import Event, EventWriter
from caption_assets.worker.job import Job, ShardWork
from caption_assets.worker.reader import Reader

Model = TypeVar("Model")
Request = TypeVar("Request", base.Request, base.ToScore)
Answer = TypeVar("Answer")


class Feed(abc.ABC, Generic[Model, Request]):
    def __init__(self, job: Job, files: Files, events: EventWriter, committer: Committer) -> None:
        self._job = job
        self._files = files
        self._events = events
        self._committer = committer
        self._reader = Reader(files, job.resize)
        self._ids = itertools.count()
        self._in_flight: dict[int, tuple[ShardWork, Row]] = {}
        self._unanswered: set[int] = set()  # of the requests that the model has taken
        self._last_taken = -1
        self._noted: set[str] = set()

    @abc.abstractmethod
    def _request(self, shard: ShardWork, member: Row, image: Row) -> Request | None:
        """None for an image that it has dealt with itself."""

    @abc.abstractmethod
    def _work(self, model: Model, requests: Iterable[Request]) -> None:
        """Gives the committer a row for each."""

    def drain(self, model: Model, folder: Path) -> None:
        """First the suspects, one at a time, so that another crash shows which is guilty."""
        for shard, rows in claims(self._job, folder, suspects=True):
            self._events.send(Event("trying", shard.key, row=rows.start))
            self._work(model, self._requests(shard, rows))
            self._committer.flush()
        self._work(model, self._claimed(folder))

    def _answers(
        self, ask: Callable[[Iterable[Request]], Iterable[Answer]], requests: Iterable[Request]
    ) -> Iterator[Answer]:
        """The first answer to each request. Any other that a plug-in gives is reported."""

        def taken() -> Iterator[Request]:
            for request in requests:
                self._unanswered.add(request.id)
                self._last_taken = request.id
                yield request

        strays = Breaker("results belong to no request", "Correct the plug-in and run again.")
        for answer in ask(taken()):
            id: Any = getattr(answer, "id", None)
            if isinstance(id, Hashable) and id in self._unanswered:
                self._unanswered.remove(id)
                strays.add(None)
                yield answer
            elif isinstance(id, int) and 0 <= id <= self._last_taken:
                self._note("The plug-in answered a request twice. Its first answer is kept.")
            else:
                stray = "an id that no request has"
                if id is None:
                    stray = f"a {type(answer).__name__} in place of a result"
                self._note(f"The plug-in gave {stray}. Yield results with their requests' ids.")
                strays.add(stray)

    def _note(self, message: str) -> None:
        """Tells the user, once."""
        if message not in self._noted:
            self._noted.add(message)
            self._events.send(Event("note", message=message))

    def _claimed(self, folder: Path) -> Iterator[Request]:
        for shard, rows in claims(self._job, folder):
            if shard.key not in self._committer.broken:
                self._events.send(Event("claimed", shard.key, len(rows), row=rows.start))
                yield from self._requests(shard, rows)

    def _requests(self, shard: ShardWork, rows: range) -> list[Request]:
        try:
            made = [self._request(shard, *pair) for pair in self._reader.read(shard.key, rows)]
        except OSError as error:
            self._committer.give_up(shard.key, error)
            return []
        return [request for request in made if request is not None]
