"""A shard's captions under one fingerprint: small chunks first, then one file."""

import contextlib
import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from caption_assets.config.schema import CaptionerSettings
from caption_assets.replies import clean_reply
from caption_assets.store import schemas
from caption_assets.store.files import DamagedFile, Files
from caption_assets.store.store import chunk_folder

Row = dict[str, Any]


@dataclass
class Stored:
    rows: dict[str, Row] = field(default_factory=dict)  # by image_id
    provenance: list[Mapping[str, str]] = field(default_factory=list)
    chunks: list[str] = field(default_factory=list)


class ShardCaptions:
    area = "captions"
    schema = schemas.CAPTIONS

    def __init__(self, files: Files, fingerprint: str, key: str) -> None:
        self.fingerprint = fingerprint
        self.key = key
        self.file = f"{self.area}/{fingerprint}/{key}.parquet"
        self._files = files
        self._chunk_folder = chunk_folder(self.area, fingerprint)
        self._chunk_prefix = f"{self._chunk_folder}/{key}-"

    def footer(self) -> dict[str, Any] | None:
        self.chunks()  # first, so that a fold between the two listings hides nothing
        return self._files.footer(self.file)

    def chunks(self) -> list[str]:
        """Oldest first."""
        names = self._files.names(self._chunk_folder)
        return [name for name in names if name.startswith(self._chunk_prefix)]

    def parts(self) -> list[str]:
        """The names of its file, if it has one, and of its chunks."""
        chunks = self.chunks()
        return [self.file, *chunks] if self._files.exists(self.file) else chunks

    def append(self, rows: list[Row], provenance: Mapping[str, str]) -> str:
        """Returns the new chunk's name."""
        name = f"{self._chunk_prefix}{time.time_ns()}-{uuid.uuid4().hex[:8]}.parquet"
        table = pa.Table.from_pylist(rows, self.schema)
        self._files.write_table(name, table, {"provenance": [provenance] if provenance else []})
        return name

    def read(self) -> Stored:
        """All that is committed."""
        stored = Stored(chunks=self.chunks())
        parts = [self._part(name) for name in stored.chunks]
        if None in parts:  # another process may have folded them since they were listed
            self._files.written(self.file)
        whole = self._part(self.file) if self._files.exists(self.file) else None
        for rows, provenance in filter(None, [whole, *parts]):
            for row in rows:
                if (old := stored.rows.get(row["image_id"])) is None or self._replaces(old, row):
                    stored.rows[row["image_id"]] = row
            stored.provenance += [entry for entry in provenance if entry not in stored.provenance]
        return stored

    @staticmethod
    def _replaces(old: Row, new: Row) -> bool:
        """The first caption for an image's latest prompt stands; else its latest failure."""
        return old["status"] != "ok" or old["prompt"] != new["prompt"]

    def _part(self, name: str) -> tuple[list[Row], list[Mapping[str, str]]] | None:
        """What is lost with a damaged file counts as not done, and so is made again."""
        with contextlib.suppress(FileNotFoundError, DamagedFile), self._files.parquet(name) as file:
            return file.read().to_pylist(), file.footer()["provenance"]
        return None

    def fold(self, ids: list[str], stored: Stored, **notes: object) -> None:
        """Replaces the chunks that were read with the shard's file, which must cover `ids`."""
        if missing := sum(image_id not in stored.rows for image_id in ids):
            raise OSError(f"{missing} of {len(ids)} captions for {self.file} were not committed")
        failed = [row for id in ids if (row := stored.rows[id])["status"] != "ok"]
        # Those of retired images follow, as they may be reused one day.
        rows = [stored.rows[image_id] for image_id in dict.fromkeys([*ids, *stored.rows])]
        footer = {
            "ok": len(ids) - len(failed),
            "failed": len(failed),
            "attempts": least_attempts(failed),
            "provenance": stored.provenance,
            **notes,
        }
        self._files.write_table(self.file, pa.Table.from_pylist(rows, self.schema), footer)
        for name in stored.chunks:
            self._files.remove(name)

    def table(self, folded: bool) -> pa.Table:
        """The rows of `read`, faster if the caller knows that the shard's file has them all."""
        if folded:
            return self._files.read_table(self.file)
        return pa.Table.from_pylist(list(self.read().rows.values()), self.schema)


def caption_of(reply: str, captioner: CaptionerSettings) -> str:
    """An answer is stored as bare JSON, which no rule for prose may touch."""
    if captioner.schema is not None:
        return reply
    return clean_reply(reply, one_sentence=captioner.first_sentence)


def cleaned(rows: pa.Table, captioner: CaptionerSettings) -> pa.Table:
    """Stored rows with the caption alone in `caption`, and in `reply` what differs from that.

    A failed row has no caption, though it has a reply if that did not fit a schema.
    """
    replies = rows["caption"].to_pylist()
    captions = [
        reply and caption_of(reply, captioner) if status == "ok" else None
        for reply, status in zip(replies, rows["status"].to_pylist(), strict=True)
    ]
    changed = [None if a == b else a for a, b in zip(replies, captions, strict=True)]
    place = rows.column_names.index("caption")
    rows = rows.set_column(place, "caption", pa.array(captions, pa.string()))
    return rows.append_column("reply", pa.array(changed, pa.string()))


def least_attempts(failed: list[Row]) -> int:
    return min((row["attempts"] for row in failed), default=0)
