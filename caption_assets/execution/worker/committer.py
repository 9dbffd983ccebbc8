"""Commits finished captions every few seconds, beside the model's work."""

import contextlib
import threading
import time
from collections.abc import Callable, Mapping

from caption_assets.backends.base import valid_text
from caption_assets.errors import DiskFull, describe
from caption_assets.execution.worker.events import Event, EventWriter, error_event
from caption_assets.execution.worker.job import ShardWork
from caption_assets.store.captions import Row, ShardCaptions
from caption_assets.store.claims import ShardClaims
from caption_assets.store.files import DamagedFile, Files

INTERVAL_SECONDS = 2.0
_FIRST_ROWS = 100  # are committed at once, for the parent to judge
_LOG_EVERY_SECONDS = 60


class Committer:
    def __init__(
        self,
        files: Files,
        events: EventWriter,
        kind: type[ShardCaptions],
        abort: Callable[[], None],
    ) -> None:
        """`abort` ends the rank, once nothing more can be committed."""
        self._abort = abort
        self._closed = False
        self._kind = kind
        self._provenance: Mapping[str, str] = {}
        self._broken: set[tuple[str, str]] = set()  # by owner and shard
        self.pulse: Callable[[], object] = lambda: None  # differs whenever the model has computed
        self.count = 0
        self._files = files
        self._events = events
        self._rows: dict[tuple[str, str], tuple[ShardWork, list[Row]]] = {}  # the same
        self._added, self._due = 0, threading.Event()
        self._adding = threading.Lock()
        self._writing = threading.Lock()

    @property
    def provenance(self) -> Mapping[str, str]:
        return self._provenance

    @provenance.setter
    def provenance(self, given: Mapping[str, str]) -> None:
        """Kept as text, whatever a plug-in gives."""
        self._provenance = {valid_text(str(k)): valid_text(str(v)) for k, v in given.items()}

    def start(self, rank: int) -> None:
        threading.Thread(target=self._keep_flushing, args=[rank], daemon=True).start()

    def close(self) -> None:
        """Commits the last rows, and ends the thread."""
        self._closed = True
        self._due.set()
        self.flush()

    def add(self, work: ShardWork, row: Row) -> None:
        with self._adding:
            self._rows.setdefault((work.owner, work.key), (work, []))[1].append(row)
            self._added += 1
        if self._added == _FIRST_ROWS:
            self._due.set()

    def give_up(self, work: ShardWork, error: Exception) -> None:
        """For work that cannot be read or written in this launch."""
        self._broken.add((work.owner, work.key))
        damaged = error.name if isinstance(error, DamagedFile) else ""
        self._events.send(
            Event("shard_error", work.key, message=describe(error), file=damaged, owner=work.owner)
        )

    def gave_up(self, work: ShardWork) -> bool:
        return (work.owner, work.key) in self._broken

    def flush(self) -> None:
        with self._writing:
            with self._adding:
                batches, self._rows = self._rows, {}
            for work, rows in batches.values():
                captions = self._kind(self._files, work.fingerprint, work.key)
                try:
                    self._commit_claims(work, rows)
                    name = captions.append(rows, self.provenance)
                except DiskFull:
                    raise
                except Exception as error:
                    self.give_up(work, error)
                else:
                    self.count += len(rows)
                    self._events.send(
                        Event("committed", work.key, len(rows), file=name, owner=work.owner)
                    )

    def _commit_claims(self, work: ShardWork, rows: list[Row]) -> None:
        """Of captions that were verified as they were made. Their time is in the captions' rows.

        They go first, so that no stop between the two has a picture looked at again for them.
        """
        untimed = {"seconds": None, "attempts": 1}
        if claims := [row | row["verified"] | untimed for row in rows if "verified" in row]:
            ShardClaims(self._files, work.claims, work.key).append(claims, self.provenance)

    def _keep_flushing(self, rank: int) -> None:
        pulse, logged, counted = None, time.monotonic(), 0
        try:
            while not self._closed:
                self._due.wait(INTERVAL_SECONDS)
                self._due.clear()
                self.flush()
                if (latest := self.pulse()) != pulse:
                    pulse = latest
                    self._events.send(Event("alive"))
                if (seconds := time.monotonic() - logged) >= _LOG_EVERY_SECONDS:
                    rate = (self.count - counted) / seconds
                    logged, counted = logged + seconds, self.count
                    with contextlib.suppress(OSError):
                        print(f"rank {rank}: {counted:,} results, {rate:.2f}/s", flush=True)
        except BaseException as error:
            try:
                self._events.send(error_event(error))
            finally:
                self._abort()  # whatever the model did from here on would be lost
