"""Image files, with what lies beside them."""

import functools
import posixpath
from collections.abc import Callable, Iterable

from caption_assets.errors import UnreadableImage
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
from caption_assets.sources.companions import annotate, is_companion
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


def list_folder(tree: Tree, entries: Iterable[Entry], context: Context) -> list[Member]:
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
    annotate(members, others, tree.read, context)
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
