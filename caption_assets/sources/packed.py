"""A source of containers or manifests, which are listed one at a time."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import pyarrow as pa

from caption_assets.sources import containers
from caption_assets.sources.annotations import attach, tables_beside
from caption_assets.sources.base import LOCKED, MISSING, Context, Findings, Member, skip_reason
from caption_assets.sources.columns import NoImages
from caption_assets.sources.manifest import list_manifest, list_text_manifest
from caption_assets.sources.tables import NamesFiles
from caption_assets.sources.tree import Entry, Tree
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


class PackedFiles:
    """A file with no images is an error only if all are."""

    def __init__(
        self,
        tree: Tree,
        entries: list[Entry],
        listings: Listings,
        context: Context,
        explaining: Callable[[], AbstractContextManager[None]],
    ) -> None:
        """`explaining` turns what goes wrong within it into an error for the user."""
        self._explaining = explaining
        self._tree, self._listings, self._context = tree, listings, context
        self._empty: list[NoImages] = []
        self._locators: dict[str, bytes] = {}  # by key
        self._manifests = context.findings.format == "manifest"
        self.remote_containers = not (tree.local or self._manifests)
        self._lists: list[str] = []
        if not self._manifests:
            self._lists, entries = tables_beside(tree, entries, context)
        self.entries = []
        for entry in entries:
            if entry.signature in (MISSING, LOCKED):
                raise PermissionError(f"{entry.name} cannot be opened")
            if self._manifests or containers.kind_by_name(entry.name) or not tree.is_folder:
                self.entries.append(entry)
            else:
                context.findings.skipped[skip_reason(entry.name)] += 1

    def __iter__(self) -> Iterator[Member]:
        return self.finish(member for entry in self.entries for member in self.members(entry))

    def is_remembered(self, entry: Entry) -> bool:
        """Whether its members are known without opening it."""
        return self._listings.has(entry)

    def members(self, entry: Entry) -> Iterator[Member]:
        """Once for each entry."""
        with self._explaining():
            yield from self._members(entry)

    def finish(self, members: Iterable[Member], partial: bool = False) -> Iterator[Member]:
        """Takes all that were listed, and fills them from the lists beside their files."""
        with self._explaining():
            yield from attach(members, self._tree, self._lists, self._context, partial=partial)
            self._tree.save_copies()
            if self._empty and not self._locators:
                raise self._empty[0]
        self._context.findings.notes += [f"Not used: {error}" for error in self._empty[:2]]

    def _members(self, entry: Entry) -> Iterator[Member]:
        skipped = self._context.findings.skipped
        try:
            if self._manifests and not containers.kind_by_name(entry.name):
                found: Iterable[Member] = list_text_manifest(self._tree, entry.name, self._context)
            else:
                found = self._list_container(entry)
            for member in found:
                if self._locators.get(member.key, member.locator) != member.locator:
                    member.key = f"{entry.name}/{member.key}"  # one name, under another root
                if member.key in self._locators:
                    skipped["rows that repeat an image"] += 1
                else:
                    self._locators[member.key] = member.locator
                    yield member
        except NoImages as error:
            self._empty.append(error)
            skipped["files with no images"] += 1

    def _list_container(self, entry: Entry) -> Iterable[Member]:
        context = self._context
        if (listing := self._listings.get(entry)) is None:
            own = dataclasses.replace(context, findings=Findings())
            with containers.opened(self._tree, entry) as file:
                kind = containers.kind_by_bytes(file) or containers.kind_by_name(entry.name)
                if kind is None:
                    context.findings.skipped[skip_reason(entry.name)] += 1
                    return []
                try:
                    found = containers.FORMATS[kind].list(file, entry.name, own)
                    listing = containers.adopt(found, kind, entry), own.findings
                except NamesFiles as table:
                    self._tree.keep_copy(entry)  # it has no listing, as its files may change
                    return list_manifest(self._tree, entry.name, table.rows, context)
                except NoImages as error:
                    self._listings.put_empty(entry, error)
                    raise
            for origins in own.findings.examples.values():
                for example in origins.values():
                    example[0] = f"{entry.name}/{example[0]}"
            own.findings.kinds += [kind] * bool(listing[0])
            if self._tree.signature(entry.name) == entry.signature:
                self._listings.put(entry, *listing)
        context.findings.add(listing[1])
        return listing[0]
