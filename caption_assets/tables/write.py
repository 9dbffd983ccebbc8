"""Writes shards' rows into an open database, and derives the other tables from them.

A full build and an update share the SQL. It works on the rows of `changed_shards`, which in a full
build are all of them, and keeps each shard's part of the summaries in the schema `bookkeeping`.
"""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.compute as pc

from caption_assets import answers
from caption_assets.config.schema import FLAGS, MAIN, SOURCE_TEXT
from caption_assets.project import Project
from caption_assets.sql import read_sql, run_sql, set_variables
from caption_assets.steps.image_conditions import ImageConditions, similarity_columns
from caption_assets.steps.progress import Progress
from caption_assets.steps.similar_hashes import similar_hashes
from caption_assets.store.edits import Edit
from caption_assets.tables.final import Chooser

ShardRows = tuple[pa.Table, pa.Table]  # of `images` and of `captions`

_BATCH_ROWS = 122_880  # DuckDB writes a row group of this size straight to the file
_VOCABULARY_IMAGES = 100_000
_ANSWER_IDS = ["image_id", "key"]
_PARTS = ("sums", "texts", "words", "openings", "wins")  # of parts.sql
# What identifies a row. DuckDB cannot update a list in place, so other flags make another row.
_KEYS = {
    "images": ["image_id", "shard", "source_flags", "source_pruned_flags"],
    "captions": ["image_id", "captioner", "flags", "pruned_flags"],
    "final_captions": ["image_id", "flags"],
    "bookkeeping.other_variants": ["image_id", "variant", "flags"],
}
# The files whose text decides what the tables hold.
SQL_FILES = (
    *("tables", "setup", "stage_all", "stage_shards", "replace_rows", "replace_edits"),
    *("duplicate_of", "duplicates", "parts", "duplicate_flag", "quality", "stage_final"),
    *("openers", "candidates", "final", "replace_answers", "claims", "replace_claims"),
)


class NeedsFullBuild(Exception):
    """An update would not give what a full build does."""


class TableWriter:
    """Makes one full build, or one update, of the database that it is given."""

    def __init__(
        self, database: duckdb.DuckDBPyConnection, project: Project, images: int, progress: Progress
    ) -> None:
        """`images` counts those of the whole project."""
        self._database = database
        self._progress = progress
        self._chooser = Chooser(database, project)
        self._other_variants = [name for name in project.config.variant_names if name != MAIN]
        self._distance = project.config.filter.duplicate_distance
        self._similarities = similarity_columns(project.config)
        set_variables(
            database,
            duplicate_images=project.config.flags.duplicate_images,
            price_per_hour=project.config.compute.price_per_hour,
            sample_below=vocabulary_sample(images),
            filter_finds_duplicates=ImageConditions(project.config).need_duplicates,
        )
        self._run("setup")
        config = project.config
        self.insert(
            "counted_flags",
            [
                {
                    "captioner": each.name,
                    "counted": config.counted_flags(each),
                    "verifies": each.name in config.verified,
                }
                for each in config.captioners
            ],
        )

    def build(
        self,
        shards: Sequence[str],
        rows: Iterable[ShardRows],
        captioners: list[dict[str, Any]],
        edits: list[Edit],
    ) -> None:
        """Fills an empty database."""
        self._run("tables")
        for column in self._similarities:  # a name has only letters, digits and _
            self._database.execute(f"alter table images add column {column} double")
        for table, (_, schema) in _answer_tables(captioners).items():
            self._create_answers(table, schema)
        self._load(shards, rows, captioners, prefix="")
        self.insert("captioners", captioners)
        self.insert("edits", edits)
        self._run("stage_all")
        self._summarize()
        self._progress.detail("choosing final captions")
        self._chooser.insert("final_captions", [MAIN])
        self._chooser.insert("bookkeeping.other_variants", self._other_variants)

    def update(
        self,
        shards: Sequence[str],
        rows: Iterable[ShardRows],
        captioners: list[dict[str, Any]],
        edits: list[Edit],
    ) -> None:
        """Replaces the rows of these shards. A shard that is gone has none among `rows`."""
        database = self._database
        had = _answer_tables(database.table("captioners").to_arrow_table().to_pylist())
        answered = _answer_tables(captioners)
        for table in had.keys() - answered.keys():
            database.execute(f"drop table {table}")
        for table in answered.keys() - had.keys():
            self._create_answers(table, answered[table][1])
        for table in ("images", "captions", "claims", "edits", *answered):
            database.execute(f"create temp table new_{table} as from {table} limit 0")
        self._load(shards, rows, captioners, prefix="new_")
        self.insert("new_edits", edits)

        database.begin()  # until it ends, no checkpoint can renumber the rows
        self._run("stage_shards")
        if shards:
            if self._ask(read_sql("tables/ambiguous_ids")):
                raise NeedsFullBuild
            self._replace_rows("images")
            self._replace_rows("captions")
            self._run("replace_claims")
            for table in answered:
                self._run("replace_answers", table=table)
        self._run("replace_edits")
        if (
            other_captioners := database.table("captioners").to_arrow_table().to_pylist()
            != captioners
        ):
            database.execute("delete from captioners")
            self.insert("captioners", captioners)
        if other_captioners or self._ask(read_sql("tables/summaries_differ")):
            self._summarize()
        else:  # an edit leaves the merging of row groups, which takes seconds, to the next run
            database.execute("set max_vacuum_tasks = 0")
        self._progress.detail("choosing final captions")
        self._run("stage_final")
        self._chooser.insert("new_final_captions", [MAIN], prefix="changed_")
        self._replace_rows("final_captions")
        if self._other_variants:
            self._chooser.insert("new_other_variants", self._other_variants, prefix="changed_")
            self._replace_rows("bookkeeping.other_variants")
        database.commit()

    def insert(self, table: str, rows: Sequence[Mapping[str, Any]]) -> None:
        schema = self._database.sql(f"from {table} limit 0").to_arrow_table().schema
        self._append(table, [pa.Table.from_pylist(rows, schema)])

    def _create_answers(self, table: str, schema: answers.Schema) -> None:
        ids = [(name, pa.string()) for name in _ANSWER_IDS]
        empty = pa.schema([*ids, *answers.columns(schema)]).empty_table()
        self._database.from_arrow(empty).create(table)

    def _load(
        self,
        shards: Sequence[str],
        rows: Iterable[ShardRows],
        captioners: list[dict[str, Any]],
        prefix: str,
    ) -> None:
        """Appends to `images`, `captions`, `claims` and each `answers_<name>`, under a prefix."""
        self._database.execute("create temp table changed_shards (shard varchar)")
        self.insert("changed_shards", [{"shard": key} for key in shards])
        answered = _answer_tables(captioners)
        tables = ("images", "captions", "claims", *answered)
        batches = {prefix + table: list[pa.Table]() for table in tables}
        for images, captions in rows:
            shard_rows = [images, captions, _claims(images, captions)]
            shard_rows += [_answers(captions, *each) for each in answered.values()]
            for (table, batch), part in zip(batches.items(), shard_rows, strict=True):
                if part is None:
                    continue
                batch.append(part)
                if sum(map(len, batch)) >= _BATCH_ROWS:
                    self._append(table, batch)
                    batch.clear()
        for table, batch in batches.items():
            if batch:
                self._append(table, batch)

    def _append(self, table: str, parts: list[pa.Table]) -> None:
        columns = self._database.table(table).columns
        rows = pa.concat_tables(part.select(columns) for part in parts)
        self._database.from_arrow(rows).insert_into(table)

    def _replace_rows(self, table: str) -> None:
        values = [name for name in self._database.table(table).columns if name not in _KEYS[table]]
        self._run(
            "replace_rows",
            table=table,
            name=table.removeprefix("bookkeeping."),
            same_keys=" and ".join(f"old.{k} is not distinct from new.{k}" for k in _KEYS[table]),
            values=", ".join(values),
            old_values=", ".join(f"old.{name}" for name in values),
            new_values=", ".join(f"new.{name}" for name in values),
        )

    def _summarize(self) -> None:
        """Updates `duplicates`, the flag `duplicate`, and the tables of quality."""
        if self._ask("select exists (from changed_pictures)"):
            self._progress.detail("finding duplicates")
            self._group_pictures()
        self._run("duplicates")
        counts = (f"count(*) filter (list_contains(flags, '{name}')) as {name}" for name in FLAGS)
        self._run("parts", flag_counts=", ".join(counts))
        for part in _PARTS:
            self._progress.detail(f"counting {part}")
            self._run("replace_part", part=part)
        self._progress.detail("summing up")
        self._run("duplicate_flag")
        # Only a verified caption can be found to invent, so that rate is null where there is none.
        among = dict.fromkeys(("flagged", *FLAGS), "ok") | {"invented": "verified"}
        rates = (f"sum({name}) / nullif(sum({of}), 0) as {name}_rate" for name, of in among.items())
        self._run("quality", flag_rates=", ".join(rates))

    def _group_pictures(self) -> None:
        database = self._database
        hashes = database.sql("select phash from images").to_arrow_table()["phash"]
        database.execute("delete from bookkeeping.similar_hashes")
        self._append("bookkeeping.similar_hashes", [similar_hashes(hashes, self._distance)])
        if not self._ask("select getvariable('filter_finds_duplicates')"):
            self._run("duplicate_of", duplicates=read_sql("steps/duplicates"))

    def _run(self, file: str, **fragments: str) -> None:
        """`fragments` are our own SQL, and never a user's text."""
        self._database.execute(read_sql(f"tables/{file}").format(**fragments))

    def _ask(self, sql: str) -> bool:
        [(answer,)] = self._database.execute(sql).fetchall()
        return answer


def _answer_tables(captioners: list[dict[str, Any]]) -> dict[str, tuple[str, answers.Schema]]:
    """By its table's name, each captioner that has a schema, with that schema."""
    return {
        f"answers_{row['captioner']}": (row["captioner"], json.loads(row["schema"]))
        for row in captioners
        if row["schema"]
    }


def _claims(images: pa.Table, captions: pa.Table) -> pa.Table | None:
    """A shard's rows of `claims`. None if nothing in it is verified."""
    sources = images.append_column("captioner", pa.repeat(SOURCE_TEXT, len(images)))
    parts = [
        captions.select(["image_id", "captioner", "caption", "claims"]),
        sources.select(["image_id", "captioner", "source_text", "source_claims"]),
    ]
    names = ["image_id", "captioner", "text", "claims"]
    texts = pa.concat_tables(part.rename_columns(names) for part in parts)
    if texts["claims"].null_count == len(texts):
        return None
    return run_sql("tables/claims", {"texts": texts})


def _answers(captions: pa.Table, captioner: str, schema: answers.Schema) -> pa.Table:
    """A shard's rows of one captioner's table of answers."""
    own = captions.filter((pc.field("captioner") == captioner) & (pc.field("status") == "ok"))
    fields = answers.table(schema, own["caption"].to_pylist())
    ids = own.select(_ANSWER_IDS)
    return pa.table([*ids.columns, *fields.columns], [*_ANSWER_IDS, *fields.column_names])


def vocabulary_sample(images: int) -> str:
    """The bound below which an image id counts towards `vocabulary`.

    A new bound takes a full build, so it moves in steps: four for each doubling of the project.
    """
    steps = math.floor(4 * math.log2(max(1, images / _VOCABULARY_IMAGES)))
    return f"{int(0xFFFFFF * 2 ** (-steps / 4)):06x}g"
