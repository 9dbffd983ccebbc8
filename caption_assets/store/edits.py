"""What users have decided: corrections, exclusions, and the images that a `redo` is for."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypedDict

from caption_assets.config.schema import MAIN
from caption_assets.errors import UsageError
from caption_assets.store.files import DamagedFile, stamp, time_of
from caption_assets.store.fingerprints import fingerprint
from caption_assets.store.store import Store


class Edit(TypedDict):
    """A correction or an exclusion of one image. One with neither takes an earlier edit back."""

    image_id: str
    content_hash: str  # it holds for this picture only
    caption: str | None
    exclude: bool  # only ever in an edit of `main`, and then for all variants
    variant: str  # whose final caption it gives


class StoredEdit(NamedTuple):
    """An edit with when and where it was made. Files of release 0.1.0 do not say where."""

    edit: Edit
    time: float
    shard: str | None  # that held the image
    resize: str | None  # the fingerprint of the resized file that gave the content hash


def edits_file(number: int) -> str:
    return f"edits/{number:06d}.json"


def next_edits_number(store: Store) -> int:
    return store.next_index("edits", 1)


def next_edits_file(store: Store) -> str:
    return edits_file(next_edits_number(store))


def no_edit(image_id: str, content_hash: str, variant: str) -> Edit:
    """What holds for a picture that nobody has edited."""
    return Edit(
        image_id=image_id, content_hash=content_hash, caption=None, exclude=False, variant=variant
    )


def save_edits(
    store: Store,
    name: str,
    edits: list[Edit],
    shards: Mapping[str, str],
    resize: str,
    replaced: list[Edit] | None = None,
) -> None:
    """Stores one import. `shards` has each image's shard by its id.

    `replaced` has what held before each of the edits, so that they can be undone.

    Raises `FileExistsError` if someone else has edited since the name was chosen.
    """
    stored = {**stamp(), "edits": edits, "shards": shards, "resize": resize}
    store.files.create_json(name, {**stored, "replaced": replaced} if replaced else stored)


def read_edits_file(store: Store, name: str) -> dict[str, Any] | None:
    """What `save_edits` stored, or None if there is no such file."""
    try:
        imported = store.files.read_json(name)
    except DamagedFile as error:
        raise UsageError(f"{error}. Restore it, or delete it and import its CSV again.") from None
    for edit in imported["edits"] if imported else ():
        edit.setdefault("variant", MAIN)  # files of release 0.1.0 name none
    return imported


def read_edit_history(store: Store) -> Iterator[StoredEdit]:
    """Every edit that was ever imported, oldest first."""
    read, names = functools.partial(read_edits_file, store), store.files.names("edits")
    with ThreadPoolExecutor(16) as pool:
        for imported in filter(None, (map if store.files.local else pool.map)(read, names)):
            time, shards = time_of(imported), imported.get("shards", {})
            for edit in imported["edits"]:
                yield StoredEdit(edit, time, shards.get(edit["image_id"]), imported.get("resize"))


def subset_names(store: Store) -> list[str]:
    """The names of all redos' subsets, whether a captioner still uses them or not."""
    stems = (
        name.removeprefix("subsets/").partition(".")[0] for name in store.files.names("subsets")
    )
    return [stem for stem in stems if not stem.endswith("-pictures")]


def save_subset(store: Store, content_hashes: dict[str, str]) -> str:
    """Stores a redo's images, given as content hashes by id, and returns the subset's name."""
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
