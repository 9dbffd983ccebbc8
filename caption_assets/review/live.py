"""Keeps a snapshot of the newest tables and edits, and stores edits on top of it.

An edit is in the store when its call returns, and in every later answer through the snapshot's
overlay. The tables get it from the next build, which a review leaves to its end, to a run or to the
next command.
"""

import contextlib
import os
import threading
from collections.abc import Callable
from pathlib import Path

from caption_assets.errors import UsageError, describe
from caption_assets.project import Project
from caption_assets.review.condition import file_stamp
from caption_assets.review.embeddings import Embeddings
from caption_assets.review.pictures import Pictures
from caption_assets.review.snapshot import Row, Snapshot
from caption_assets.steps.progress import Progress
from caption_assets.steps.workspace import Workspace
from caption_assets.store.edits import Edit, edits_file, save_edits
from caption_assets.system.locks import Lock
from caption_assets.tables.build import build_tables, editing, require_current_tables
from caption_assets.tables.query import final_settings_differ, left_unbuilt, watch_marker

Change = Callable[[Snapshot], list[tuple[Row, Edit]]]


class Tables:
    """A snapshot, with what is read for it only on demand."""

    def __init__(self, project: Project) -> None:
        self.snapshot = Snapshot(project)
        self.pictures = Pictures(self.snapshot)
        self.embeddings = Embeddings(self.snapshot)


class LiveTables:
    """Any thread may call it."""

    def __init__(
        self,
        folder: Path,
        progress: Progress,
        make_room: Callable[[], None],
        is_redoing: Callable[[], bool],
    ) -> None:
        """`make_room` is called before there are two snapshots, which is when memory peaks."""
        self.project = Project.open(folder)
        self.loaded: Tables | None = None
        self.problem: str | None = None  # why the tables are missing or old
        self.writing = threading.RLock()  # while it is held, the snapshot and its edits stay
        self._make_room, self._is_redoing = make_room, is_redoing
        self._seen: object = None  # the stamps of the files at the last load
        self._loading = threading.Lock()
        if self._may_build() and (workspace := Workspace(self.project)).shards():
            if self.project.database.exists():
                require_current_tables(workspace, progress)
            else:
                build_tables(workspace, progress)
        progress.begin("Reading the tables")
        self.refresh(wait=True)

    def close(self) -> None:
        """Gives the tables the edits, unless a run is at work and will."""
        self.loaded = None
        if left_unbuilt(self.project) and self._may_build():
            build_tables(Workspace(Project.open(self.project.folder)), Progress())

    def tables(self) -> Tables:
        if loaded := self.loaded:
            return loaded
        raise UsageError(self.problem or "This review is closed.")

    def current(self) -> Snapshot:
        """With the edits that others have stored. It waits for no save, which follows them too."""
        snapshot = self.tables().snapshot
        if self.writing.acquire(blocking=False):
            try:
                snapshot.follow()
            finally:
                self.writing.release()
        return snapshot

    def store(self, change: Change) -> tuple[int | None, list[str]]:
        """Stores what `change` makes of the latest edits. Returns its number, and the ids."""
        with self.writing:
            while True:
                snapshot = self.current()
                changed = [
                    (image, edit, before)
                    for image, edit in change(snapshot)
                    if edit != (before := snapshot.edit(image, edit["variant"]))
                ]
                if not changed:
                    return None, []
                images, edits, replaced = map(list, zip(*changed, strict=True))
                shards = {image["image_id"]: image["shard"] for image in images}
                store, resize = snapshot.workspace.store, snapshot.workspace.resize
                name = edits_file(snapshot.last_edit + 1)
                try:
                    with editing(self.project, Progress()):
                        save_edits(store, name, edits, shards, resize, replaced)
                except FileExistsError:  # someone else was first, so theirs is looked at
                    continue
                snapshot.add(edits)
                return snapshot.last_edit, list(shards)

    def refresh(self, wait: bool) -> None:
        """Loads the tables anew if they or the config have changed. Calls go on meanwhile."""
        if not self._loading.acquire(blocking=wait):
            return
        try:
            if self._stamps() != self._seen:
                self._load()
        except Exception as error:  # whatever it is, the page must not pass for up to date
            self.problem = str(error) if isinstance(error, UsageError) else describe(error)
            if isinstance(error, OSError):  # a store that is out of reach may come back
                self._seen = None
        finally:
            self._loading.release()

    def watch_run(self) -> bool:
        """Whether a run is at work. If so, it is asked to refresh the tables often."""
        if running := self._run_is_at_work():
            with contextlib.suppress(OSError):
                watch_marker(self.project).touch()
        return running

    def _load(self) -> None:
        self._seen = stamps = self._stamps()
        project = Project.open(self.project.folder)
        if differ := final_settings_differ(project):
            if self._may_build():  # whoever has changed the rules may start a run next
                build_tables(Workspace(project), Progress(), beside_runs=True)
                self._seen, differ = [file_stamp(project.database), stamps[1]], False
            elif self.loaded and self.loaded.snapshot.stamp == stamps[0]:
                self._seen = None  # the old config goes with the old tables, until the build
                return
        if self.loaded:
            self._make_room()
            self.loaded.snapshot.free_buffers()
        loaded = Tables(project)
        loaded.snapshot.rules_differ = differ
        with self.writing:
            loaded.snapshot.follow()
            self.project, self.loaded, self.problem = project, loaded, None

    def _stamps(self) -> list[tuple[int, ...]]:
        return [file_stamp(file) for file in (self.project.database, self.project.config_file)]

    def _run_is_at_work(self) -> bool:
        if self._is_redoing():  # its run takes seconds to get as far as the lock
            return True
        if not self.project.unbuilt.exists():  # first, as trying the lock may hold up a run
            return False
        with contextlib.suppress(OSError), Lock(self.project.run_lock) as lock:
            return not lock.take()
        return False

    def _may_build(self) -> bool:
        return os.access(self.project.folder, os.W_OK) and not self._run_is_at_work()
