"""The folder that an export goes to, which gets all of its files or none.

They are written to a hidden draft within the folder, as that may be a mount point, and then moved
up. Loaders skip what is hidden.
"""

import contextlib
import json
import re
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from caption_assets.errors import UsageError, describe
from caption_assets.system.atomic import replacing
from caption_assets.system.locks import Lock

_LOCK = ".export.lock"
_DRAFT = re.compile(r"\.[0-9a-f]{32}\.tmp")
_MOVING = ".moving.json"  # in a draft: the names that are being moved up
_NOBODYS = {".DS_Store", "lost+found"}  # a system puts them in empty folders


def require_free(out: Path) -> None:
    """Refuses a folder that holds anything but an unfinished export."""
    if not out.exists():
        return
    if not out.is_dir():
        raise UsageError(f"{out} is a file, and nothing is overwritten. Give a new folder.")
    ours = {path.name for draft in _drafts(out) for path in (draft, *_moved(draft))}
    if others := {path.name for path in out.iterdir()} - ours - _NOBODYS - {_LOCK}:
        raise _not_empty(out, min(others))


@contextlib.contextmanager
def filling(out: Path) -> Iterator[Path]:
    """Yields a draft, whose files are moved to `out` if the block ends well."""
    existed, draft = out.exists(), out / f".{uuid.uuid4().hex}.tmp"
    try:
        with _alone(out):
            draft.mkdir()
            try:
                yield draft
                require_free(out)  # a long export leaves time to put files there
                names = [path.name for path in draft.iterdir()]
                with replacing(draft / _MOVING) as file:
                    file.write_text(json.dumps(names))
                for name in names:
                    (draft / name).rename(out / name)
                (draft / _MOVING).unlink()
            finally:
                _discard(draft)
    finally:
        if not existed:
            with contextlib.suppress(OSError):  # it has files: ours, or another export's
                out.rmdir()


@contextlib.contextmanager
def _alone(out: Path) -> Iterator[None]:
    """Keeps other exports out, and clears away what killed ones left."""
    try:
        lock = Lock(out / _LOCK)
    except OSError as error:
        raise UsageError(f"Cannot write {out}: {describe(error)}. Choose another --out.") from None
    with lock:
        try:
            locked = lock.take()
        except UsageError:  # its file system has no locks
            locked = None
        if locked is False:
            raise UsageError(f"Another export is writing to {out}. Give another folder.")
        try:
            require_free(out)
            for draft in _drafts(out):
                if not locked:  # its export may be alive
                    raise _not_empty(out, draft.name)
                _discard(draft)
            yield
        finally:
            (out / _LOCK).unlink(missing_ok=True)


def _drafts(out: Path) -> list[Path]:
    return [path for path in out.iterdir() if _DRAFT.fullmatch(path.name)]


def _moved(draft: Path) -> list[Path]:
    """What an export that was stopped while it moved its files has put beside its draft."""
    try:
        names = json.loads((draft / _MOVING).read_text())
    except FileNotFoundError:
        return []
    return [p for p in draft.parent.iterdir() if p.name in names and not (draft / p.name).exists()]


def _discard(draft: Path) -> None:
    for path in _moved(draft):
        path.rename(draft / path.name)
    (draft / _MOVING).unlink(missing_ok=True)
    shutil.rmtree(draft)


def _not_empty(out: Path, name: str) -> UsageError:
    return UsageError(
        f"{out} is not empty: it holds {name}, and nothing is overwritten. Give a new folder."
    )
