"""Image files, with what lies beside them."""

import functools
import itertools
import posixpath
from collections.abc import Callable, Iterable, Iterator

import pyarrow as pa

from caption_assets.errors import UnreadableImage
from caption_assets.sources import spill
from caption_assets.sources.annotations import attach
from caption_assets.sources.base import (
    LOCKED,
    MISSING,
    SPECIAL,
    Changed,
    Context,
    Member,
    is_image,
    too_large,
)
from caption_assets.sources.companions import annotate, is_companion, label_folders, spans_folders
from caption_assets.sources.conventions import same
from caption_assets.sources.files import LocalFile
from caption_assets.sources.tree import Entry, Tree

# Each shows in the signature, so the image comes back when it is put right.
_FAULTS = {
    MISSING: "the file, or the link's target, does not exist",
    LOCKED: "no permission to read the file",
    SPECIAL: "not a file",
}


def file_member(key: str, name: str, signature: str) -> Member:
    """`name` is where the tree finds it."""
    locator = name.encode(errors="surrogateescape" if signature != MISSING else "replace")
    return Member(key, locator, signature, error=_FAULTS.get(signature))


def list_folder(tree: Tree, entries: Iterable[Entry], context: Context) -> Iterator[Member]:
    """In the entries' order. A large tree is taken in parts, unless its files span folders."""
    rest = iter(entries)
    first = list(itertools.islice(rest, spill.MEMORY_ROWS))
    everything: Iterable[Entry] = itertools.chain(first, rest)
    if len(first) == spill.MEMORY_ROWS and tree.is_folder and not context.settings.annotations:
        everything = spooled = _SpooledEntries(everything)
        first.clear()
        if not any(spans_folders(entry.name) for entry in spooled):
            labels = None
            if context.settings.label_column != "none":
                labels = label_folders((e.name for e in spooled if is_image(e.name)), context)
            for part in _parts(spooled):
                yield from _list_part(tree, part, context, labels)
            return
    yield from attach(_list_part(tree, everything, context), tree, [], context)


class _SpooledEntries:
    """A tree's files, kept on disk for several passes."""

    def __init__(self, entries: Iterable[Entry]) -> None:
        self._spool, rest = spill.Spool(), iter(entries)
        while batch := list(itertools.islice(rest, spill.BATCH_ROWS)):
            names = [entry.name.encode(errors="surrogatepass") for entry in batch]
            self._spool.append(pa.table({"name": names, "signature": [e.signature for e in batch]}))

    def __iter__(self) -> Iterator[Entry]:
        for table in self._spool:
            for name, signature in zip(*table.to_pydict().values(), strict=True):
                yield Entry(name.decode(errors="surrogatepass"), signature)


def _parts(entries: _SpooledEntries) -> Iterator[list[Entry]]:
    """Cuts the entries into batches, but never between a folder's images and its sidecars."""
    last_image: dict[str, int] = {}  # positions, by folder
    last_companion: dict[str, int] = {}
    for position, entry in enumerate(entries):
        if is_image(entry.name):
            last_image[_folder(entry)] = position
        elif is_companion(entry.name):
            last_companion[_folder(entry)] = position
    ends = {f: max(last_image[f], last) for f, last in last_companion.items() if f in last_image}
    part: list[Entry] = []
    end = 0
    for position, entry in enumerate(entries):
        part.append(entry)
        end = max(end, ends.get(_folder(entry), 0))
        if len(part) >= spill.BATCH_ROWS and position >= end:
            yield part
            part = []
    yield part


def _folder(entry: Entry) -> str:
    return same(entry.name.rpartition("/")[0])


def _list_part(
    tree: Tree,
    entries: Iterable[Entry],
    context: Context,
    labels: dict[str, str | None] | None = None,
) -> list[Member]:
    members = []
    others: dict[str, None] = {}  # a set with an order
    for entry in entries:
        if is_image(entry.name):
            members.append(file_member(entry.name, entry.name, entry.signature))
        elif entry.signature in _FAULTS:
            context.findings.skipped["files that cannot be opened"] += 1
        else:
            others[entry.name] = None
    if not tree.is_folder:  # *.jpg still means their sidecars
        for folder in sorted({posixpath.dirname(member.key) for member in members}):
            near = tree.children(posixpath.join(folder, ""))
            others |= {e.name: None for e in near if is_companion(e.name) and e.size}
    annotate(members, others, tree.read, context, labels)
    return members


def file_reader(tree: Tree, locator: bytes, signature: str, max_bytes: int) -> Callable[[], bytes]:
    entry = Entry(locator.decode(errors="surrogateescape"), signature)
    if tree.local:
        return LocalFile(tree.root, tree.path(entry.name), signature, max_bytes)
    return functools.partial(_download, tree, entry, max_bytes)


def _download(tree: Tree, entry: Entry, max_bytes: int) -> bytes:
    """An object is replaced whole, so one of the right size needs no second look."""
    if entry.size > max_bytes:
        raise UnreadableImage(too_large(entry.size, max_bytes))
    try:
        data = tree.fetch(entry)
    except FileNotFoundError:
        raise Changed from None
    if len(data) != entry.size:
        raise Changed
    return data
