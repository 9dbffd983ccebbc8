"""Takes the rows that a rank claims through its model."""

import abc
import contextlib
import itertools
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from pathlib import Path
from typing import Any, Generic, TypeVar

import pyarrow as pa

from caption_assets.backends import base
from caption_assets.errors import Unavailable
from caption_assets.execution.worker.committer import Committer
from caption_assets.execution.worker.events import Event, EventWriter
from caption_assets.execution.worker.job import Job, ShardWork, claims
from caption_assets.store.captions import Row
from caption_assets.store.files import Files
from caption_assets.store.parquet import Parquet
from caption_assets.store.schemas import RESIZED_GROUP_ROWS
from caption_assets.store.store import resized_file, shard_file

_LEAST, _MOST = 100, 500  # of the latest results


class Breaker:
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
    """Keeps the latest shard open, and its latest row group."""

    def __init__(self, files: Files, resize: str) -> None:
        self._files = files
        self._resize = resize
        self._open = contextlib.ExitStack()
        self._shard: tuple[str, pa.Table, Parquet] | None = None
        self._group: tuple[str, int, pa.Table] | None = None

    def read(self, key: str, rows: range) -> list[tuple[Row, Row]]:
        """Each row's member and image. The rows lie in one group."""
        if self._shard is None or self._shard[0] != key:
            self._shard = None
            self._open.close()
            self._shard = (
                key,
                self._files.read_table(shard_file(key), ["label", "source_text", "metadata"]),
                self._open.enter_context(self._files.parquet(resized_file(self._resize, key))),
            )
        _, members, file = self._shard
        group, offset = divmod(rows.start, RESIZED_GROUP_ROWS)
        if self._group is None or self._group[:2] != (key, group):
            self._group = (key, group, file.read(["image_id", "image", "content_hash"], group))
        images = self._group[2].slice(offset, len(rows)).to_pylist()
        return list(zip(members.slice(rows.start, len(rows)).to_pylist(), images, strict=True))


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
