"""What ranks tell their parent: lines appended to a file, so a rank never waits for a reader."""

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

# After the last two, launching again would not help.
Kind = Literal[
    "started",
    "loaded",
    "warning",
    "claimed",
    "committed",
    "shard_error",
    "crashed",
    "refused",
    "unavailable",
]


@dataclass(frozen=True)
class Event:
    kind: Kind
    shard: str = ""
    count: int = 0
    message: str = ""
    details: dict[str, str] = field(default_factory=dict)
    pid: int = field(default_factory=os.getpid)


class EventWriter:
    def __init__(self, folder: Path, rank: int) -> None:
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT
        self._descriptor = os.open(folder / f"events-{rank}.jsonl", flags, 0o644)

    def send(self, event: Event) -> None:
        os.write(self._descriptor, json.dumps(asdict(event)).encode() + b"\n")


class EventReader:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._offsets: dict[Path, int] = {}

    def read(self) -> list[Event]:
        """The whole lines written since the last call."""
        events = []
        for path in sorted(self._folder.glob("events-*.jsonl")):
            with path.open("rb") as stream:
                stream.seek(self._offsets.get(path, 0))
                *lines, partial = stream.read().split(b"\n")
                self._offsets[path] = stream.tell() - len(partial)
            events += [Event(**json.loads(line)) for line in lines]
        return events
