"""One sidecar in a source: whose it is, and how it is replaced or removed without harm."""

import contextlib
import os
import re
from pathlib import Path
from typing import NamedTuple

from caption_assets.sources.export_marks import MARKS_FILE
from caption_assets.sources.files import Entry, local_signature
from caption_assets.sources.unexported import UnexportedTree
from caption_assets.store.sidecars import Sidecar, Written, sidecar_text
from caption_assets.system.atomic import replacing

# As `replacing` names them.
_DRAFT = re.compile(rf"\.(.*\.txt|.{{50}}|{re.escape(MARKS_FILE)})\.[0-9a-f]{{32}}\.tmp", re.S)


class Place(NamedTuple):
    """Where a sidecar lies."""

    source: str
    name: str  # in the source's tree
    path: str  # with the links in its folder's path resolved


class Existing(NamedTuple):
    """What is at a sidecar's place."""

    file: Sidecar | None  # None if it is no file that can be read
    signature: str
    is_link: bool
    ours: Written | None
    users: bytes | None  # the text that a scan finds here, which must outlast the file


def look(tree: UnexportedTree, place: Place) -> Existing | None:
    if not os.path.lexists(place.path):
        return None
    entry, is_link = Entry(place.name, local_signature(place.path)), os.path.islink(place.path)
    if not entry.is_file:
        return Existing(None, entry.signature, is_link, None, None)
    data = Path(place.path).read_bytes()
    file = Sidecar(place.source, place.name, sidecar_text(data), entry.version)
    ours = tree.written(entry, data)
    users = ours.replaced if ours else None if tree.is_another_projects(entry, data) else data
    # A link is the user's, even if it leads to a file of ours.
    return Existing(file, entry.signature, is_link, None if is_link else ours, users)


def put(place: Place, file: Sidecar, old: Existing | None) -> bool:
    """False if the place has changed since `old` was seen there. A link is itself replaced."""
    try:
        with replacing(Path(place.path), create_only=old is None) as draft:
            with draft.open("x", encoding="utf-8") as stream:
                stream.write(file.text)
            with contextlib.suppress(PermissionError):  # on a share, the other clues must do
                os.utime(draft, ns=(int(file.time), int(file.time)))
            if old and not old.is_link and local_signature(place.path) != old.signature:
                raise FileExistsError(place.path)
    except FileExistsError:
        return False
    return True


def take_back(place: Place, old: Existing) -> bool:
    """Removes a file of ours, or restores the user's that it replaced. False if none is needed."""
    if not (old.ours and old.file):
        return False
    if old.users is None:
        os.unlink(place.path)
    elif sidecar_text(old.users) == old.file.text:
        return False
    else:
        with replacing(Path(place.path)) as draft:
            draft.write_bytes(old.users)
    return True


def remove_drafts(folder: str) -> None:
    """Those that a killed export has left."""
    for name in filter(_DRAFT.fullmatch, os.listdir(folder)):
        os.unlink(os.path.join(folder, name))
