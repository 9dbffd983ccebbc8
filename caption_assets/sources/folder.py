"""Image files, with what lies beside them."""

import posixpath
from collections.abc import Iterable

from caption_assets.errors import UnreadableImage
from caption_assets.sources.base import MISSING, Changed, Context, Member, is_image, too_large
from caption_assets.sources.companions import annotate, is_companion
from caption_assets.sources.tree import LOCKED, SPECIAL, Entry, Tree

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


def read_file(tree: Tree, locator: bytes, signature: str, max_bytes: int) -> bytes:
    name = locator.decode(errors="surrogateescape")
    size = Entry(name, signature).size
    data = None
    try:
        data = tree.read(name, size) if size <= max_bytes else None
    except (FileNotFoundError, PermissionError, IsADirectoryError):
        if not tree.fs.exists(tree.root) or tree.signature(name) == signature:
            raise  # the disk or our access is gone, not the file
    # An object is replaced whole, so one of the right size needs no second request.
    settled = not tree.local and data is not None and len(data) == size
    if not settled and tree.signature(name) != signature:
        raise Changed
    if data is None:
        raise UnreadableImage(
            too_large(size, max_bytes) if size > max_bytes else "it keeps growing"
        )
    return data
