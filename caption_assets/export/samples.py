"""Streams the chosen images, each with its captions and its picture."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import duckdb

from caption_assets import images
from caption_assets.errors import UnreadableImage
from caption_assets.export.choice import Choice
from caption_assets.export.extras import Extras
from caption_assets.export.left_out import CHANGED, Counts
from caption_assets.sources.base import Changed, extension, is_image
from caption_assets.sources.conventions import stem
from caption_assets.sources.source import Read
from caption_assets.steps.progress import Progress
from caption_assets.steps.workspace import Workspace
from caption_assets.store.store import Shard, shard_file
from caption_assets.system.prefetch import prefetch
from caption_assets.system.processes import usable_cores

_LONGEST_JPEG = 65_500


@dataclass(frozen=True)
class Picture:
    data: bytes
    extension: str

    def as_jpeg(self) -> "Picture":
        return self if self.extension == "jpg" else _converted(self.data)


def pictures(
    workspace: Workspace, shard: Shard, hashes: Mapping[str, str], resized: bool
) -> Iterator[tuple[str, Picture]]:
    """Yields the pictures of the ids in `hashes`, but none whose original has changed."""
    if resized:
        with workspace.files.parquet(workspace.resized_file(shard)) as file:
            for group in range(file.groups):
                for row in file.read(["image_id", "image"], group).to_pylist():
                    if row["image_id"] in hashes and row["image"]:
                        yield row["image_id"], Picture(row["image"]["bytes"], "jpg")
        return
    table = workspace.files.read_table(shard_file(shard.key), ["image_id", "locator", "signature"])
    members = [member for member in table.to_pylist() if member["image_id"] in hashes]
    reads = workspace.open(shard.source).read((m["locator"], m["signature"]) for m in members)

    def load(item: tuple[str, Read]) -> tuple[str, Picture] | None:
        id, read = item
        try:
            if hashlib.sha256(data := read()).hexdigest() != hashes[id]:
                return None
            extension = images.plain_extension(data)
            return id, Picture(data, extension) if extension else _converted(data)
        except (Changed, UnreadableImage):
            return None

    threads = 2 * usable_cores()
    items = zip((member["image_id"] for member in members), reads, strict=True)
    yield from filter(None, prefetch(load, items, threads=threads, depth=2 * threads))


def _converted(data: bytes) -> Picture:
    """A picture as a JPEG of full size. `max_pixels` was checked when it was first read."""
    whole = images.resize(data, size=_LONGEST_JPEG, crop=False, quality=95, max_pixels=1 << 62)
    return Picture(whole.jpeg, "jpg")


@dataclass(frozen=True)
class Sample:
    row: dict[str, Any]  # of `final_variants` and `images`, with the prompt
    picture: Picture | None
    extras: dict[str, Any] = field(default_factory=dict)  # the values of `Extras.schema`
    original_name: str | None = None  # if it keeps that

    @property
    def id(self) -> str:
        return self.row["image_id"]

    @property
    def caption(self) -> str:
        return self.row["caption"]

    @property
    def stem(self) -> str:
        """Its files' path in the export, without an extension."""
        return bare(self.original_name or self.id)

    @property
    def file(self) -> str:
        """Its picture's."""
        assert self.picture
        return file_name(self.original_name or self.id, self.picture.extension)


def bare(name: str) -> str:
    """Without an image's extension. A key such as `v1.2/17` has none."""
    return stem(name) if is_image(name) else name


def file_name(name: str, kind: str) -> str:
    """With the extension `kind`. One that means the same, as .JPEG does, stays."""
    return name if extension(name).replace("jpeg", "jpg") == f".{kind}" else f"{bare(name)}.{kind}"


def sidecar_endings(variants: Sequence[str]) -> list[str]:
    return [".txt", *(f".{name}.txt" for name in variants[1:])]


def one_line(caption: str) -> str:
    """For a sidecar, of which trainers read only the first line."""
    return " ".join(caption.split())


def samples(
    workspace: Workspace,
    database: duckdb.DuckDBPyConnection,
    choice: Choice,
    extras: Extras,
    split: str | None,
    counts: Counts,
    progress: Progress,
) -> Iterator[Sample]:
    """Yields a split's samples, shard by shard, in the order that their source reads fastest."""
    shards = {shard.key: shard for shard in workspace.shards()}
    chosen = "from chosen where split is not distinct from ?"
    keys = database.sql(f"select distinct shard {chosen} order by 1", params=[split]).fetchall()
    for (key,) in keys:
        table = database.sql(f"{chosen} and shard = ? order by key", params=[split, key])
        rows = {row["image_id"]: row for row in table.to_arrow_table().to_pylist()}
        found: Iterator[tuple[str, Picture | None]] = ((id, None) for id in list(rows))
        if choice.images:
            hashes = {id: row["content_hash"] for id, row in rows.items()}
            found = (
                pictures(workspace, shards[key], hashes, choice.resized)
                if key in shards
                else iter(())
            )
        for id, picture in found:
            row = rows.pop(id)
            _count(row, extras, counts)
            progress.advance(1)
            values = {name: row.pop(name) for name in extras.schema.names}
            yield Sample(row, picture, values, row.get("original_name"))
        counts.left_out[CHANGED] += len(rows)
        counts.unread += len(rows)


def _count(row: dict[str, Any], extras: Extras, counts: Counts) -> None:
    counts.exported[row["chosen_from"]] += 1
    if row["split"]:
        counts.splits[row["split"]] += 1
    for name in extras.variants[1:]:
        if origin := row[f"chosen_from_{name}"]:
            counts.others[name][origin] += 1
    counts.answers.update(name for name in extras.answers if row[f"answers_{name}"] is not None)
