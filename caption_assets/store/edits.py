"""What users have decided: corrections, exclusions, and the images that a `redo` is for."""

import contextlib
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


def next_edits_file(store: Store) -> str:
    return f"edits/{store.next_index('edits', 1):06d}.json"


def save_edits(
    store: Store, name: str, edits: list[Edit], shards: Mapping[str, str], resize: str
) -> None:
    """Stores one import. `shards` has each image's shard by its id.

    Raises `FileExistsError` if someone else has edited since the name was chosen.
    """
    store.files.create_json(name, {**stamp(), "edits": edits, "shards": shards, "resize": resize})


def read_edit_history(store: Store) -> Iterator[StoredEdit]:
    """Every edit that was ever imported, oldest first."""

    def read(name: str) -> Any:
        try:
            return store.files.read_json(name)
        except DamagedFile as error:
            raise UsageError(
                f"{error}. Restore it, or delete it and import its CSV again."
            ) from None

    with ThreadPoolExecutor(16) as pool:
        for imported in (map if store.files.local else pool.map)(read, store.files.names("edits")):
            time, shards = time_of(imported), imported.get("shards", {})
            for edit in imported["edits"]:
                edit.setdefault("variant", MAIN)  # files of release 0.1.0 name none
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
