"""Builds the DuckDB tables from the store."""

import contextlib
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa

from caption_assets.config.schema import Config
from caption_assets.errors import DiskFull, UsageError, describe, is_disk_full
from caption_assets.pipeline.graph import Graph
from caption_assets.project import Project
from caption_assets.sql import read_sql
from caption_assets.steps.flags import FLAGS
from caption_assets.steps.progress import Progress
from caption_assets.steps.workspace import Workspace
from caption_assets.store.files import DamagedFile
from caption_assets.store.fingerprints import fingerprint
from caption_assets.store.store import Shard, merged_file
from caption_assets.system.atomic import replacing
from caption_assets.system.locks import Lock, hold
from caption_assets.tables.alike import group_alike
from caption_assets.tables.query import (
    THREAD_BYTES,
    edit_marker,
    fit_threads,
    left_unbuilt,
    records,
)

_SETTINGS = {"storage_compatibility_version": "v1.0.0"}  # clients from 1.1 on can open it
_MOST_THREADS = 8  # reading the shards takes one, and is most of a build
_CAPTION_BYTES = 160  # of memory; beyond its limit, DuckDB spills beside the file
_BATCH_ROWS = 122_880  # DuckDB writes a row group of this size straight to the file
_LEAST_REST = 10  # times as long as a refresh took, before the next


def build_tables(
    workspace: Workspace, progress: Progress, stop: threading.Event | None = None
) -> list[dict[str, Any]]:
    """Returns the rows of `quality`. Unless a run is at work, it brings `merged` up to date too.

    Even a reader blocks a DuckDB writer, so a new file is built and then takes the old one's name.
    """
    project, files = workspace.project, workspace.files
    with contextlib.ExitStack() as stack:
        stack.enter_context(_building(project, progress))
        progress.begin("Building the tables")
        for draft in project.folder.glob(f".{project.database.name}*"):  # a killed build's
            shutil.rmtree(draft) if draft.is_dir() else draft.unlink()
        files.forget()
        workspace.reload_decisions()
        inputs = _inputs(workspace)  # first, so that what changes from here on makes them stale
        shards = workspace.shards()
        if alone := stack.enter_context(Lock(project.run_lock)).take():
            stack.enter_context(files.repairing(progress.note))
            for name in set(files.names("merged")) - {merged_file(s.key) for s in shards}:
                files.remove(name)
            with contextlib.suppress(PermissionError):  # the stages report that
                workspace.restore_specs()
        try:
            quality = _write(workspace, shards, inputs, alone, stop or threading.Event())
        except (OSError, duckdb.Error) as error:
            if is_disk_full(error):
                raise DiskFull.at(project.folder) from None
            raise
        edit_marker(project).unlink(missing_ok=True)
        if alone:
            project.unbuilt.unlink(missing_ok=True)
        for sentence in _lapses(workspace, shards):
            progress.note(sentence)
        return quality


def _building(project: Project, progress: Progress) -> contextlib.AbstractContextManager[None]:
    return hold(project.scratch / "tables.lock", "another build of the tables", progress.note)


@contextlib.contextmanager
def editing(project: Project, progress: Progress) -> Iterator[None]:
    """For storing edits. If the process dies before it builds the tables, the next reader does."""
    with _building(project, progress):
        edit_marker(project).touch()
        yield


def _lapses(workspace: Workspace, shards: list[Shard]) -> Iterator[str]:
    """A sentence on the edits, and one on each redo, whose pictures are gone."""
    if not all(workspace.files.exists(workspace.resized_file(shard)) for shard in shards):
        return  # they may yet turn up under another name
    if lapsed := workspace.decisions.lapsed:
        excluded = sum(edit["exclude"] for edit in lapsed)
        yield (
            f"{len(lapsed):,} edits have lapsed, as their pictures are gone or changed "
            f"({len(lapsed) - excluded:,} corrections, {excluded:,} exclusions). "
            "The `edits` table keeps them."
        )
    for captioner in workspace.config.captioners:
        if captioner.only and (gone := workspace.decisions.subset(captioner.only).gone):
            yield f"The redo {captioner.name} has lapsed for {gone:,} images, gone or changed."


def catch_up(project: Project, progress: Progress) -> None:
    """Builds them if a run or an edit was stopped before it could, and we may write."""
    if left_unbuilt(project) and os.access(project.folder, os.W_OK):
        with Lock(project.run_lock) as lock:
            idle = lock.take()
        if idle or edit_marker(project).exists():
            build_tables(Workspace(project), progress)


def require_current_tables(workspace: Workspace, progress: Progress) -> None:
    """Builds them if the settings, the edits or the sources' scans have changed since."""
    catch_up(workspace.project, progress)
    if _built_from(workspace.project) != _inputs(workspace):
        build_tables(workspace, progress)


def tables_are_current(workspace: Workspace) -> bool:
    """Whether they have all that is in the store, under today's settings."""
    try:
        return not left_unbuilt(workspace.project) and _built_from(workspace.project) == _inputs(
            workspace
        )
    except UsageError:  # there are none, or they cannot be opened
        return False


def _built_from(project: Project) -> str | None:
    rows = records(project, "select comment from duckdb_tables() where table_name = 'quality'")
    return rows[0]["comment"] if rows else None


def _inputs(workspace: Workspace) -> str:
    """A hash of all that the tables are made from, but for a run's results."""
    config, files = workspace.config, workspace.files
    settings = config.model_dump(exclude={"compute", "schedule", "checks", "shard_size"})
    queries = [
        workspace.merge_version,
        *map(read_sql, ("tables/tables", "tables/quality", "tables/final")),
    ]
    stored = [files.names("scans"), files.names("edits")]
    return fingerprint(
        [settings, config.compute.price_per_hour, workspace.label_digests, queries, stored]
    )


@contextlib.contextmanager
def refreshing_tables(project: Project, progress: Progress) -> Iterator[None]:
    """Builds them now and then while the block runs, so that people can query a long run."""
    stop = threading.Event()

    def keep_building() -> None:
        rest = every = project.config.schedule.refresh_seconds
        while every and not stop.wait(rest):
            started = time.monotonic()
            try:
                build_tables(Workspace(project), Progress(), stop)
            except Exception as error:  # the run matters more, and its last build reports it too
                if not stop.is_set():
                    progress.note(f"The tables were not refreshed: {describe(error)}")
            rest = max(every, _LEAST_REST * (time.monotonic() - started))

    (thread := threading.Thread(target=keep_building, name="tables", daemon=True)).start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def _write(
    workspace: Workspace, shards: list[Shard], inputs: str, alone: bool, stop: threading.Event
) -> list[dict[str, Any]]:
    project = workspace.project
    if not workspace.files.local:
        Graph(workspace).survey(shards)  # fetches an object store's footers side by side
    with _replacing_database(project.database) as draft:
        with duckdb.connect(str(draft), config=dict(_SETTINGS)) as database:
            _limit_memory(database, sum(s.live for s in shards) * len(workspace.config.captioners))
            database.execute(read_sql("tables/tables"))
            for rank, captioner in enumerate(workspace.config.captioners):
                row = [captioner.name, rank, captioner.model, workspace.version(captioner)]
                database.execute(
                    "insert into captioners values (?, ?, ?, ?, ?)", [*row, captioner.only]
                )
            held: dict[str, list[pa.Table]] = {"images": [], "captions": []}
            for shard in shards:
                if stop.is_set():
                    raise InterruptedError
                for (name, tables), rows in zip(
                    held.items(), _rows(workspace, shard, alone), strict=True
                ):
                    tables.append(rows)
                    if sum(map(len, tables)) >= _BATCH_ROWS or shard is shards[-1]:
                        _insert(database, name, tables)
            _summarize(database, workspace)
            database.execute(f"comment on table quality is '{inputs}'")
            quality = database.table("quality").to_arrow_table().to_pylist()
        # A log left by someone who wrote to the old file would be replayed onto the new one.
        Path(f"{project.database}.wal").unlink(missing_ok=True)
    return quality


@contextlib.contextmanager
def _replacing_database(path: Path) -> Iterator[Path]:
    """DuckDB takes a `?` in the path for a URL's query, and then cannot write its log."""
    with replacing(path) as draft:
        if "?" not in str(draft):
            yield draft
            return
        with tempfile.TemporaryDirectory() as folder:
            yield (elsewhere := Path(folder, draft.name))
            shutil.move(elsewhere, draft)


def _limit_memory(database: duckdb.DuckDBPyConnection, captions: int) -> None:
    """To what its threads and the project's size need, as it shares the machine with a run."""
    threads, available = fit_threads(database, _MOST_THREADS)
    needed = max(max(2, threads) * THREAD_BYTES, captions * _CAPTION_BYTES)
    database.execute(f"set memory_limit = '{min(needed, available)}B'")


def set_variables(database: duckdb.DuckDBPyConnection, config: Config, **more: object) -> None:
    """What quality.sql and final.sql read."""
    values = {
        **config.flags.model_dump(),
        **config.final.model_dump(),
        "price_per_hour": config.compute.price_per_hour,
        "captioner": None,
        "keep_flagged": False,
        **more,
    }
    for name, value in values.items():
        database.execute(f"set variable {name} = ?", [value])


def _summarize(database: duckdb.DuckDBPyConnection, workspace: Workspace) -> None:
    edits = pa.Table.from_pylist(
        workspace.decisions.edits, database.table("edits").to_arrow_table().schema
    )
    _insert(database, "edits", [edits])
    hashes = database.sql("select distinct phash from images where phash is not null").fetchnumpy()
    roots = group_alike(np.asarray(hashes["phash"], np.int64))
    columns = [pa.array(each, pa.int64()) for each in (list(roots), list(roots.values()))]
    database.register("alike", pa.table(columns, ["phash", "root"]))
    set_variables(database, workspace.config)
    rates = ", ".join(f"flag_rate(flags, '{flag}') as {flag}_rate" for flag in FLAGS)
    database.execute(read_sql("tables/quality").replace("{flag_rates}", rates))
    database.execute(f"create table final_captions as {read_sql('tables/final')}")


def _insert(database: duckdb.DuckDBPyConnection, name: str, tables: list[pa.Table]) -> None:
    target = database.table(name)
    database.from_arrow(pa.concat_tables(t.select(target.columns) for t in tables)).insert_into(
        name
    )
    tables.clear()


def _rows(workspace: Workspace, shard: Shard, alone: bool) -> tuple[pa.Table, pa.Table]:
    """Its rows of `images` and `captions`."""
    for _ in range(3 + len(workspace.config.captioners)):  # as many files as it can find damaged
        with contextlib.suppress(DamagedFile):  # that one now counts as absent
            return _read_rows(workspace, shard, alone)
    return _read_rows(workspace, shard, alone)


def _read_rows(workspace: Workspace, shard: Shard, alone: bool) -> tuple[pa.Table, pa.Table]:
    merge = Graph(workspace).merge
    states = merge.states(shard)
    merged = states[merge.name].current
    if alone and not merged:
        with contextlib.suppress(PermissionError):  # the merge stage reports that
            merge.update(shard)
            merged = True
    images = merge.image_rows(shard, states)
    if merged:
        return images, workspace.files.read_table(merged_file(shard.key))
    return images, merge.merged_rows(shard, states)
