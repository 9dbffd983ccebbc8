"""A source of containers or manifests, which are listed one at a time."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import pyarrow as pa

from caption_assets.sources import containers
from caption_assets.sources.annotations import attach, needs_all_images, tables_beside
from caption_assets.sources.base import LOCKED, MISSING, Context, Findings, Member, skip_reason
from caption_assets.sources.columns import NoImages
from caption_assets.sources.manifest import list_manifest, list_text_manifest
from caption_assets.sources.rows import SAMPLE_ROWS
from caption_assets.sources.spill import FirstValues
from caption_assets.sources.tables import NamesFiles
from caption_assets.sources.tree import Entry, Tree
from caption_assets.store import schemas
from caption_assets.store.fingerprints import fingerprint
from caption_assets.store.listings import ListingFiles

_READERS = 1  # raise it when a reader lists the same file differently
_SETTINGS = {"image_column", "label_column", "text_column", "max_record_bytes"}
# A local container under both limits is as quick to list again as a stored listing is to read.
_SMALL_IMAGES, _SMALL_BYTES = 100, 32 << 20


@dataclasses.dataclass
class Summary:
    """All that a scan reports of one container, so that a later one can skip it."""

    signature: str
    findings: dict[str, Any]
    images: int = 0
    unreadable: int = 0  # of those
    first_unreadable: list[str] | None = None  # its key and its error
    labels: list[str] = dataclasses.field(default_factory=list)  # only to check a labels file
    no_images: str | None = None  # why the file holds none


class Listings:
    """The stored list of each container's images, valid for one signature and `basis`."""

    def __init__(self, files: ListingFiles, context: Context) -> None:
        self._files = files
        settings = context.settings.model_dump(include=_SETTINGS)
        # Left out at their first values, so that listings which were stored without them hold.
        if context.settings.encoding:
            settings["encoding"] = context.settings.encoding
        if not context.plain:
            settings["layout"] = context.settings.layout
        self.basis = fingerprint([_READERS, settings, context.max_bytes, context.features])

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
        members = [Member(signature=entry.signature, container=entry.name, **row) for row in rows]
        return members, Findings(**footer["findings"])

    def put(self, entry: Entry, members: list[Member], findings: Findings) -> None:
        columns = {name: [getattr(m, name) for m in members] for name in schemas.LISTING.names}
        columns["key"] = [key.encode(errors="surrogatepass") for key in columns["key"]]
        self._put(entry, pa.table(columns, schemas.LISTING), findings=vars(findings))

    def put_empty(self, entry: Entry, error: NoImages) -> None:
        """`get` raises the error again."""
        self._put(entry, schemas.LISTING.empty_table(), no_images=str(error))

    def _put(self, entry: Entry, table: pa.Table, **noted: Any) -> None:
        self._files.put(entry.name, table, {"basis": [self.basis, entry.signature], **noted})

    def _footer(self, entry: Entry) -> dict[str, Any] | None:
        footer = self._files.footer(entry.name)
        return footer if footer and footer["basis"] == [self.basis, entry.signature] else None


class PackedFiles:
    """Iterates over the images of all the files. One with none is an error only if all are."""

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
        self.summaries: dict[str, Summary] = {}  # of the containers that were listed
        self.skipped: dict[str, Summary] = {}  # of those that were not, as they are unchanged
        self._skippable: Mapping[str, Summary] = {}
        self._no_images: list[str] = []  # why, for each such file
        self._count = 0  # of the images so far
        # A container's keys start with its name, so they cannot repeat another container's.
        # Keys are therefore tracked only from the first manifest on.
        self._keys: FirstValues | None = None
        self._untracked: list[Entry] = []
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
        if _are_nested({entry.name for entry in self.entries}):
            self._track_keys()

    @property
    def basis(self) -> str | None:
        """A hash of the settings for which summaries hold.

        None if lists describe the images, as a container's rows then depend on other files.
        """
        if needs_all_images(self._lists, self._context):
            return None
        return fingerprint([self._listings.basis, bool(self._context.settings.labels)])

    def skip(self, summaries: Mapping[str, Summary]) -> None:
        """Lets iteration leave out these containers if they are unchanged. See `skipped`."""
        self._skippable = summaries

    def __iter__(self) -> Iterator[Member]:
        return self.finish(
            member
            for entry in self.entries
            if not self._try_to_skip(entry)
            for member in self.members(entry)
        )

    def is_remembered(self, entry: Entry) -> bool:
        """Whether its members are known without opening it."""
        return self._listings.has(entry)

    def members(self, entry: Entry) -> Iterator[Member]:
        """The images of one file. Call it once for each."""
        with self._explaining():
            try:
                for member in self._members(entry):
                    self._count += 1
                    yield member
            except NoImages as error:
                self._note_no_images(str(error))

    def finish(self, members: Iterable[Member], partial: bool = False) -> Iterator[Member]:
        """Takes all that were listed, and fills them from the lists beside their files."""
        with self._explaining():
            yield from attach(members, self._tree, self._lists, self._context, partial=partial)
            self._tree.save_copies()
            if self._no_images and not self._count:
                raise NoImages(self._no_images[0])
        self._context.findings.notes += [f"Not used: {why}" for why in self._no_images[:2]]

    def _try_to_skip(self, entry: Entry) -> bool:
        summary = self._skippable.get(entry.name)
        if summary is None or summary.signature != entry.signature or self._keys is not None:
            return False
        if self._lists and summary.images and self._count < SAMPLE_ROWS:
            return False  # `attach` compares the files beside the containers with these images
        self.skipped[entry.name] = summary
        self._context.findings.add(Findings(**summary.findings))
        self._count += summary.images
        if summary.images:
            self._untracked.append(entry)
        if summary.no_images:
            self._note_no_images(summary.no_images)
        return True

    def _note_no_images(self, why: str) -> None:
        self._no_images.append(why)
        self._context.findings.skipped["files with no images"] += 1

    def _members(self, entry: Entry) -> Iterator[Member]:
        tree, context = self._tree, self._context
        admit = functools.partial(self._admit, entry.name, f"{hash(entry):x}:")
        if self._manifests and not containers.kind_by_name(entry.name):
            self._track_keys()
            yield from list_text_manifest(tree, entry, context, admit)
            return
        with contextlib.ExitStack() as open_files:
            try:
                members, findings = self._list_container(entry, open_files)
            except NamesFiles as table:
                tree.keep_copy(entry)  # it has no listing, as its files may change
                self._track_keys()
                yield from list_manifest(tree, entry.name, table.rows, context, admit)
                return
            except NoImages as error:
                self.summaries[entry.name] = Summary(entry.signature, {}, no_images=str(error))
                raise
        context.findings.add(findings)
        if self._keys is None:
            self.summaries[entry.name] = self._summarize(entry, members, findings)
            self._untracked.append(entry)
            yield from members
        else:
            yield from filter(admit, members)

    def _summarize(self, entry: Entry, members: list[Member], findings: Findings) -> Summary:
        unreadable = [[member.key, member.error] for member in members if member.error]
        labels = {m.label for m in members} if self._context.settings.labels else set()
        return Summary(
            entry.signature,
            {name: value for name, value in vars(findings).items() if value},
            len(members),
            len(unreadable),
            next(iter(unreadable), None),
            sorted(label for label in labels if label is not None),
        )

    def _track_keys(self) -> None:
        """Starts to look for repeated keys, beginning with those of the containers so far."""
        if self._keys is None:
            self._keys = FirstValues()
            for entry in self._untracked:
                with contextlib.ExitStack() as open_files:
                    for member in self._list_container(entry, open_files)[0]:
                        self._admit(entry.name, f"{hash(entry):x}:", member)

    def _admit(self, name: str, tag: str, member: Member) -> bool:
        """Whether a member of the file `name` is new. `tag` is a short stand-in for that name."""
        assert self._keys is not None
        place = f":{hash(member.locator):x}"
        earlier = self._keys.add(member.key, tag + place)
        if earlier and not earlier.startswith(tag) and not earlier.endswith(place):
            member.key = f"{name}/{member.key}"  # another manifest has the path, under another root
            earlier = self._keys.add(member.key, tag + place)
        if earlier:
            self._context.findings.skipped["rows that repeat an image"] += 1
        return not earlier

    def _list_container(
        self, entry: Entry, open_files: contextlib.ExitStack
    ) -> tuple[list[Member], Findings]:
        """From its stored listing, if it has one. Raises `NamesFiles` or `NoImages`."""
        if (listing := self._listings.get(entry)) is not None:
            return listing
        context = dataclasses.replace(self._context, findings=(findings := Findings()))
        file = open_files.enter_context(containers.opened(self._tree, entry))
        kind = containers.kind_by_bytes(file) or containers.kind_by_name(entry.name)
        if kind is None:
            findings.skipped[skip_reason(entry.name)] += 1
            return [], findings
        try:
            found = containers.FORMATS[kind].list(file, entry.name, context)
            members = containers.adopt(found, kind, entry)
        except NoImages as error:
            if not self._tree.local:
                self._listings.put_empty(entry, error)
            raise
        for origins in findings.examples.values():
            for example in origins.values():
                example[0] = f"{entry.name}/{example[0]}"
        findings.kinds += [kind] * bool(members)
        small = self._tree.local and len(members) < _SMALL_IMAGES and entry.size < _SMALL_BYTES
        if not small and self._tree.signature(entry.name) == entry.signature:
            self._listings.put(entry, members, findings)
        return members, findings


def _are_nested(names: set[str]) -> bool:
    """Whether one file's name is another's folder, which an object store allows."""
    return any(
        name[:end] in names for name in names for end, char in enumerate(name) if char == "/"
    )
