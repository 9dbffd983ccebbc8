"""What users have decided: corrections, exclusions, and the images that a `redo` is for."""

import contextlib
from collections.abc import Iterator
from typing import TypedDict

from caption_assets.errors import UsageError
from caption_assets.store.files import DamagedFile, stamp, time_of
from caption_assets.store.fingerprints import fingerprint
from caption_assets.store.store import Store


class Edit(TypedDict):
    """With no caption and no exclusion, it takes an earlier edit back."""

    image_id: str
    content_hash: str  # it holds for this picture only
    caption: str | None
    exclude: bool


def next_edits_file(store: Store) -> str:
    return f"edits/{store.next_index('edits', 1):06d}.json"


def save_edits(store: Store, name: str, edits: list[Edit]) -> None:
    """Raises `FileExistsError` if someone else has edited since the name was chosen."""
    store.files.create_json(name, {**stamp(), "edits": edits})


def read_edit_history(store: Store) -> Iterator[tuple[float, Edit]]:
    """Every edit with its time, oldest first."""
    for name in store.files.names("edits"):
        try:
            imported = store.files.read_json(name)
        except DamagedFile as error:
            raise UsageError(
                f"{error}. Restore it, or delete it and import its CSV again."
            ) from None
        time = time_of(imported)
        yield from ((time, edit) for edit in imported["edits"])


def save_subset(store: Store, content_hashes: dict[str, str]) -> str:
    """Takes each image's content hash by its id, and returns the subset's name."""
    name = fingerprint(content_hashes)
    if read_subset_pictures(store, name) is None:  # its time must stay, for the redo that has it
        pictures = {**stamp(), "content_hashes": content_hashes}
        store.files.write_json(f"subsets/{name}-pictures.json", pictures)
    store.files.write_json(f"subsets/{name}.json", sorted(content_hashes))
    return name


def read_subset_pictures(store: Store, name: str) -> tuple[float, dict[str, str]] | None:
    """When the subset was chosen, and each id's content hash then. Not every subset has these."""
    with contextlib.suppress(DamagedFile):
        if pictures := store.files.read_json(f"subsets/{name}-pictures.json"):
            return time_of(pictures), pictures["content_hashes"]
    return None


def read_subset(store: Store, name: str) -> frozenset[str]:
    try:
        if (ids := store.files.read_json(f"subsets/{name}.json")) is not None:
            return frozenset(ids)
        problem = f"{store.files.url}/subsets/{name}.json does not exist"
    except DamagedFile as error:
        problem = str(error)
    raise UsageError(f"{problem}. Remove the captioner whose `only` names it, and redo again.")
