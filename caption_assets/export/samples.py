"""Chooses the captions to export, and streams each with its picture."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import duckdb

from caption_assets.errors import UsageError
from caption_assets.export.left_out import left_out
from caption_assets.export.pictures import Picture, pictures
from caption_assets.stages.progress import Progress
from caption_assets.stages.recipe import Recipe
from caption_assets.stages.sql import read_sql
from caption_assets.stages.tables.build import set_variables
from caption_assets.stages.tables.query import narrowed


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
    recipe: Recipe, database: duckdb.DuckDBPyConnection, choice: Choice, counts: Counts
) -> int:
    """Fills the temporary table `chosen`, and returns its size."""
    names = [name for (name,) in database.sql("select captioner from captioners").fetchall()]
    if choice.captioner not in (None, *names):
        raise UsageError(
            f"There is no captioner {choice.captioner!r}. Choose from {', '.join(names)}."
        )

    def count(table: str) -> int:
        return database.table(table).shape[0]

    set_variables(
        database, recipe.config, captioner=choice.captioner, keep_flagged=choice.keep_flagged
    )
    database.execute(f"create temp table final as {read_sql('final')}")
    counts.left_out, counts.flag_advice = left_out(database, recipe.config, choice.keep_flagged)
    database.register(
        "wanted", narrowed(database.sql(read_sql("rows", __package__)), choice.where or "true")
    )
    database.execute("create temp table chosen as from wanted order by shard")
    counts.left_out["by the condition"] = count("final") - (before := count("chosen"))
    if choice.dedupe:
        database.execute(read_sql("dedupe", __package__))
        counts.left_out["as duplicates"] = before - count("chosen")
    return count("chosen")


def fullest(database: duckdb.DuckDBPyConnection) -> set[str]:
    """The ids of at most five chosen images, which between them show every column's type.

    Given tars without their card, `datasets` takes the types from the first five samples.
    """
    [ids] = database.sql(read_sql("fullest", __package__)).fetchall()
    return set(filter(None, ids))


def samples(
    recipe: Recipe,
    database: duckdb.DuckDBPyConnection,
    choice: Choice,
    counts: Counts,
    progress: Progress,
) -> Iterator[Sample]:
    """A shard at a time, in the order that its source reads fastest."""
    shards = {shard.key: shard for shard in recipe.shards()}
    for (key,) in database.sql("select distinct shard from chosen order by 1").fetchall():
        table = database.sql(
            "from chosen where shard = ? order by key", params=[key]
        ).to_arrow_table()
        rows = {row["image_id"]: row for row in table.to_pylist()}
        found: Iterator[tuple[str, Picture | None]] = ((id, None) for id in list(rows))
        if choice.images:
            hashes = {id: row["content_hash"] for id, row in rows.items()}
            found = (
                pictures(recipe, shards[key], hashes, choice.resized) if key in shards else iter(())
            )
        for id, picture in found:
            counts.exported[rows[id]["chosen_from"]] += 1
            progress.advance(1)
            yield Sample(rows.pop(id), picture)
        counts.left_out["changed or gone since they were captioned"] += len(rows)
        counts.unread += len(rows)
