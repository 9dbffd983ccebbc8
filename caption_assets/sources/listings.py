"""Remembers what each container holds, so that a rescan opens only those that changed."""

from collections import Counter
from typing import Any

import pyarrow as pa

from caption_assets.sources.base import Context, Findings, Member
from caption_assets.sources.columns import NoImages
from caption_assets.sources.tree import Entry
from caption_assets.store import schemas
from caption_assets.store.fingerprints import fingerprint
from caption_assets.store.listings import ListingFiles

_READERS = 1  # raise it when a reader lists the same file differently
_SETTINGS = {"image_column", "label_column", "text_column", "max_record_bytes"}


class Listings:
    def __init__(self, files: ListingFiles, context: Context) -> None:
        self._files = files
        settings = context.settings.model_dump(include=_SETTINGS)
        # Left out at their first values, so that listings which were stored without them hold.
        if context.settings.encoding:
            settings["encoding"] = context.settings.encoding
        if not context.plain:
            settings["layout"] = context.settings.layout
        self._basis = fingerprint([_READERS, settings, context.max_bytes, context.features])

    def has(self, entry: Entry) -> bool:
        return self._footer(entry) is not None

    def get(self, entry: Entry) -> tuple[list[Member], Findings] | None:
        """None unless it was listed as it is now, and with these settings."""
        if (footer := self._footer(entry)) is None:
            return None
        if "no_images" in footer:
            raise NoImages(footer["no_images"])
        if (table := self._files.table(entry.name)) is None:
            return None
        rows = table.to_pylist()
        for row in rows:
            row["key"] = row["key"].decode(errors="surrogatepass")
        findings = Findings(**footer["findings"])
        findings.skipped = Counter(findings.skipped)
        members = [Member(signature=entry.signature, container=entry.name, **row) for row in rows]
        return members, findings

    def put(self, entry: Entry, members: list[Member], findings: Findings) -> None:
        columns = {name: [getattr(m, name) for m in members] for name in schemas.LISTING.names}
        columns["key"] = [key.encode(errors="surrogatepass") for key in columns["key"]]
        self._put(entry, pa.table(columns, schemas.LISTING), findings=vars(findings))

    def put_empty(self, entry: Entry, error: NoImages) -> None:
        """`get` raises the error again."""
        self._put(entry, schemas.LISTING.empty_table(), no_images=str(error))

    def _put(self, entry: Entry, table: pa.Table, **noted: Any) -> None:
        self._files.put(entry.name, table, {"basis": [self._basis, entry.signature], **noted})

    def _footer(self, entry: Entry) -> dict[str, Any] | None:
        footer = self._files.footer(entry.name)
        return footer if footer and footer["basis"] == [self._basis, entry.signature] else None
