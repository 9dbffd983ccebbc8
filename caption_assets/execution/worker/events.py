"""What ranks and nodes tell their parent: lines appended to a file, so none waits for a reader."""

import functools
import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from caption_assets.backends.base import valid_text
from caption_assets.errors import DiskFull, Unavailable, UsageError, describe

Kind = Literal[
    "started",
    "loaded",
    "alive",  # it has computed something or waits for a server, though no result is ready
    "claimed",  # `count` rows from `row` on
    "trying",  # one row, with nothing else in flight
    "committed",  # `count` rows, in `file`
    "skipped",  # `count` rows of a captioner that has stopped
    "progress",  # `count` images are made, and not yet committed
    "idle",  # it has committed all that it claimed
    "shard_error",  # with `file` if that is damaged
    "stopped",  # it committed all that it had, and ends through no fault of its own
    "crashed",
    "note",  # for the user
    "output",  # for the log
    "ended",  # a launch's last event, with the reason if it ended badly
    "refused",
    "unavailable",
    "full",
]
# After these, launching again would not help.
FATAL: dict[Kind, type[Exception]] = {
    "refused": UsageError,
    "unavailable": Unavailable,
    "full": DiskFull,
}


@dataclass(frozen=True)
class Event:
    kind: Kind
    shard: str = ""
    count: int = 0
    message: str = ""
    details: dict[str, str] = field(default_factory=dict)
    row: int = 0
    file: str = ""
    owner: str = ""  # as in `ShardWork`. Empty if it concerns every step of the launch
    pid: int = field(default_factory=os.getpid)


def error_event(error: BaseException, owner: str = "") -> Event:
    kinds = (kind for kind, fatal in FATAL.items() if isinstance(error, fatal))
    return Event(next(kinds, "crashed"), message=valid_text(describe(error)), owner=owner)


class EventWriter:
    def __init__(self, folder: Path, rank: int) -> None:
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT
        self._descriptor = os.open(folder / f"events-{rank}.jsonl", flags, 0o644)

    def send(self, event: Event) -> None:
        os.write(self._descriptor, json.dumps(asdict(event)).encode() + b"\n")


class LineReader:
    """Follows a file that another process appends to."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0

    def read(self) -> list[str]:
        """The whole lines written since the last call."""
        with self._path.open("rb") as stream:  # anew each time, or NFS would show its cache
            stream.seek(self._offset)
            *lines, partial = stream.read().split(b"\n")
            self._offset = stream.tell() - len(partial)
        return [line.decode() for line in lines]


class EventReader:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._reader = functools.cache(LineReader)

    def read(self) -> list[Event]:
        """Those of all ranks since the last call."""
        paths = sorted(self._folder.glob("events-*.jsonl"))
        return [Event(**json.loads(line)) for path in paths for line in self._reader(path).read()]
