"""Captions through an OpenAI-compatible server: what is tried again, and when it all stops."""

import asyncio
import dataclasses
import functools
import itertools
import random
import time
from collections.abc import Iterable, Iterator

from caption_assets.backends.base import Placement, Request, Result
from caption_assets.backends.chat_client import (
    ChatClient,
    Fault,
    Refused,
    Transient,
    read_reply,
    read_support,
    refused_default,
    request_body,
)
from caption_assets.backends.throttle import Throttle
from caption_assets.backends.yes_no import support_in
from caption_assets.config import schema
from caption_assets.errors import Unavailable, UsageError

BACKOFF_SECONDS = 0.5  # doubled for each retry, up to a minute
RATE_LIMIT_SECONDS = 600.0  # how long one image waits out 429s, which use up no retries
_HEARTBEAT_SECONDS = 0.5
_HOPELESS_IMAGES = 48  # refused before any succeeds
_OUTAGE_IMAGES = 8  # at least so many in a row must use up their retries


class EndpointCaptioner:
    def __init__(
        self, model: str, settings: schema.CaptionerSettings, placement: Placement
    ) -> None:
        self._model = model
        self._settings = settings
        self._alive = placement.alive
        self._warn = functools.cache(placement.warn)  # says each thing once
        self._client = ChatClient(settings)
        self._dropped: set[str] = set()  # fields that the server refuses
        self._accepted: set[str] = set()  # those of the requests that it has answered
        self._reached = False  # whether it has ever answered
        self._misses = 0  # tries to reach it
        self._exhausted: set[int] = set()  # images in a row
        self._refused: set[int] = set()
        self._throttle = Throttle(settings.concurrency, settings.timeout)
        self.provenance = {
            "engine": "endpoint",
            "endpoint": self._client.url,
            "concurrency": str(settings.concurrency),
        }

    def caption(self, requests: Iterable[Request]) -> Iterator[Result]:
        source, most = iter(requests), self._settings.concurrency
        throttle = self._throttle
        throttle.reopen()
        tasks: set[asyncio.Task[Result]] = set()
        failure = None
        with asyncio.Runner() as runner:
            loop = runner.get_loop()
            try:
                while True:
                    for request in itertools.islice(source, 0 if failure else most - len(tasks)):
                        tasks.add(loop.create_task(self._caption(request, throttle)))
                    if not tasks:
                        break
                    wait = asyncio.wait(
                        tasks, timeout=_HEARTBEAT_SECONDS, return_when=asyncio.FIRST_COMPLETED
                    )
                    done, tasks = loop.run_until_complete(wait)
                    if not done:  # every wait has its own end, so this is no stall
                        self._alive()
                    yield from (task.result() for task in done if not task.exception())
                    failure = failure or next(filter(None, (t.exception() for t in done)), None)
                    throttle.closed = failure is not None
                    # Those in flight at a failure are paid for, and so are awaited.
                    if failure and not throttle.in_flight and not any(t.done() for t in tasks):
                        break
            finally:
                for task in tasks:
                    task.cancel()
                loop.run_until_complete(self._close(tasks))
        if failure:
            raise failure

    async def _close(self, tasks: set[asyncio.Task[Result]]) -> None:
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._client.close()

    async def _caption(self, request: Request, throttle: Throttle) -> Result:
        retries, patience = self._settings.max_retries, None
        for attempt in itertools.count():
            try:
                result = await self._ask(request, throttle)
                break
            except Fault as fault:
                if error := self._client.wrong_call(fault, has_captioned=bool(self._accepted)):
                    raise error from None
                if not isinstance(fault, Transient):
                    result = self._refuse(request, fault)
                    break
                self._note(fault, attempt, throttle)
                patience = patience or time.monotonic() + RATE_LIMIT_SECONDS
                asked_to_wait = fault.status == 429 or (fault.status == 503 and fault.wait)
                retries -= not (asked_to_wait and time.monotonic() < patience)
                if retries < 0:
                    return self._give_up(request, f"{fault}, after {attempt + 1} tries")
            backoff = min(60, BACKOFF_SECONDS * 2 ** min(attempt, 16))
            await asyncio.sleep(backoff * random.uniform(0.5, 1))
        self._reached = True
        self._exhausted.clear()
        return result

    async def _ask(self, request: Request, throttle: Throttle) -> Result:
        """Leaves out a default that is refused: for good, once the request succeeds without it."""
        settings, suspects = self._settings, set[str]()
        fields = set[str]()

        async def post() -> object:
            body = request_body(self._model, settings, request, self._dropped | suspects)
            fields.clear()
            fields.update(body)
            return await self._client.complete(body)

        while True:
            try:
                reply = await throttle.send(post)
                break
            except Refused as refusal:
                if not (field := refused_default(settings, fields - self._accepted, refusal)):
                    raise
                suspects.add(field)
        self._dropped |= suspects
        for field in sorted(suspects - {"max_tokens", "logprobs"}):
            self._warn(f"{self._client.url} refuses the default {field}, so the server's applies.")
        result = read_reply(self._client, request.id, reply, one_sentence=settings.first_sentence)
        self._accepted |= fields
        if request.yes_no:
            result = dataclasses.replace(result, support=read_support(reply))
            if result.support is None and support_in(result.caption or "") is not None:
                self._warn(
                    f"{self._client.url} gives no log-probabilities for its answer, so a claim's "
                    "support is 1 for Yes and 0 for No."
                )
        return result

    def _refuse(self, request: Request, refusal: Fault) -> Result:
        if not self._accepted:
            _count(request, self._refused)
        if not self._accepted and len(self._refused) >= _HOPELESS_IMAGES:
            raise UsageError(
                f"{self._client.url} refuses every image ({refusal}). Change the setting that "
                "it names, or set it to null in --extra-body, and run again."
            )
        return Result(request.id, error=str(refusal))

    def _give_up(self, request: Request, reason: str) -> Result:
        _count(request, self._exhausted)
        if len(self._exhausted) > max(_OUTAGE_IMAGES, self._settings.concurrency):
            fix = "Run again later."
            if not self._accepted:
                sees = " and takes images" if self._settings.image else ""
                fix = f"Check in its log that the model is loaded{sees}, and run again."
            raise Unavailable(f"{self._client.url} keeps failing ({reason}). {fix}")
        return Result(request.id, error=reason)

    def _note(self, fault: Transient, attempt: int, throttle: Throttle) -> None:
        self._reached |= fault.reached
        self._misses += not throttle.in_flight  # else the server may be busy with another
        if not self._reached and (self._misses > 2 or attempt >= self._settings.max_retries):
            raise Unavailable(
                f"Cannot reach {self._client.url} ({fault}). "
                "Start the server, or correct --endpoint."
            )
        if fault.wait and fault.wait >= 30:
            minutes = max(1, round(fault.wait / 60))
            self._warn(f"{self._client.url} asks for a pause of {minutes} min.")


def _count(request: Request, images: set[int]) -> None:
    """The many questions about one picture are one sign of a fault in the server."""
    if not request.failed_before:
        images.add(hash(request.image) if request.yes_no else request.id)
