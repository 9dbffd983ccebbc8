"""A configured source: lists its images, and reads them."""

import contextlib
import dataclasses
import functools
import itertools
import json
import posixpath
from collections.abc import Callable, Iterable, Iterator
from typing import Literal

from caption_assets.config import schema
from caption_assets.errors import Unavailable, UnreadableImage, UsageError, describe
from caption_assets.project import Project
from caption_assets.sources import containers, hub, rows
from caption_assets.sources.base import (
    LOCKED,
    MISSING,
    SPECIAL,
    Context,
    Findings,
    Member,
    extension,
    is_image,
)
from caption_assets.sources.columns import NoImages, is_url
from caption_assets.sources.companions import is_companion
from caption_assets.sources.containers import kind_by_name
from caption_assets.sources.files import Loaded
from caption_assets.sources.folder import file_reader, list_folder
from caption_assets.sources.packed import Listings, PackedFiles
from caption_assets.sources.streams import ReadFault
from caption_assets.sources.tree import Entry, Tree
from caption_assets.sources.unexported import UnexportedTree
from caption_assets.store.listings import ListingFiles
from caption_assets.store.sidecars import SidecarLog
from caption_assets.store.store import Pin, Store
from caption_assets.system.hub_retries import gave_up

_STRAY_IMAGES = 10  # a dataset's folder may hold a few pictures for its README


def detect(tree: Tree, entries: Iterable[Entry]) -> tuple[str, Iterator[Entry]]:
    """A value of the `format` key, and the entries again. Stops early in a folder of photos."""
    source, seen = iter(entries), []
    pictures: list[Entry] = []
    for entry in source:
        seen.append(entry)
        if is_image(entry.name):
            pictures.append(entry)
            if len(pictures) > _STRAY_IMAGES:
                return "folder", itertools.chain(seen, source)
    # Beside photos, a zip is more likely their backup than a dataset.
    kinds = (None, "zip") if pictures else (None,)
    packed = [
        entry
        for entry in seen
        if kind_by_name(entry.name) not in kinds and not (pictures and is_companion(entry.name))
    ]
    if packed and sum(entry.size for entry in packed) >= sum(entry.size for entry in pictures):
        return "containers", iter(seen)
    if pictures or tree.is_folder:
        return "folder", iter(seen)
    tabular = any(extension(entry.name) in (*rows.EXTENSIONS, ".xlsx", ".xls") for entry in seen)
    return "manifest" if tabular else "containers", iter(seen)


def saved_files(tree: Tree, entries: list[Entry], context: Context) -> list[Entry]:
    """In `save_to_disk` folders, only the chosen split's data, and not its caches."""
    wanted, folders = set(), []
    for entry in entries:
        folder, leaf = posixpath.split(entry.name)
        if leaf == "state.json":
            try:
                files = json.loads(tree.read(entry.name, 64 << 20) or b"")["_data_files"]
                names = {posixpath.join(folder, file["filename"]) for file in files}
            except (ValueError, KeyError, TypeError):
                continue
            folders.append(folder)
            wanted |= names if context.settings.split in (None, folder) else set()
    if context.settings.split and not wanted:
        choices = (
            f"Choose one of {', '.join(folders)}" if any(folders) else "Narrow its path instead"
        )
        raise UsageError(f"{tree.url} has no split {context.settings.split!r}. {choices}.")
    if absent := wanted - {entry.name for entry in entries}:
        context.findings.notes.append(
            f"{len(absent)} data files are missing, such as {min(absent)}."
        )
    return [e for e in entries if e.name in wanted or posixpath.dirname(e.name) not in folders]


Read = Callable[[], bytes]  # raises UnreadableImage, Changed, or OSError if trying again may help


class Source:
    def __init__(
        self,
        project: Project,
        settings: schema.SourceSettings,
        store: Store,
        *,
        remember: bool = False,
    ) -> None:
        """With `remember`, it stores its containers' listings and a Hub dataset's commit."""
        paths = settings.model_dump(include={"image_root", "annotations"}, exclude_none=True)
        located = {key: project.locate(path) for key, path in paths.items()}
        self._settings = settings.model_copy(update=located)
        self._project = project
        self._store = store
        self._remember = remember
        self._max_bytes = project.config.resize.max_bytes
        self._dataset = hub.dataset_id(settings.path)

    def scan(self, findings: Findings) -> Iterable[Member]:
        """Every image, in a stable order. A format that `findings` already has is not detected.

        Containers and manifests come as `PackedFiles`, none of which has been opened yet.
        """
        # A source keeps the layout of its first scan. One whose record names none is plain.
        noted = self._store.scanned().get(self._settings.name, {"layout": "auto"})
        findings.layout = self._settings.layout or noted.get("layout") or "plain"
        settings = self._settings.model_copy(update={"layout": findings.layout})
        context = Context(settings, self._max_bytes, findings)
        with self._explaining():
            tree = self._tree
            tree.keep_copies(self._listing_files)
            tree.use_log(SidecarLog(self._store))
            entries: Iterable[Entry]
            if self._dataset:
                split = hub.find_split(self._dataset, self._commit, settings)
                findings.notes.append(f"{self._dataset}: {split.description}.")
                context = dataclasses.replace(context, features=split.features)
                entries = hub.split_entries(tree, split, context)
            else:
                entries = tree.entries(findings.skipped)
            if self._settings.format != "auto":
                findings.format = self._settings.format
            elif not (findings.format and tree.is_folder):
                findings.format, entries = detect(tree, entries)
            if findings.format == "folder":
                if not context.plain and noted.get("path") == settings.path:
                    findings.folder_labels = noted.get("folder_labels", {})
                return self._scan_folder(entries, context)
            files = list(entries) if self._dataset else saved_files(tree, list(entries), context)
            listings = Listings(self._listing_files, context)
            return PackedFiles(tree, files, listings, context, self._explaining)

    def _scan_folder(self, entries: Iterable[Entry], context: Context) -> Iterator[Member]:
        with self._explaining():
            yield from list_folder(self._tree, entries, context)
            self._tree.save_copies()

    def local_tree(self) -> UnexportedTree | None:
        """None if the source is not on this machine, which takes no request to tell."""
        scheme, is_url, _ = self._settings.path.partition("://")
        return None if self._dataset or (is_url and scheme not in ("file", "local")) else self._tree

    def remember(self) -> None:
        """Stores what a scan without `remember` has fetched, so that the next one need not."""
        self._tree.save_copies()
        self._listing_files.write_held()

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except NoImages as error:  # Dagster passes on a class's name alone
            raise UsageError(str(error)) from None
        except (OSError, ReadFault) as error:
            if unavailable := gave_up(error):
                raise unavailable from None
            if self._dataset:
                raise hub.refusal(self._dataset, describe(error)) from None
            raise UsageError(
                f"Cannot list {self._settings.path}: {describe(error)}. Check your access to it."
            ) from None

    def read(self, members: Iterable[tuple[bytes, str]]) -> Iterator[Read]:
        """For each locator and signature, a call that any thread may make.

        Containers are read here, in order. Files of their own are read in the call.
        """
        try:
            yield from self._read(members)
        except (ReadFault, Unavailable) as error:
            raise OSError(str(error)) from error

    def _read(self, members: Iterable[tuple[bytes, str]]) -> Iterator[Read]:
        for (container, signature), group in itertools.groupby(
            members, lambda member: (containers.container_of(member[0]), member[1])
        ):
            locators = [locator for locator, _ in group]
            if not container:
                for locator in locators:
                    yield file_reader(self._tree, locator, signature, self._max_bytes)
                continue
            for name, payload in containers.read_container(
                self._tree, locators, signature, self._max_bytes
            ):
                if isinstance(payload, bytes):
                    yield Loaded(payload)
                else:
                    yield functools.partial(self._unwrap, name, payload)

    @functools.cached_property
    def _tree(self) -> UnexportedTree:
        url, name = self._project.locate(self._settings.path), self._settings.name
        if self._dataset:
            with hub.explaining(self._dataset):
                return UnexportedTree(f"{hub.PREFIX}{self._dataset}@{self._commit}", (), name)
        return UnexportedTree(url, (str(self._project.folder), self._project.store_url), name)

    @functools.cached_property
    def _commit(self) -> str:
        assert self._dataset
        key = f"dataset:{self._dataset}@{self._settings.revision}"
        if (pin := self._store.pinned(key)) is None:
            pin = Pin(hub.resolve_commit(self._dataset, self._settings.revision), None)
            pin = self._store.pin(key, pin) if self._remember else pin
        return pin.version

    @functools.cached_property
    def _listing_files(self) -> ListingFiles:
        unstored: Literal["drop", "hold"] = "drop" if self._tree.local else "hold"
        new = "write" if self._remember else unstored
        return ListingFiles(self._store.files, self._settings.name, new)

    def _unwrap(self, container: str, payload: str | Exception) -> bytes:
        if isinstance(payload, Exception):
            raise payload
        if is_url(payload) or "://" in payload:
            raise UnreadableImage("the row has a URL and no image; download it with img2dataset")
        name = posixpath.join(self._settings.image_root or posixpath.dirname(container), payload)
        if (signature := self._tree.signature(name)) in (MISSING, LOCKED, SPECIAL):
            raise UnreadableImage(f"the row has no image, and its file {payload} cannot be opened")
        return file_reader(self._tree, name.encode(), signature, self._max_bytes)()
