"""Keeps the DuckDB tables in step with the store, by a full build or by updating what changed.

Even a reader blocks a DuckDB writer, so both write another file, which then takes the old name.
"""

import contextlib
import json
import os
import shutil
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import duckdb

from caption_assets import __version__
from caption_assets.config.schema import FLAGS, CaptionerSettings
from caption_assets.errors import DiskFull, UsageError, describe, is_disk_full
from caption_assets.pipeline.graph import Graph
from caption_assets.project import Project
from caption_assets.sql import hide_progress_bar, read_sql
from caption_assets.steps.measures import match_hashes
from caption_assets.steps.progress import Progress
from caption_assets.steps.workspace import Workspace
from caption_assets.store.files import RESULTS, DamagedFile
from caption_assets.store.fingerprints import fingerprint
from caption_assets.store.store import Shard, merged_file, shard_of
from caption_assets.system.atomic import replacing
from caption_assets.system.locks import Lock, hold
from caption_assets.system.urls import as_os_errors, open_url
from caption_assets.tables.query import (
    THREAD_BYTES,
    behind,
    connect,
    edit_marker,
    final_settings,
    fit_threads,
    left_unbuilt,
    records,
    watch_marker,
)
from caption_assets.tables.variants import rules_version
from caption_assets.tables.write import (
    SQL_FILES,
    NeedsFullBuild,
    ShardRows,
    TableWriter,
    vocabulary_sample,
)

_SETTINGS = {"storage_compatibility_version": "v1.0.0"}  # clients from 1.1 on can open it
_MOST_THREADS = 8  # reading the shards takes one, and is most of a build
_CAPTION_BYTES = 160  # of memory; beyond its limit, DuckDB spills beside the file
_LEAST_REST = 10  # times as long as a refresh computed, before the next
_WATCHED_SECONDS = 10  # between refreshes while a review page is open, and since it last said so
_BUILT_FROM = "select comment from duckdb_tables() where table_name = 'quality'"
_MOST_CHANGED = 1 / 3  # of the images; beyond that, a full build is as quick as an update
_SPARE_BYTES = 16 << 20  # by which updates may grow the file, beyond twice a full build's size
# The keys under which fsspec's file systems give a file's size and its time or version.
_FILE_STAMPS = ("size", "mtime", "LastModified", "last_modified", "updated", "ETag")


@dataclass(frozen=True)
class ShardRecord:
    """What a shard's rows were made from: a row of `bookkeeping.shards`."""

    shard: str
    size: int  # live images
    inputs: str  # a hash of its members and results, and of the settings that they depend on
    files: str  # a hash of its files' names, sizes and times
    exclusions: str  # a hash of its excluded ids
    merged: bool  # whether its merged file was current


@dataclass(frozen=True)
class LastBuild:
    """What the present file says of itself."""

    inputs: str  # as `_inputs` gave them
    project: str  # as `_project_inputs` gave them
    shards: dict[str, ShardRecord]
    captioners: list[dict[str, Any]]
    edits: list[dict[str, Any]]
    quality: list[dict[str, Any]]
    full_bytes: int  # the file's size after its last full build


def build_tables(
    workspace: Workspace,
    progress: Progress,
    stop: threading.Event | None = None,
    *,
    beside_runs: bool = False,
) -> list[dict[str, Any]]:
    """Brings the tables up to date, and returns the rows of `quality`.

    Unless a run is at work, it brings the store's merged files up to date too, for which it holds
    the run's lock. With `beside_runs` it never does, so that a run can start meanwhile, and leaves
    that part to the next reader.
    """
    project, files = workspace.project, workspace.files
    with contextlib.ExitStack() as stack:
        stack.enter_context(_building(project, progress))
        progress.begin("Building the tables")
        for draft in project.folder.glob(f".{project.database.name}*"):  # a killed build's
            shutil.rmtree(draft) if draft.is_dir() else draft.unlink()
        files.forget()
        workspace.reload_decisions()
        if beside_runs:
            project.unbuilt.touch()
        alone = not beside_runs and stack.enter_context(Lock(project.run_lock)).take()
        edits = files.names("edits")
        build = _Build(workspace, progress, alone, stop or threading.Event())
        shards = build.shards
        if alone:
            stack.enter_context(files.repairing(progress.note))
            for name in set(files.names("merged")) - {merged_file(s.key) for s in shards}:
                files.remove(name)
            with contextlib.suppress(PermissionError):  # the steps report that
                workspace.restore_specs()
        try:
            quality = build.run()
        except (OSError, duckdb.Error) as error:
            if is_disk_full(error):
                raise DiskFull.at(project.folder) from None
            raise
        with _storing_edits(project, progress):
            if files.names("edits") == edits:  # else the next reader builds again
                edit_marker(project).unlink(missing_ok=True)
        if alone:
            project.unbuilt.unlink(missing_ok=True)
        for sentence in _lapses(workspace, shards):
            progress.note(sentence)
        return quality


def rebuild_tables(workspace: Workspace, progress: Progress) -> None:
    """Builds the tables whole, as an update leaves the bytes of deleted rows in the file."""
    _seal_file(workspace.project).unlink(missing_ok=True)
    build_tables(workspace, progress)


def _building(project: Project, progress: Progress) -> contextlib.AbstractContextManager[None]:
    return hold(project.scratch / "tables.lock", "another build of the tables", progress.note)


def _storing_edits(project: Project, progress: Progress) -> contextlib.AbstractContextManager[None]:
    return hold(project.scratch / "edits.lock", "another edit", progress.note)


@contextlib.contextmanager
def editing(project: Project, progress: Progress) -> Iterator[None]:
    """Guards the storing of edits, and waits for no build. The next reader builds the tables."""
    with _storing_edits(project, progress):
        edit_marker(project).touch()
        yield


def _lapses(workspace: Workspace, shards: list[Shard]) -> Iterator[str]:
    """Sentences on the edits whose variant is gone, and the edits and redos whose pictures are."""
    variants = workspace.config.variant_names
    if strays := [e["variant"] for e in workspace.decisions.edits if e["variant"] not in variants]:
        yield (
            f"{len(strays):,} corrections are of a variant that no captioner writes: "
            f"{', '.join(sorted(set(strays)))}. The `edits` table keeps them."
        )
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
    """Builds the tables if they are `behind`, and we may write."""
    if behind(project) and os.access(project.folder, os.W_OK):
        with Lock(project.run_lock) as lock:
            idle = lock.take()
        if idle or edit_marker(project).exists():
            build_tables(Workspace(project), progress)


def require_current_tables(workspace: Workspace, progress: Progress) -> None:
    """Builds the tables if the settings, the edits or the sources' scans have changed since."""
    catch_up(workspace.project, progress)
    if _built_from(workspace.project) != _inputs(workspace):
        build_tables(workspace, progress)


def tables_are_current(workspace: Workspace) -> bool:
    """Whether the tables have all that is in the store, under today's settings."""
    try:
        project = workspace.project
        return not left_unbuilt(project) and _built_from(project) == _inputs(workspace)
    except UsageError:  # there are none, or they cannot be opened
        return False


def _built_from(project: Project) -> str | None:
    rows = records(project, _BUILT_FROM)
    return rows[0]["comment"] if rows else None


def _inputs(workspace: Workspace) -> str:
    """A hash of all that the tables are made from, but for a run's results."""
    return fingerprint([_project_inputs(workspace), workspace.files.names("edits")])


def _project_inputs(workspace: Workspace) -> str:
    """A hash of the settings, the files that they name, the SQL and the scans."""
    config, scans = workspace.config, workspace.files.names("scans")
    settings = config.model_dump(exclude={"compute", "schedule", "checks", "shard_size"})
    queries = [workspace.merge_version, _sql_version(), rules_version(workspace.project)]
    files = [workspace.label_digests, [_schema_text(workspace, c) for c in config.captioners]]
    return fingerprint([settings, config.compute.price_per_hour, files, queries, scans])


def _schema_text(workspace: Workspace, captioner: CaptionerSettings) -> str | None:
    schema = workspace.answer_schema(captioner)
    return None if schema is None else json.dumps(schema)


def _sql_version() -> str:
    return fingerprint([FLAGS, *(read_sql(f"tables/{name}") for name in SQL_FILES)])


@contextlib.contextmanager
def refreshing_tables(project: Project, progress: Progress) -> Iterator[None]:
    """Builds the tables now and then while the block runs, so that a long run can be queried."""
    stop = threading.Event()

    def keep_building() -> None:
        every = project.config.schedule.refresh_seconds
        ended, rest = time.monotonic(), 0.0
        while every and not stop.wait(min(every, 1)):
            due = min(every, _WATCHED_SECONDS) if _is_watched(project) else every
            if (started := time.monotonic()) - ended < max(due, rest):
                continue
            cpu_before = time.process_time()
            try:
                build_tables(Workspace(project), Progress(), stop)
            except Exception as error:  # the run matters more, and its last build reports it too
                if not stop.is_set():
                    progress.note(f"The tables were not refreshed: {describe(error)}")
            # Time spent waiting, as for a core while the workers start, is no sign of its cost.
            took = (ended := time.monotonic()) - started
            rest = max(took, _LEAST_REST * min(took, time.process_time() - cpu_before))

    (thread := threading.Thread(target=keep_building, name="tables", daemon=True)).start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def _is_watched(project: Project) -> bool:
    try:
        return time.time() - watch_marker(project).stat().st_mtime < _WATCHED_SECONDS
    except OSError:
        return False


class _Build:
    """One build of the tables. `alone` says that no run is at work, so it may write the store."""

    def __init__(
        self, workspace: Workspace, progress: Progress, alone: bool, stop: threading.Event
    ) -> None:
        self._workspace, self._project, config = workspace, workspace.project, workspace.config
        self._progress, self._alone, self._stop = progress, alone, stop
        self._inputs = _inputs(workspace)  # first, so that what changes from here on is stale
        self._project_inputs = _project_inputs(workspace)
        self._graph = Graph(workspace)
        self.shards = workspace.shards()
        self._images = sum(shard.live for shard in self.shards)
        self._captioners = [
            {
                "captioner": captioner.name,
                "rank": rank,
                "model": captioner.model,
                "version": workspace.version(captioner),
                "subset": captioner.only,
                "variant": captioner.competes_in,
                "schema": _schema_text(workspace, captioner),
            }
            for rank, captioner in enumerate(config.captioners)
        ]
        # All rows depend on these. DuckDB's version is among them, as its `hash` may change.
        self._settings = fingerprint(
            [
                [__version__, duckdb.__version__, _sql_version()],
                [list(config.similarity), config.filter.duplicate_distance],
                [workspace.conditions.need_duplicates, read_sql("steps/duplicates")],
                config.model_dump(include={"flags", "final"}),
                rules_version(workspace.project),
                [config.compute.price_per_hour, vocabulary_sample(self._images)],
            ]
        )

    def run(self) -> list[dict[str, Any]]:
        """Updates the tables if it can, else builds them whole. Returns the rows of `quality`."""
        if self._alone:
            only_edited = edit_marker(self._project).exists() and not self._project.unbuilt.exists()
            if not only_edited:  # an edit adds no picture, and must read no shard for this
                match_hashes(self._workspace, self.shards, self._progress)
            if self._graph.filter:
                self._graph.filter.catch_up(self.shards, self._progress)
        try:
            return self._update(self._read_last_build())
        except NeedsFullBuild:
            pass
        except duckdb.Error as error:
            if is_disk_full(error):
                raise
            self._progress.note(
                f"The tables are built whole, as an update failed: {describe(error)}"
            )
        return self._write(self.shards, None)

    def _read_last_build(self) -> LastBuild:
        """Raises `NeedsFullBuild` unless the file is as a build left it, under these settings."""
        full_bytes = _check_seal(self._project)
        if self._project.database.stat().st_size > 2 * full_bytes + _SPARE_BYTES:
            raise NeedsFullBuild
        try:
            with connect(self._project) as database:

                def rows(sql: str) -> list[dict[str, Any]]:
                    return database.sql(sql).to_arrow_table().to_pylist()

                [build] = rows("from bookkeeping.build")
                if build["settings"] != self._settings:
                    raise NeedsFullBuild
                return LastBuild(
                    rows(_BUILT_FROM)[0]["comment"],
                    build["project"],
                    {row["shard"]: ShardRecord(**row) for row in rows("from bookkeeping.shards")},
                    rows("from captioners"),
                    rows("from edits"),
                    rows("from quality"),
                    full_bytes,
                )
        except UsageError:  # it cannot be opened
            raise NeedsFullBuild from None

    def _update(self, last: LastBuild) -> list[dict[str, Any]]:
        # The captioners' order breaks ties among final captions. A redo only adds one at the end.
        for old, new in zip(last.captioners, self._captioners, strict=False):
            if any(old[key] != new[key] for key in ("captioner", "subset", "variant", "schema")):
                raise NeedsFullBuild
        changed = self._changed_shards(last)
        gone = last.shards.keys() - {shard.key for shard in self.shards}
        images = sum(shard.live for shard in changed) + sum(last.shards[key].size for key in gone)
        if images > _MOST_CHANGED * self._images:
            raise NeedsFullBuild
        today = (self._inputs, self._captioners, self._workspace.decisions.edits)
        if not changed and not gone and today == (last.inputs, last.captioners, last.edits):
            return last.quality
        return self._write(changed, last)

    def _changed_shards(self, last: LastBuild) -> list[Shard]:
        """The shards whose rows may differ from those in the file."""
        stamps = _file_stamps(self._workspace)
        changed = {
            shard.key
            for shard in self.shards
            if (record := last.shards.get(shard.key)) is None
            or record.files != stamps[shard.key]
            or (self._alone and not record.merged)
        }
        only_edited = (
            not changed
            and not self._project.unbuilt.exists()
            and (last.project, last.captioners) == (self._project_inputs, self._captioners)
        )
        suspects = [
            shard
            for shard in self.shards
            if shard.key not in changed
            and not (only_edited and last.shards[shard.key].exclusions == self._exclusions(shard))
        ]
        self._progress.detail(f"checking {len(suspects):,} shards")
        for shard, states in self._graph.survey(suspects).items():
            if states[self._graph.merge.name].version != last.shards[shard.key].inputs:
                changed.add(shard.key)
        return [shard for shard in self.shards if shard.key in changed]

    def _exclusions(self, shard: Shard) -> str:
        return fingerprint(sorted(self._workspace.decisions.excluded(shard)))

    def _write(self, shards: list[Shard], last: LastBuild | None) -> list[dict[str, Any]]:
        """Writes these shards into a copy of the last build's file, or else into a new one."""
        workspace, project = self._workspace, self._project
        old, live = last.shards if last else {}, {shard.key for shard in self.shards}
        keys = [*(shard.key for shard in shards), *(old.keys() - live)]
        read: list[ShardRecord] = []
        with _replacing_database(project.database) as draft:
            if last:
                shutil.copyfile(project.database, draft)
                _check_seal(project)  # again, as someone may have written to it meanwhile
            with duckdb.connect(str(draft), config=dict(_SETTINGS)) as database:
                hide_progress_bar(database)
                _limit_memory(database, self._images * len(self._captioners))
                writer = TableWriter(database, project, self._images, self._progress)
                write = writer.update if last else writer.build
                write(keys, self._rows(shards, read), self._captioners, workspace.decisions.edits)

                stamps = _file_stamps(workspace) if read else {}  # reading wrote merged files
                new = {each.shard: replace(each, files=stamps[each.shard]) for each in read}
                database.execute("delete from bookkeeping.shards; delete from bookkeeping.build")
                writer.insert(
                    "bookkeeping.shards",
                    [asdict(new.get(s.key) or old[s.key]) for s in self.shards],
                )
                build = {"settings": self._settings, "project": self._project_inputs}
                writer.insert("bookkeeping.build", [build])
                database.execute(f"comment on table quality is '{self._inputs}'")
                database.execute(f"comment on table final_captions is '{final_settings(project)}'")
                quality = database.table("quality").to_arrow_table().to_pylist()
                database.execute("checkpoint")  # `close` would not report a full disk
            # A log left by someone who wrote to the old file would be replayed onto the new one.
            _log_file(project).unlink(missing_ok=True)
        _write_seal(project, last.full_bytes if last else project.database.stat().st_size)
        return quality

    def _rows(self, shards: list[Shard], read: list[ShardRecord]) -> Iterator[ShardRows]:
        """Yields each shard's rows, and adds to `read` what they were made from."""
        if not self._workspace.files.local:
            self._graph.survey(shards)  # fetches an object store's footers side by side
        for number, shard in enumerate(shards, 1):
            if self._stop.is_set():
                raise InterruptedError
            self._progress.detail(f"shard {number:,} of {len(shards):,}")
            rows, inputs, merged = _read_shard(self._graph, shard, self._alone)
            read.append(
                ShardRecord(shard.key, shard.live, inputs, "", self._exclusions(shard), merged)
            )
            yield rows


def _read_shard(graph: Graph, shard: Shard, alone: bool) -> tuple[ShardRows, str, bool]:
    """A shard's rows, the hash of their inputs, and whether its merged file is current."""
    workspace, merge = graph.workspace, graph.merge

    def read() -> tuple[ShardRows, str, bool]:
        states = merge.states(shard)
        merged = states[merge.name].current
        if alone and not merged:
            with contextlib.suppress(PermissionError):  # the merge step reports that
                merge.update(shard)
                merged = True
        images = merge.image_rows(shard, states)
        if merged:
            captions = workspace.files.read_table(merged_file(shard.key))
        else:
            captions = merge.merged_rows(shard, states)
        return (images, captions), states[merge.name].version, merged

    for _ in range(3 + len(workspace.config.captioners)):  # as many files as it can find damaged
        with contextlib.suppress(DamagedFile):  # that one now counts as absent
            return read()
    return read()


def _file_stamps(workspace: Workspace) -> dict[str, str]:
    """By shard, a hash that differs when one of its files is added, removed or written to."""
    fs, root = open_url(workspace.files.url)
    found = defaultdict(list)
    for folder in ("shards/", *RESULTS):
        with contextlib.suppress(FileNotFoundError), as_os_errors(fs):
            for path, info in fs.find(f"{root}/{folder}", detail=True).items():
                stamp = [str(info[key]) for key in _FILE_STAMPS if key in info]
                found[shard_of(path)].append([path.removeprefix(root), *stamp])
    return defaultdict(str, {key: fingerprint(sorted(files)) for key, files in found.items()})


def _seal_file(project: Project) -> Path:
    """Holds the size and time with which the last build left the database."""
    return project.scratch / "tables.json"


def _log_file(project: Project) -> Path:
    return Path(f"{project.database}.wal")


def _database_stamp(project: Project) -> list[int]:
    status = project.database.stat()
    return [status.st_size, status.st_mtime_ns]


def _write_seal(project: Project, full_bytes: int) -> None:
    with replacing(_seal_file(project)) as draft:
        draft.write_text(json.dumps({"stamp": _database_stamp(project), "full_bytes": full_bytes}))


def _check_seal(project: Project) -> int:
    """Raises `NeedsFullBuild` if anyone else has written to the database.

    Returns its size after the last full build.
    """
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        seal = json.loads(_seal_file(project).read_text())
        if seal["stamp"] == _database_stamp(project) and not _log_file(project).exists():
            return seal["full_bytes"]
    raise NeedsFullBuild


@contextlib.contextmanager
def _replacing_database(path: Path) -> Iterator[Path]:
    """As `replacing`, but DuckDB takes a `?` in a path for a URL's query, and cannot log there."""
    with replacing(path) as draft:
        if "?" not in str(draft):
            yield draft
            return
        with tempfile.TemporaryDirectory() as folder:
            yield (elsewhere := Path(folder, draft.name))
            shutil.move(elsewhere, draft)


def _limit_memory(database: duckdb.DuckDBPyConnection, captions: int) -> None:
    """Gives DuckDB only what its threads and the project's size need, as a run may be at work."""
    threads, available = fit_threads(database, _MOST_THREADS)
    needed = max(max(2, threads) * THREAD_BYTES, captions * _CAPTION_BYTES)
    database.execute(f"set memory_limit = '{min(needed, available)}B'")
