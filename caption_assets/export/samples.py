"""Chooses the captions to export, explains what is left out, and streams each with its picture."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import duckdb

from caption_assets import images
from caption_assets.config.schema import Config
from caption_assets.errors import UnreadableImage
from caption_assets.sources.base import Changed
from caption_assets.sources.source import Read
from caption_assets.sql import read_sql
from caption_assets.steps.progress import Progress
from caption_assets.steps.workspace import Workspace
from caption_assets.store.store import Shard, shard_file
from caption_assets.system.prefetch import prefetch
from caption_assets.system.processes import usable_cores
from caption_assets.tables.final import create_final, variant_of
from caption_assets.tables.query import narrowed

_LONGEST_JPEG = 65_500
# Why an image has no final caption.
REASONS = {
    "rejected": "rejected as unreadable or by a filter",
    "pending": "not yet resized",
    "excluded": "excluded by an edit",
    "flagged": "with only flagged captions",
    "uncaptioned": "with no caption",
}
# For each flag, the setting that governs it.
_SETTINGS = {
    "too_long": "over token_window = {token_window} under [flags]; 0 allows any length",
    "mismatch": "scored under mismatch_below = {mismatch_below} under [flags]; -1 allows any score",
    "duplicate": "one text on duplicate_images = {duplicate_images} or more, under [flags]; "
    "a larger number allows it",
    "truncated": "cut off at max_new_tokens = {max_new_tokens}; `run` with a larger "
    "--max-new-tokens, or --first-sentence, captions again",
    "repetition": "the model loops; for a local one, try repetition_penalty = 1.1",
}
_NO_SETTING = "no setting governs it; another prompt or model may avoid it"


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
class Choice:
    where: str | None = None
    captioner: str | None = None
    keep_flagged: bool = False
    dedupe: bool = False
    resized: bool = False
    images: bool = True


@dataclass(frozen=True)
class Sample:
    row: dict[str, Any]  # of `final_captions` and `images`, with the prompt
    picture: Picture | None

    @property
    def id(self) -> str:
        return self.row["image_id"]

    @property
    def caption(self) -> str:
        return self.row["caption"]


@dataclass
class Counts:
    exported: Counter[str] = field(default_factory=Counter)  # by `chosen_from`
    left_out: Counter[str] = field(default_factory=Counter)  # by reason
    unread: int = 0  # of those, the pictures that should have been there
    flag_advice: list[str] = field(default_factory=list)  # lines about the flags that left some out


def choose(
    workspace: Workspace, database: duckdb.DuckDBPyConnection, choice: Choice, counts: Counts
) -> int:
    """Fills the temporary table `chosen`, and returns its size."""

    def count(table: str) -> int:
        return database.table(table).shape[0]

    create_final(
        database,
        workspace.project,
        [variant_of(workspace.config, choice.captioner)],
        captioner=choice.captioner,
        keep_flagged=choice.keep_flagged,
    )
    counts.left_out, counts.flag_advice = left_out(database, workspace.config, choice.keep_flagged)
    database.register(
        "wanted", narrowed(database.sql(read_sql("export/rows")), choice.where or "true")
    )
    database.execute("create temp table chosen as from wanted order by shard")
    counts.left_out["by the condition"] = count("final") - (before := count("chosen"))
    if choice.dedupe:
        database.execute(read_sql("export/dedupe"))
        counts.left_out["as duplicates"] = before - count("chosen")
    return count("chosen")


def left_out(
    database: duckdb.DuckDBPyConnection, config: Config, keep_flagged: bool = False
) -> tuple[Counter[str], list[str]]:
    """Counts the images that the table `final` lacks, by reason, and explains their flags."""
    database.execute(read_sql("export/left_out"))
    counted = database.sql("select reason, count(*) from left_out group by all").fetchall()
    reasons = Counter({REASONS[reason]: count for reason, count in counted})
    flags = database.sql(read_sql("export/flag_counts")).fetchall()
    if not flags:
        return reasons, []
    lines = ["Of those with only flagged captions (an image may count under several flags):"]
    for flag, count, names in flags:
        limits = sorted({each.max_new_tokens for each in config.captioners if each.name in names})
        setting = _SETTINGS.get(flag, _NO_SETTING).format(
            **config.flags.model_dump(), max_new_tokens=" or ".join(map(str, limits))
        )
        lines.append(f"  {count:,} {flag}: {setting}")
    if not keep_flagged and any(flag != "empty" for flag, *_ in flags):
        lines.append("To keep those captions: `export --keep-flagged`.")
    if any("[flags]" in _SETTINGS.get(flag, "") for flag, *_ in flags):
        lines.append("Changing [flags] in captions.toml keeps them too, and calls no model.")
    lines.append('To caption only those images again: `redo --where "chosen_from is null"`.')
    return reasons, lines


def fullest(database: duckdb.DuckDBPyConnection) -> set[str]:
    """The ids of at most five chosen images, which between them show every column's type.

    Given tars without their card, `datasets` takes the types from the first five samples.
    """
    [ids] = database.sql(read_sql("export/fullest")).fetchall()
    return set(filter(None, ids))


def samples(
    workspace: Workspace,
    database: duckdb.DuckDBPyConnection,
    choice: Choice,
    counts: Counts,
    progress: Progress,
) -> Iterator[Sample]:
    """Yields the chosen samples, shard by shard, in the order that their source reads fastest."""
    shards = {shard.key: shard for shard in workspace.shards()}
    for (key,) in database.sql("select distinct shard from chosen order by 1").fetchall():
        table = database.sql(
            "from chosen where shard = ? order by key", params=[key]
        ).to_arrow_table()
        rows = {row["image_id"]: row for row in table.to_pylist()}
        found: Iterator[tuple[str, Picture | None]] = ((id, None) for id in list(rows))
        if choice.images:
            hashes = {id: row["content_hash"] for id, row in rows.items()}
            found = (
                pictures(workspace, shards[key], hashes, choice.resized)
                if key in shards
                else iter(())
            )
        for id, picture in found:
            counts.exported[rows[id]["chosen_from"]] += 1
            progress.advance(1)
            yield Sample(rows.pop(id), picture)
        counts.left_out["changed or gone since they were captioned"] += len(rows)
        counts.unread += len(rows)
