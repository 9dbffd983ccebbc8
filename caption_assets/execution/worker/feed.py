"""Turns the rows that a rank claims into requests to its model, and the results into rows."""

import abc
import contextlib
import functools
import itertools
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, Generic, TypeVar

import pyarrow as pa

from caption_assets import prompts
from caption_assets.backends.base import (
    Captioner,
    Request,
    Result,
    Scorer,
    ToScore,
    checked,
    valid_text,
)
from caption_assets.backends.load import require_ready
from caption_assets.backends.sanity import require_verifier
from caption_assets.config.schema import CaptionerSettings
from caption_assets.errors import Unavailable, UsageError, describe
from caption_assets.execution.worker.answer_check import AnswerCheck
from caption_assets.execution.worker.committer import Committer
from caption_assets.execution.worker.events import Event, EventWriter, Kind
from caption_assets.execution.worker.job import Claim, Job, ShardWork, WorkQueue
from caption_assets.execution.worker.timesheet import Timesheet
from caption_assets.replies import clean_reply
from caption_assets.store.captions import Row, caption_of
from caption_assets.store.files import Files
from caption_assets.store.fingerprints import fingerprint
from caption_assets.store.parquet import Parquet
from caption_assets.store.schemas import RESIZED_GROUP_ROWS
from caption_assets.store.scores import ShardScores, texts_to_score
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


def engine_stats(model: object) -> Any:
    """The phases' times, if it keeps them as our engines do. A plug-in's `stats` are its own."""
    stats = getattr(model, "stats", None)
    return stats if type(stats).__module__ == "caption_assets.engine.stats" else None


class CaptionFeed(Feed[Captioner, Request]):
    """Serves the job's captioners. One that is refused or keeps failing stops, and no other."""

    _timesheet: Timesheet  # of the current call of the model

    def __init__(self, job: Job, files: Files, events: EventWriter, committer: Committer) -> None:
        super().__init__(job, files, events, committer)
        self._settings = {each.name: each for each in (job.settings, *job.others)}
        self._failures = {name: Breaker() for name in self._settings}
        self._verifying: set[str] = set()  # captioners, in their own look at the picture
        self._checks = {
            name: AnswerCheck(each.schema)
            for name, each in self._settings.items()
            if isinstance(each.schema, dict)
        }

    def check(self, model: Captioner) -> None:
        for name, settings in self._settings.items():
            with self._stopping_only(name):
                self._require_ready(model, settings)

    def _require_ready(self, model: Captioner, settings: CaptionerSettings) -> None:
        warn = functools.partial(self._note, owner=settings.name)
        require_ready(model, self._job.model, settings, warn)
        if settings.verifies_itself and model.provenance.get("engine") == "native":
            with contextlib.suppress(UsageError):  # the step that verifies reports it
                require_verifier(model, self._job.model, settings)
                self._verifying.add(settings.name)

    @contextlib.contextmanager
    def _stopping_only(self, captioner: str) -> Iterator[None]:
        """An error in the block stops this captioner. With no other, it ends the rank."""
        try:
            yield
        except Exception as error:
            if not self._job.others:
                raise
            if captioner not in self._stopped:
                kind: Kind = "refused" if isinstance(error, UsageError) else "unavailable"
                self._events.send(Event(kind, message=valid_text(describe(error)), owner=captioner))
                self._stopped.add(captioner)  # now, so the parent hears why before a row is skipped

    def _work(self, model: Captioner, requests: Iterable[Request]) -> None:
        stats = engine_stats(model)
        share = 1 / (self._job.ranks * self._job.nodes)
        self._timesheet = Timesheet(self._settings.values(), lambda: stats.seconds if stats else {})
        for result in self._results(model, requests):
            owner = self._in_flight[result.id][0].owner
            self.failing = "" if result.error is None else owner
            seconds, waited = self._timesheet.answered(owner, result.output_tokens)
            if self._finish(result, seconds * share, waited * share if stats else None):
                with self._stopping_only(owner):
                    self._failures[owner].add(result.error)

    def _results(self, model: Captioner, requests: Iterable[Request]) -> Iterator[Result]:
        """One that can be stored, for each request that the model takes."""
        for result in map(checked, self._answers(model.caption, requests)):
            cut = result.caption if result.finish_reason == "length" else None
            if check := self._checks.get(owner := self._in_flight[result.id][0].owner):
                result = check(result)
                if cut and result.error is None:
                    self._note(
                        "An answer ran out of tokens or into a loop, so a string or list in it was "
                        "ended early, and its finish_reason is length. Raise max_new_tokens, or "
                        "bound them with maxLength and maxItems.",
                        owner,
                    )
            elif cut and not clean_reply(cut):
                self._note(
                    "A reply used all its tokens before its caption, as a reasoning model does. "
                    "Raise max_new_tokens, or turn reasoning off with extra_body or system_prompt.",
                    owner,
                )
            yield result
        yield from self._lost()

    def _lost(self) -> Iterator[Result]:
        while self._unanswered:
            yield Result(self._unanswered.pop(), error="the captioner gave no result for it")

    def _request(self, shard: ShardWork, index: int, image: Row) -> Request | None:
        settings = self._settings[shard.owner]
        prompt = shard.prompts[shard.prompt_of.get(index, 0)]
        content = image["content_hash"]
        # Seeded by content, so a picture gets the same draws wherever and whenever it is run.
        seed = int(fingerprint([settings.seed, content]), 16)
        failed = image["image_id"] in shard.failed
        own = settings if self._job.others else None
        verify = bool(shard.claims) and shard.owner in self._verifying
        picture = image["image"]["bytes"]
        request = Request(next(self._ids), picture, prompt, seed, failed, own, verify=verify)
        row = {"image_id": image["image_id"], "content_hash": content, "prompt": prompt}
        self._in_flight[request.id] = (shard, row)
        if len(prompt) <= settings.max_prompt_chars:
            self._timesheet.asked(shard.owner)
            return request
        reason = prompts.prompt_over_limit(len(prompt), settings.max_prompt_chars)
        self._finish(Result(request.id, error=reason), 0.0, None)
        return None

    def _finish(self, result: Result, seconds: float, waited: float | None) -> bool:
        """Returns whether it was the image's first try."""
        shard, row = self._in_flight.pop(result.id)
        earlier = shard.failed.get(row["image_id"], 0)
        row |= {
            "status": "ok" if result.error is None else "failed",
            "caption": result.caption,
            "error": result.error,
            "finish_reason": result.finish_reason,
            "prompt_tokens": result.prompt_tokens,
            "output_tokens": result.output_tokens,
            "seconds": seconds,
            "attempts": earlier + 1,
            "wait_seconds": waited,
            "engine": self._committer.provenance.get("engine"),
        }
        self._committer.add(shard, row | self._fields(shard, result))
        return not earlier

    def _fields(self, shard: ShardWork, result: Result) -> Row:
        """Those that the committer stores apart, as the caption's row of claims."""
        if result.claims is None or shard.owner not in self._verifying:
            return {}
        text = caption_of(result.caption or "", self._settings[shard.owner])
        return {"verified": {"prompt": text, "claims": [c._asdict() for c in result.claims]}}


class ScoreFeed(Feed[Scorer, ToScore]):
    _latest: tuple[str, dict[str, dict[str, str]], dict[str, Row]] | None = None  # of one shard

    def _request(self, shard: ShardWork, index: int, image: Row) -> ToScore:
        if self._latest is None or self._latest[0] != shard.key:
            for name in shard.chunks:
                self._files.written(name)
            self._latest = (
                shard.key,
                texts_to_score(self._files, shard.key, shard.captions),
                ShardScores(self._files, shard.fingerprint, shard.key).read().rows,
            )
        id, (_, texts, stored) = image["image_id"], self._latest
        old = stored.get(id, {})
        known = old.get("text_ids") or []
        new = {name: text for name, text in texts[id].items() if name not in known}
        request = ToScore(
            next(self._ids), image["image"]["bytes"], old.get("embedding"), list(new.values())
        )
        row = {"image_id": id, "content_hash": image["content_hash"], "status": "ok"}
        row |= {"text_ids": [*known, *new], "scores": old.get("scores") or []}
        self._in_flight[request.id] = (shard, row)
        return request

    def _work(self, model: Scorer, requests: Iterable[ToScore]) -> None:
        for result in self._answers(model.score, requests):
            shard, row = self._in_flight.pop(result.id)
            row |= {"embedding": result.embedding, "scores": row["scores"] + result.scores}
            self._committer.add(shard, row)
