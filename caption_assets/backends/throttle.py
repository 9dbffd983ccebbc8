"""Keeps as many requests in flight as a server can take, and gives up on those that it drops."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from caption_assets.backends.chat_client import Transient

_PROBE_AFTER = (4, 64)  # answers before one more request is risked: at first, and at most
_LONE_TIMEOUTS = 4  # in a row show that load is not their cause

T = TypeVar("T")


class Throttle:
    """The limit starts at `most`, and falls to what is in flight when the server turns one away.

    After some answers it rises by one. If that holds, it doubles with each round of requests.
    """

    def __init__(self, most: int, timeout: float) -> None:
        self.limit = most
        self.in_flight = 0
        self.closed = False  # nothing more is sent
        self._most = most
        self._timeout = timeout
        self._freed = asyncio.Event()
        self._resume_at = 0.0  # Retry-After speaks for all requests
        self._answers = 0
        self._cuts = 0
        self._cut_to = most
        self._probe_gap = self._until_probe = _PROBE_AFTER[0]
        self._lone_timeouts = 0

    def reopen(self) -> None:
        """For use in a new event loop. What it has learnt of the server holds."""
        self.closed, self._freed = False, asyncio.Event()

    async def send(self, request: Callable[[], Awaitable[T]]) -> T:
        await self._wait_for_room()
        self.in_flight += 1
        crowd, cuts, started = self.in_flight, self._cuts, time.monotonic()
        try:
            reply = await self._unless_dropped(asyncio.ensure_future(request()))
        except TimeoutError:
            self._timed_out(crowd)
            raise Transient(f"no answer in {self._timeout:g} s (timeout)") from None
        except Transient as fault:
            self._resume_at = max(self._resume_at, time.monotonic() + (fault.wait or 0))
            if fault.overloaded:
                self._cut(self.in_flight - 1)
            raise
        else:
            self._lone_timeouts = 0
            if (seconds := time.monotonic() - started) > self._timeout:  # it stood in a queue
                self._cut(int(crowd * self._timeout / seconds / 2))
            else:
                self._grow(probe_held=cuts == self._cuts and crowd > self._cut_to)
            return reply
        finally:
            self.in_flight -= 1
            self._freed.set()
            self._freed.clear()

    async def _wait_for_room(self) -> None:
        while True:
            if (pause := self._resume_at - time.monotonic()) > 0:
                await asyncio.sleep(pause)
            elif self.closed or self.in_flight >= self.limit:
                await self._freed.wait()
            else:
                return

    async def _unless_dropped(self, call: asyncio.Future[T]) -> T:
        """A request is not late while the server works off those that were sent with it.

        To send it again would only lengthen the server's queue.
        """
        overtaken_at = self._answers + 2 * self._most
        try:
            while True:
                answers = self._answers
                await asyncio.wait([call], timeout=self._timeout)
                if call.done():
                    self._answers += not isinstance(call.exception(), Transient)
                    return call.result()
                if self._answers == answers or self._answers >= overtaken_at:
                    raise TimeoutError
        finally:
            call.cancel()

    def _timed_out(self, crowd: int) -> None:
        self._lone_timeouts += crowd == 1
        if self._lone_timeouts < _LONE_TIMEOUTS:
            self._cut(self.in_flight - 1)
        else:  # one at a time, an outage would take hours to show
            self.limit = self._most

    def _cut(self, limit: int) -> None:
        self.limit = self._cut_to = max(1, min(self.limit, limit))
        self._cuts += 1

    def _grow(self, probe_held: bool) -> None:
        if self.limit == self._most:
            return
        self._until_probe -= 1
        if probe_held or not self._until_probe:
            self.limit += 1
            gap = _PROBE_AFTER[0] if probe_held else min(2 * self._probe_gap, _PROBE_AFTER[1])
            self._probe_gap = self._until_probe = gap
