"""Makes the Hugging Face client wait out rate limits and server errors, and say so.

The client retries only some of its calls, and those in silence. Its other callers may take a
refusal for a missing file. So each request of its session is retried here, below all of them.
"""

import contextlib
import itertools
import logging
import time
from collections.abc import Callable, Generator, Iterator
from typing import Any

from caption_assets.errors import Unavailable

_PASSING = frozenset({408, 429, 500, 502, 503, 504})
_TRIES = 6
_LONGEST_WAIT = 3600  # seconds; a rate limit's window is 300

_listeners: list[Callable[[str], None]] = [logging.getLogger(__name__).warning]


def retry_hub_requests() -> None:
    """From here on. A request that never gets through raises `Unavailable`."""
    from huggingface_hub import get_session

    session = get_session()
    if session.auth is None:  # else the program that we run in has its own plans
        session.auth = _retrying()


@contextlib.contextmanager
def announcing_waits(note: Callable[[str], None]) -> Iterator[None]:
    """`note` hears of the waits on all threads. With no listener, they are logged."""
    _listeners.append(note)
    try:
        yield
    finally:
        _listeners.remove(note)


def gave_up(error: BaseException | None) -> Unavailable | None:
    """The end of the retries, if that is what lies behind the error."""
    while error and not isinstance(error, Unavailable):
        error = error.__cause__ or error.__context__
    # A new one, as raising the old would close the chain of causes to a loop.
    return Unavailable(error) if error else None


def _retrying() -> Any:
    from huggingface_hub.utils import httpx

    class Retrying(httpx.Auth):
        """An auth flow is httpx's one hook that may send a request again."""

        def auth_flow(self, request: Any) -> Generator[Any, Any, None]:
            reads = request.method in ("GET", "HEAD") or "/paths-info/" in request.url.path
            for attempt in itertools.count(1):
                response = yield request
                if not reads or response.status_code not in _PASSING:
                    return
                _wait(response, attempt)

    return Retrying()


def _wait(response: Any, attempt: int) -> None:
    from huggingface_hub.utils import parse_ratelimit_headers

    limited = response.status_code == 429
    limit = parse_ratelimit_headers(response.headers)
    asked = response.headers.get("Retry-After", "")
    if limited and limit and limit.remaining == 0:
        seconds = limit.reset_in_seconds + 1
    else:
        seconds = int(asked) if asked.isdecimal() else 2 ** (attempt - 1)
    trouble = "is limiting our requests" if limited else "has a fault"
    said = f"The Hugging Face Hub {trouble} (HTTP {response.status_code})"
    if attempt == _TRIES or seconds > _LONGEST_WAIT:
        how_long = f"after {attempt} tries" if attempt == _TRIES else f"for {seconds:,} s more"
        login = " `hf auth login` raises the limit." if limited else ""
        raise Unavailable(f"{said}, {how_long}. Try again later.{login}")
    _listeners[-1](f"{said}. Trying again in {seconds:,} s.")
    time.sleep(seconds)
