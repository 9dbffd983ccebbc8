"""Builds the DuckDB tables from the store."""

import contextlib
from pathlib import Path
from typing import Any

import duckdb

from caption_assets.launch.locks import hold
from caption_assets.stages.inventory import ShardState, shard_state
from caption_assets.stages.merge import image_rows, merged_rows, refresh
from caption_assets.stages.progress import Progress
from caption_assets.stages.recipe import Recipe
from caption_assets.stages.sql import read_sql
from caption_assets.store.files import replacing
from caption_assets.store.store import merged_file


def build_tables(recipe: Recipe, progress: Progress) -> list[dict[str, Any]]:
    """Returns the rows of `quality`.

    Even a reader blocks a DuckDB writer, so a new file is built and then takes the old one's name.
    """
    project = recipe.project
    with hold(project.scratch / "tables.lock", "another build of the tables", progress.note):
        progress.begin("Building the tables")
        shards = recipe.shards()
        for name in set(recipe.files.names("merged")) - {merged_file(s.key) for s in shards}:
            recipe.files.remove(name)
        with replacing(project.database) as draft:
            config = {"storage_compatibility_version": "v1.0.0"}  # 1.x clients can open it
            with duckdb.connect(str(draft), config=dict(config)) as database:
                database.execute(read_sql("tables"))
                database.begin()
                for rank, captioner in enumerate(recipe.config.captioners):
                    row = [captioner.name, rank, captioner.model, recipe.version(captioner)]
                    database.execute("insert into captioners values (?, ?, ?, ?)", row)
                for shard in shards:
                    _insert(database, recipe, shard_state(recipe, shard))
                database.commit()
                database.execute(read_sql("quality"))
                quality = database.table("quality").to_arrow_table().to_pylist()
            # A log left by someone who wrote to the old file would be replayed onto the new one.
            Path(f"{project.database}.wal").unlink(missing_ok=True)
    return quality


def _insert(database: duckdb.DuckDBPyConnection, recipe: Recipe, state: ShardState) -> None:
    merged = None
    with contextlib.suppress(OSError):  # the merge stage reports a file that cannot be written
        refresh(recipe, state)
        merged = recipe.files.read_table(merged_file(state.shard.key))
    if merged is None:
        merged = merged_rows(recipe, state)
    database.register("shard_images", image_rows(recipe, state))
    database.register("shard_captions", merged.select(database.table("captions").columns))
    database.execute("insert into images by name from shard_images")
    database.execute("insert into captions by name from shard_captions")
