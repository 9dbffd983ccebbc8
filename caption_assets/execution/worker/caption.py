"""A rank's requests to a captioner, and the rows that its replies make."""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

from caption_assets import prompts
from caption_assets.backends.base import (
    Captioner,
    Request,
    Result,
    checked,
    valid_text,
)
from caption_assets.backends.load import require_ready
from caption_assets.backends.sanity import require_verifier
from caption_assets.config.schema import CaptionerSettings, verifier_of
from caption_assets.errors import UsageError, describe
from caption_assets.execution.worker.answer_check import AnswerCheck
from caption_assets.execution.worker.committer import Committer
from caption_assets.execution.worker.events import Event, EventWriter, Kind
from caption_assets.execution.worker.feed import Breaker, Feed
from caption_assets.execution.worker.job import Job, ShardWork
from caption_assets.execution.worker.timesheet import Timesheet
from caption_assets.replies import clean_reply
from caption_assets.store.captions import Row, caption_of
from caption_assets.store.files import Files
from caption_assets.store.fingerprints import fingerprint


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
        if not settings.verifies_itself:
            return
        try:
            require_verifier(model, self._job.model, verifier_of(settings.name, None, settings))
        except UsageError as error:  # its captions can be verified later, so it goes on
            warn(f"Its captions will stay unverified. {error}")
        else:
            if model.provenance.get("engine") == "native":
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
