"""What scans remember of a source, all of which can be made again."""

import contextlib
from typing import Any, Literal

import pyarrow as pa

from caption_assets.store.files import DamagedFile, Files
from caption_assets.store.store import listing_file


class ListingFiles:
    """One source's files under `listings/`, by container."""

    def __init__(self, files: Files, source: str, new: Literal["write", "hold", "drop"]) -> None:
        """`new` says what `put` does. What it holds stays in memory until `write_held`."""
        self._files, self._source, self._new = files, source, new
        self._held: dict[str, tuple[pa.Table, dict[str, Any]]] = {}
        self._stored = set(files.names("listings"))

    def footer(self, container: str) -> dict[str, Any] | None:
        if (name := listing_file(self._source, container)) in self._held:
            return self._held[name][1]
        return self._files.footer(name) if name in self._stored else None

    def table(self, container: str) -> pa.Table | None:
        if (name := listing_file(self._source, container)) in self._held:
            return self._held[name][0]
        with contextlib.suppress(FileNotFoundError, DamagedFile):
            return self._files.read_table(name) if name in self._stored else None
        return None

    def put(self, container: str, table: pa.Table, footer: dict[str, Any]) -> None:
        name = listing_file(self._source, container)
        if self._new != "drop":
            self._held[name] = table, footer
        if self._new == "write":
            self.write_held()

    def write_held(self) -> None:
        while self._held:
            name, (table, footer) = self._held.popitem()
            self._files.write_table(name, table, footer)
            self._stored.add(name)
