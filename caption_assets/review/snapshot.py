"""One build of the tables, with arrays to filter by and an overlay of the edits made since.

An image's `place` is its row id in `images`, and indexes every array. Texts stay in the file, and
are fetched by row id for the few images that a page shows.
"""

import contextlib
import functools
import re
import secrets
import threading
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, get_args

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from caption_assets.config.schema import CLIPPED, FLAGS, MAIN, PRUNED_AWAY
from caption_assets.errors import UsageError
from caption_assets.project import Project
from caption_assets.review.condition import file_stamp
from caption_assets.review.types import State
from caption_assets.sql import read_sql
from caption_assets.steps.workspace import Workspace
from caption_assets.store.edits import Edit, edits_file, next_edits_number, no_edit, read_edits_file
from caption_assets.store.filtered import dropped_ids
from caption_assets.store.fingerprints import fingerprint
from caption_assets.system.heap import trim_heap
from caption_assets.tables.final import Chooser
from caption_assets.tables.query import connect, fit_threads
from caption_assets.tables.variants import variant_rules

Row = dict[str, Any]
STATES: tuple[State, ...] = get_args(State)
ALL_FLAGS = (*FLAGS, CLIPPED, PRUNED_AWAY, "failed")  # bit n of an image's flags is the nth
# DuckDB's buffers mostly repeat what the system's page cache holds, so it gets few.
_MOST_THREADS, _THREAD_BYTES, _IMAGE_BYTES = 4, 64_000_000, 64
_OVERLAY_BATCH = 5000  # images, each with all its texts in memory
_ID = re.compile("[0-9a-f]{32}")


@dataclass
class Texts:
    """By place, one captioner's captions or one variant's final ones."""

    table: str
    row: np.ndarray  # its row id in the table, or -1
    exists: np.ndarray
    score: np.ndarray  # NaN for none
    flags: np.ndarray


class Overlay(NamedTuple):
    """The rows that replace the tables' own, for the images whose edits the tables lack."""

    images: pa.Table  # place, image_id and skipped
    finals: pa.Table
    edits: pa.Table


def short_ids(ids: Iterable[str]) -> np.ndarray:
    """An id is a hash, so its first 64 bits tell the images of any project apart."""
    return np.frombuffer(bytes.fromhex("".join(id[:16] for id in ids)), ">u8").astype(np.uint64)


class Snapshot:
    """Any thread may read it. Only one at a time may call `follow` or `add`."""

    def __init__(self, project: Project) -> None:
        self.project, self.workspace = project, Workspace(project, read_only=True)
        self.rules = {each.name: each for each in variant_rules(project)}
        while True:  # a build may swap the file at any moment
            self.stamp, self._database = file_stamp(project.database), connect(project)
            if self.stamp == file_stamp(project.database):
                break
        threads, _ = fit_threads(self._database, _MOST_THREADS)
        memory = max(2, threads) * _THREAD_BYTES
        memory += len(self._database.table("images")) * _IMAGE_BYTES
        self._memory_limit = f"set memory_limit = '{memory}B'"
        self._database.execute(self._memory_limit)
        spill = project.scratch / f"review-spill-{secrets.token_hex(4)}"  # DuckDB's files clash
        self._database.execute("set temp_directory = ?", [str(spill)])
        self.name = fingerprint([self.stamp, project.config.model_dump_json()])
        self.rules_differ = False  # whether the tables' final captions are of an older config
        self._choosing, self._opening = threading.Lock(), threading.Lock()
        self._cursors: set[duckdb.DuckDBPyConnection] = set()
        self.word_gaps: dict[str, np.ndarray] = {}  # by variant, once someone has sorted by them
        try:
            self._index()
            self._read_edits()
        except (duckdb.CatalogException, duckdb.BinderException) as error:
            raise UsageError(f"{error}\nRebuild the tables with `caption-assets run`.") from None

    @contextlib.contextmanager
    def cursor(self) -> Iterator[duckdb.DuckDBPyConnection]:
        with self._opening:
            self._cursors.add(cursor := self._database.cursor())
        try:
            with cursor:
                yield cursor.execute("use captions")
        finally:
            self._cursors.remove(cursor)

    def free_buffers(self) -> None:
        """Makes room, as for the next snapshot. DuckDB keeps its own if a query is running."""
        with self._opening:
            if not self._cursors:
                with contextlib.suppress(duckdb.OutOfMemoryException):  # once it has evicted all
                    self._database.execute("set memory_limit = '1MB'")
                self._database.execute(self._memory_limit)
        pa.default_memory_pool().release_unused()
        trim_heap()

    def query(self, sql: str, **parameters: object) -> pa.Table:
        with self.cursor() as cursor:
            return cursor.sql(sql, params=parameters).to_arrow_table()

    def fetch(self, table: str, rows: np.ndarray, columns: str = "*") -> pa.Table:
        """These rows of one of the tables, in any order, each with its `row`."""
        with self.cursor() as cursor:
            cursor.register("wanted", pa.table({"row": rows[rows >= 0].astype(np.int64)}))
            sql = read_sql("review/rows").format(table=table, columns=columns)
            return cursor.sql(sql).to_arrow_table()

    def places_of(self, ids: np.ndarray) -> np.ndarray:
        """Of `short_ids`. One that no image has gets -1."""
        if not len(self._by_id):
            return np.full(len(ids), -1)
        at = np.minimum(np.searchsorted(self._sorted_ids, ids), len(self._by_id) - 1)
        return np.where(self._sorted_ids[at] == ids, self._by_id[at], -1)

    def place(self, image_id: str) -> int:
        if _ID.fullmatch(image_id) and (place := self.places_of(short_ids([image_id]))[0]) >= 0:
            return int(place)
        raise UsageError(f"No image has the id {image_id[:80]!r}. A scan may have found it gone.")

    def images(self, places: np.ndarray, columns: str = "*") -> dict[int, Row]:
        return {row.pop("row"): row for row in self.fetch("images", places, columns).to_pylist()}

    def final_rows(self, variant: str, places: np.ndarray) -> dict[int, Row]:
        """By place, with the overlay. An image that has no final caption is left out."""
        overlay, texts = self.overlay, self.finals[variant]
        stored = places[~np.isin(places, overlay.images["place"].to_numpy())]
        new = overlay.finals.filter(
            (pc.field("variant") == variant) & pc.field("place").isin(pa.array(places, pa.int64()))
        )
        found = self.text_rows([texts], stored, "caption, chosen_from, raw_caption, score, flags")
        return found | {row["place"]: row for row in new.to_pylist()}

    def text_rows(
        self, choices: Sequence[Texts], places: np.ndarray, columns: str
    ) -> dict[int, Row]:
        """By place, its row in the first of these that has one. They are of one table."""
        rows = np.full(len(places), -1)
        for texts in choices:
            rows = np.where(rows >= 0, rows, texts.row[places])
        if not (rows >= 0).any():
            return {}
        place = dict(zip(rows.tolist(), places.tolist(), strict=True))
        fetched = self.fetch(choices[0].table, rows, columns).to_pylist()
        return {place[row["row"]]: row for row in fetched}

    def captions_of(self, places: np.ndarray) -> pa.Table:
        rows = [texts.row[places] for texts in self.captions.values()]
        return self.fetch("captions", np.concatenate([np.empty(0, int), *rows]))

    def edit(self, image: Row, variant: str) -> Edit:
        key = (image["image_id"], image["content_hash"], variant)
        return self._edits.get(key) or no_edit(*key)

    def version(self, image: Row, variant: str) -> str:
        """Differs when the picture, its correction in this variant or its exclusion does."""
        edited = self.edit(image, variant)["caption"], self.edit(image, MAIN)["exclude"]
        return fingerprint([image["content_hash"], *edited])

    def follow(self) -> None:
        """Takes in the edits that others have stored. It lists nothing: numbers leave no gap."""
        while stored := read_edits_file(self.workspace.store, edits_file(self.last_edit + 1)):
            self.add(stored["edits"])

    def add(self, edits: list[Edit]) -> None:
        """Takes in the edits of the file after `last_edit`."""
        for edit in edits:
            self._edits[edit["image_id"], edit["content_hash"], edit["variant"]] = edit
        self._overlay({edit["image_id"] for edit in edits})
        self.last_edit += 1

    def offers(self, place: int, variant: str) -> dict[str, tuple[str, str]]:
        """By its writer, each text of an image as a final caption, and as it was written."""
        image = self.fetch("images", places := np.array([place]))
        with self._chooser_for(image, self.captions_of(places), [None], []) as (database, chooser):
            chooser.run("offers", variant)
            return {writer: (caption, raw) for writer, caption, raw in database.fetchall()}

    def _index(self) -> None:
        self._database.execute(read_sql("review/flag_bits"))
        images = self.query(read_sql("review/images"), states=STATES, flags=ALL_FLAGS)
        self.by_name: np.ndarray = images["place"].to_numpy()
        self.size = int(self.by_name.max(initial=-1)) + 1  # an update leaves gaps
        self.ids = self._spread(images, "id", 0, np.uint64)
        self.state = self._spread(images, "state", -1, np.int8)
        self.source_flags = self._spread(images, "flags", 0, np.uint16)
        self._by_id = self.by_name[np.argsort(self.ids[self.by_name])]
        self._sorted_ids = self.ids[self._by_id]

        originals = self._spread(images, "duplicate_of", 0, np.uint64)
        del images
        self.group = np.full(self.size, -1, np.int32)  # the place of the one that is kept
        self.group[originals > 0] = self.places_of(originals[originals > 0])
        kept = self.group[self.group >= 0]
        self.group[kept] = kept

        self.captioners = self.query("from captioners order by rank")
        self.captions = {
            name: self._texts("captions", read_sql("review/captions"), name)
            for name in self.captioners["captioner"].to_pylist()
        }
        self.finals, self.edited = dict[str, Texts](), dict[str, np.ndarray]()
        for name in self.rules:
            table = "final_captions" if name == MAIN else "bookkeeping.other_variants"
            variant = "'main'" if name == MAIN else "variant"
            sql = read_sql("review/finals").format(table=table, variant=variant)
            self.finals[name] = self._texts(table, sql, name)
            self.edited[name] = np.zeros(self.size, bool)
            self.edited[name][self.query(read_sql("review/edited"), name=name)["place"]] = True

    def _spread(self, rows: pa.Table, column: str, missing: float, dtype: type) -> np.ndarray:
        values: np.ndarray = np.full(self.size, missing, dtype)
        values[rows["place"].to_numpy()] = rows[column].to_numpy()
        return values

    def _texts(self, table: str, sql: str, name: str) -> Texts:
        rows = self.query(sql, name=name, flags=ALL_FLAGS)
        row = self._spread(rows, "row", -1, np.int32)
        score = self._spread(rows, "score", np.nan, np.float32)
        return Texts(table, row, row >= 0, score, self._spread(rows, "flags", 0, np.uint16))

    def _read_edits(self) -> None:
        def by_picture(edits: Iterable[Edit]) -> dict[tuple[str, str, str], Edit]:
            return {(e["image_id"], e["content_hash"], e["variant"]): e for e in edits}

        self.last_edit = next_edits_number(self.workspace.store) - 1  # first, so none is missed
        self._edits = by_picture(self.workspace.decisions.edits)
        built = by_picture(self.query("from edits").to_pylist())
        empty = "select 0::bigint as place, {} from {} limit 0".format
        self.overlay = Overlay(
            self.query(empty("image_id, skipped", "images")),
            self.query(empty("*", "final_variants")),
            self.query(empty("*", "edits")),
        )
        keys = built.keys() | self._edits.keys()
        self._overlay({key[0] for key in keys if built.get(key) != self._edits.get(key)})

    def _overlay(self, ids: Collection[str]) -> None:
        """Works out these images' rows anew, by the SQL that builds the tables."""
        places = np.sort(self.places_of(short_ids(ids)))
        for start in range(0, len(places), _OVERLAY_BATCH):
            self._overlay_batch(places[start : start + _OVERLAY_BATCH])
        if len(places) > _OVERLAY_BATCH:
            self.free_buffers()

    def _overlay_batch(self, places: np.ndarray) -> None:
        images = self.fetch("images", places).filter(pc.field("status") == "ok")
        if not len(images):
            return
        places = images["row"].to_numpy()
        rows = images.select(["row", "image_id", "content_hash", "shard"]).to_pylist()
        dropped = functools.cache(self._dropped)
        for row in rows:
            row["place"] = row["row"]
            row["skipped"] = "filter" if row["image_id"] in dropped(row["shard"]) else None
            if self.edit(row, MAIN)["exclude"]:
                row["skipped"] = "excluded"
        edits = [
            {**edit, "place": row["place"]}
            for row in rows
            for name in self.rules
            if (edit := self.edit(row, name))["caption"] or edit["exclude"]
        ]
        skipped = [row["skipped"] for row in rows]
        with self._chooser_for(images, self.captions_of(places), skipped, edits) as (db, chooser):
            db.execute("delete from finals")
            chooser.insert("finals", list(self.rules))
            joined = "select row as place, finals.* from finals join images using (image_id)"
            finals = db.sql(joined).to_arrow_table()

        old, others = self.overlay, ~pc.field("place").isin(images["row"].combine_chunks())
        new = Overlay(
            pa.Table.from_pylist(rows, old.images.schema),
            finals,
            pa.Table.from_pylist(edits, old.edits.schema),
        )
        joined_up = (pa.concat_tables([a.filter(others), b]) for a, b in zip(old, new, strict=True))
        self.overlay = Overlay(*(table.combine_chunks() for table in joined_up))

        self.state[places] = [STATES.index(each or "ok") for each in skipped]
        for name, texts in self.finals.items():
            self.edited[name][places] = [bool(self.edit(row, name)["caption"]) for row in rows]
            texts.exists[places], texts.score[places], texts.flags[places] = False, np.nan, 0
            own = finals.filter(pc.field("variant") == name)
            texts.exists[at := own["place"].to_numpy()] = True
            texts.score[at] = own["score"].to_numpy()
            texts.flags[at] = [flag_bits(each) for each in own["flags"].to_pylist()]

    def _dropped(self, shard: str) -> frozenset[str]:
        filters = self.workspace.conditions.exist
        return dropped_ids(self.workspace.files, shard) if filters else frozenset()

    @contextlib.contextmanager
    def _chooser_for(
        self, images: pa.Table, captions: pa.Table, skipped: list[str | None], edits: list[Row]
    ) -> Iterator[tuple[duckdb.DuckDBPyConnection, Chooser]]:
        """A database of just these rows."""
        images = images.drop_columns("skipped").append_column(
            "skipped", pa.array(skipped, "string")
        )
        with self._choosing:
            database, chooser = self._chooser
            database.register("images", images)
            database.register("captions", captions)
            database.register("edits", pa.Table.from_pylist(edits, self.overlay.edits.schema))
            yield database, chooser

    @functools.cached_property
    def _chooser(self) -> tuple[duckdb.DuckDBPyConnection, Chooser]:
        database = duckdb.connect(config={"threads": 1})
        database.from_arrow(self.captioners).create("captioners")
        database.from_arrow(self.overlay.finals.drop_columns("place")[:0]).create("finals")
        return database, Chooser(database, self.project)


def flag_bits(flags: Iterable[str]) -> int:
    return sum(1 << ALL_FLAGS.index(flag) for flag in set(flags))
