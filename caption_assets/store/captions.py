"""A shard's captions under one fingerprint: small chunks first, then one file."""

import contextlib
import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from caption_assets.store import schemas
from caption_assets.store.files import DamagedFile, Files
from caption_assets.store.store import captions_file

Row = dict[str, Any]


@dataclass
class Stored:
    rows: dict[str, Row] = field(default_factory=dict)  # by image_id
    provenance: list[Mapping[str, str]] = field(default_factory=list)
    chunks: list[str] = field(default_factory=list)


class ShardCaptions:
    def __init__(self, files: Files, fingerprint: str, key: str) -> None:
        self.file = captions_file(fingerprint, key)
        self._files = files
        self._chunk_folder = f"chunks/{fingerprint}"
        self._chunk_prefix = f"{self._chunk_folder}/{key}-"

    def footer(self) -> dict[str, Any] | None:
        return self._files.footer(self.file)

    def chunks(self) -> list[str]:
        """Oldest first."""
        names = self._files.names(self._chunk_folder)
        return [name for name in names if name.startswith(self._chunk_prefix)]

    def append(self, rows: list[Row], provenance: Mapping[str, str]) -> None:
        name = f"{self._chunk_prefix}{time.time_ns()}-{uuid.uuid4().hex[:8]}.parquet"
        table = pa.Table.from_pylist(rows, schemas.CAPTIONS)
        self._files.write_table(name, table, {"provenance": [provenance]})

    def read(self) -> Stored:
        """All that is committed. An image's first caption stands; else its latest failure."""
        stored = Stored(chunks=self.chunks())
        for name in [self.file, *stored.chunks]:
            # What is lost with a damaged file counts as not done, and so is made again.
            with contextlib.suppress(FileNotFoundError, DamagedFile):
                for row in self._files.read_table(name).to_pylist():
                    if stored.rows.get(row["image_id"], {}).get("status") != "ok":
                        stored.rows[row["image_id"]] = row
                for entry in (self._files.footer(name) or {}).get("provenance", []):
                    if entry not in stored.provenance:
                        stored.provenance.append(entry)
        return stored

    def fold(self, ids: list[str], stored: Stored) -> None:
        """Replaces the chunks that were read with the shard's file, which must cover `ids`."""
        if missing := sum(image_id not in stored.rows for image_id in ids):
            raise OSError(f"{missing} of {len(ids)} captions for {self.file} were not committed")
        ok = sum(stored.rows[image_id]["status"] == "ok" for image_id in ids)
        # Those of retired images follow, as they may be reused one day.
        rows = [stored.rows[image_id] for image_id in dict.fromkeys([*ids, *stored.rows])]
        footer = {"ok": ok, "failed": len(ids) - ok, "provenance": stored.provenance}
        self._files.write_table(self.file, pa.Table.from_pylist(rows, schemas.CAPTIONS), footer)
        for name in stored.chunks:
            self._files.remove(name)

    def table(self, folded: bool) -> pa.Table:
        """The rows of `read`, faster if the caller knows that the shard's file has them all."""
        if folded:
            return self._files.read_table(self.file)
        return pa.Table.from_pylist(list(self.read().rows.values()), schemas.CAPTIONS)
