"""Commits finished captions every few seconds, beside the model's work."""

import errno
import os
import threading
import time
from collections.abc import Mapping

from caption_assets.errors import describe
from caption_assets.store.captions import Row, ShardCaptions
from caption_assets.store.files import Files
from caption_assets.worker.events import Event, EventWriter

INTERVAL_SECONDS = 2.0


class Committer:
    def __init__(self, files: Files, events: EventWriter) -> None:
        self.provenance: Mapping[str, str] = {}
        self.broken: set[str] = set()  # shards that cannot be read or written in this launch
        self._files = files
        self._events = events
        self._rows: dict[tuple[str, str], list[Row]] = {}
        self._adding = threading.Lock()
        self._writing = threading.Lock()

    def start(self) -> None:
        threading.Thread(target=self._keep_flushing, name="commit", daemon=True).start()

    def add(self, fingerprint: str, shard: str, row: Row) -> None:
        with self._adding:
            self._rows.setdefault((fingerprint, shard), []).append(row)

    def give_up(self, shard: str, error: Exception) -> None:
        self.broken.add(shard)
        self._events.send(Event("shard_error", shard, message=describe(error)))

    def flush(self) -> None:
        with self._writing:
            with self._adding:
                batches, self._rows = self._rows, {}
            for (fingerprint, shard), rows in batches.items():
                try:
                    ShardCaptions(self._files, fingerprint, shard).append(rows, self.provenance)
                except Exception as error:
                    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
                        raise
                    self.give_up(shard, error)
                else:
                    self._events.send(Event("committed", shard, len(rows)))

    def _keep_flushing(self) -> None:
        try:
            while True:
                time.sleep(INTERVAL_SECONDS)
                self.flush()
        except Exception as error:
            self._events.send(Event("crashed", message=describe(error)))
        finally:
            os._exit(1)  # whatever the model did from here on would be lost
