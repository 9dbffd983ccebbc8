"""Divides a rank's time among its results, so that their `seconds` add up to it."""

import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from caption_assets.config.schema import CaptionerSettings


@dataclass
class _Account:
    """Of one captioner."""

    mean_tokens: float  # of its replies; its limit until it has one
    asked: int = 0  # only the thread that makes requests writes this
    answered: int = 0
    seconds: float = 0  # that no result has been charged yet
    waited: float = 0


class Timesheet:
    """A result costs the time since its captioner's last one.

    Captioners that share the model divide that time by how many requests each has open. For the
    time spent decoding, a request counts by the mean length of its captioner's replies.
    """

    def __init__(
        self,
        captioners: Iterable[CaptionerSettings],
        phases: Callable[[], Mapping[str, float]],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`phases` gives the engine's seconds so far, by phase."""
        self._accounts = {each.name: _Account(each.max_new_tokens) for each in captioners}
        self._phases = phases
        self._clock = clock
        self._last = self._read()

    def asked(self, captioner: str) -> None:
        self._accounts[captioner].asked += 1

    def answered(self, captioner: str, tokens: int | None) -> tuple[float, float]:
        """The result's seconds, and how many of them were a wait for images."""
        last, self._last = self._last, self._read()
        elapsed, waited, decoding = (a - b for a, b in zip(self._last, last, strict=True))
        decoding = min(decoding, elapsed)  # a phase is counted when it ends
        accounts = [(each, each.asked - each.answered) for each in self._accounts.values()]
        requests = sum(count for _, count in accounts)
        all_tokens = sum(count * each.mean_tokens for each, count in accounts)
        for each, count in accounts:
            each.seconds += (elapsed - decoding) * count / requests
            each.seconds += decoding * count * each.mean_tokens / all_tokens
            each.waited += waited * count / requests
        account = self._accounts[captioner]
        account.answered += 1
        account.mean_tokens += ((tokens or 1) - account.mean_tokens) / account.answered
        charged, account.seconds, account.waited = (account.seconds, account.waited), 0, 0
        return charged

    def _read(self) -> tuple[float, float, float]:
        phases = self._phases()
        return self._clock(), phases.get("data", 0), phases.get("decode", 0)
