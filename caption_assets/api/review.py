"""`Review`: finds, shows and corrects a project's images. The page of `review` calls only this.

An edit is in the store when its call returns, and in every later answer through the snapshot's
overlay. The tables get it from the next build, which a review leaves to its end, to a run or to the
next command: a build holds the lock that a run needs.
"""

import collections
import contextlib
import os
import secrets
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Generic, NamedTuple, Self, TypeVar

import numpy as np

from caption_assets.api.redo import add_captioner
from caption_assets.api.redo_process import RedoProcess
from caption_assets.api.review_image import read_image
from caption_assets.config import roles
from caption_assets.config.overrides import section_values
from caption_assets.config.schema import MAIN, Variant
from caption_assets.errors import Conflict, UsageError, describe
from caption_assets.project import Project
from caption_assets.review import condition, plans, selection
from caption_assets.review.cards import Pictures, read_cards
from caption_assets.review.embeddings import Embeddings
from caption_assets.review.snapshot import ALL_FLAGS, STATES, Row, Snapshot, short_ids
from caption_assets.review.types import (
    ReviewCard,
    ReviewChange,
    ReviewDraft,
    ReviewFilter,
    ReviewImage,
    ReviewPage,
    ReviewPreview,
    ReviewStatus,
)
from caption_assets.steps.progress import Progress
from caption_assets.steps.workspace import Workspace
from caption_assets.store.edits import Edit, edits_file, read_edits_file, save_edits
from caption_assets.store.fingerprints import fingerprint
from caption_assets.system.helper import HelperProcess
from caption_assets.system.locks import Lock
from caption_assets.tables.build import build_tables, editing, require_current_tables
from caption_assets.tables.query import edit_marker, final_settings_differ

T = TypeVar("T")
_EVERYTHING = ReviewFilter()
_MOST_CARDS, _EXAMPLES, _LABELS = 1000, 30, 50
_MOST_CHARS = 100_000  # of a caption
_KEPT_LISTINGS, _KEPT_PLANS = 8, 3


class _Listing(NamedTuple):
    view: ReviewFilter
    ids: np.ndarray  # `short_ids`, which outlast a build
    cosines: np.ndarray | None


class _Recent(Generic[T]):
    """Keeps the last few values, each under a name that no other server would give."""

    def __init__(self, count: int) -> None:
        self._values = collections.deque[tuple[str, T]](maxlen=count)

    def add(self, value: T) -> str:
        self._values.append((name := secrets.token_hex(8), value))
        return name

    def get(self, name: str | None) -> T | None:
        return dict(self._values.copy()).get(name or "")


class _Tables:
    """A snapshot, with what is read for it only on demand."""

    def __init__(self, project: Project) -> None:
        self.snapshot = Snapshot(project)
        self.pictures = Pictures(self.snapshot)
        self._embeddings: Embeddings | None = None
        self._indexing = threading.Lock()

    def cosines(self, vector: Callable[[Embeddings], np.ndarray]) -> np.ndarray:
        with self._indexing:
            self._embeddings = embeddings = self._embeddings or Embeddings(self.snapshot)
            try:
                return embeddings.cosines(vector(embeddings))
            except FileNotFoundError:  # `.scratch/` was emptied, or another review has moved on
                self._embeddings = embeddings = Embeddings(self.snapshot)
                return embeddings.cosines(vector(embeddings))


class Review:
    """Any thread may call it. Close it, or use it in a `with` block."""

    def __init__(self, folder: Path, progress: Progress) -> None:
        self._project = Project.open(folder)
        self._loaded: _Tables | None = None
        self._problem: str | None = None
        self._seen: object = None  # the stamps of the files at the last load
        self._loading, self._writing = threading.Lock(), threading.RLock()
        self._listings, self._plans = (
            _Recent[_Listing](_KEPT_LISTINGS),
            _Recent[plans.Plan](_KEPT_PLANS),
        )
        self._sql = HelperProcess(condition.__name__, "places_where")
        self._text_tower = HelperProcess("caption_assets.backends.embed_texts", "embed")
        self._redo: RedoProcess | None = None
        if self._may_build() and (workspace := Workspace(self._project)).shards():
            if self._project.database.exists():
                require_current_tables(workspace, progress)
            else:
                build_tables(workspace, progress)
        progress.begin("Reading the tables")
        self._refresh(wait=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stops a redo, and gives the tables the edits, unless a run is at work and will."""
        self._sql.close()
        self._text_tower.close()
        if self._redo:
            self._redo.stop()
        self._loaded = None
        if edit_marker(self._project).exists() and self._may_build():
            build_tables(Workspace(Project.open(self._project.folder)), Progress())

    def status(self) -> ReviewStatus:
        """Also takes in what a run, a new config or someone else's edits have changed."""
        self._refresh(wait=False)
        snapshot = self._current() if self._loaded else None
        config = (snapshot.project if snapshot else self._project).config
        state = snapshot.state if snapshot else np.empty(0)
        rules = {name: config.rules_of(name) or Variant() for name in config.variant_names}
        return ReviewStatus(
            project=fingerprint(os.fsencode(self._project.folder).hex()),
            title=", ".join(source.name for source in config.sources),
            tables=snapshot.name if snapshot else "",
            edits=snapshot.last_edit if snapshot else 0,
            running=self._run_is_at_work(),
            problem=self._problem,
            redo=self._redo.describe() if self._redo else None,
            counts={name: int(np.count_nonzero(state == n)) for n, name in enumerate(STATES)},
            variants={
                n: each.model_dump(include={"prefix", "suffix"}) for n, each in rules.items()
            },
            captioners=[
                {
                    "name": c.name,
                    "variant": c.competes_in,
                    "prompt": c.prompt,
                    "is_redo": bool(c.only),
                }
                for c in config.captioners
                if snapshot and c.name in snapshot.captions
            ],
            sources=[source.name for source in config.sources],
            flags=list(ALL_FLAGS),
            has_embeddings=bool(snapshot and snapshot.workspace.score_spec()),
        )

    def labels(self, containing: str = "") -> list[str]:
        """The first few, in order."""
        sql = "select distinct label from images where contains(lower(label), lower($text))"
        found = self._tables().snapshot.query(f"{sql} order by 1 limit {_LABELS}", text=containing)
        return found["label"].to_pylist()

    def find(
        self,
        view: ReviewFilter = _EVERYTHING,
        *,
        offset: int = 0,
        limit: int = 60,
        listing: str | None = None,
        around: str | None = None,
    ) -> ReviewPage:
        """A page of the images that meet a filter. With `around`, the page that has this id."""
        if offset < 0 or not 1 <= limit <= _MOST_CARDS:
            raise UsageError(f"offset must be at least 0, and limit from 1 to {_MOST_CARDS:,}.")
        found = self._listings.get(listing)
        if listing is None or found is None or found.view != view:
            snapshot, places, cosines = self._select(view)
            found = _Listing(
                view, snapshot.ids[places], None if cosines is None else cosines[places]
            )
            listing = self._listings.add(found)
        selection.check_filter(snapshot := self._current(), view)
        if around:
            with contextlib.suppress(UsageError):  # it is gone, so the list starts at `offset`
                for position in np.flatnonzero(found.ids == snapshot.ids[snapshot.place(around)]):
                    offset = int(position) // limit * limit
        page = slice(offset, offset + limit)
        here = (places := snapshot.places_of(found.ids[page])) >= 0
        cosines = None if found.cosines is None else found.cosines[page][here]
        cards = read_cards(snapshot, view, places[here], cosines)
        return ReviewPage(total=len(found.ids), offset=offset, listing=listing, cards=cards)

    def image(self, image_id: str, *, variant: str = MAIN) -> ReviewImage:
        selection.check_filter(snapshot := self._current(), ReviewFilter(variant=variant))
        return read_image(snapshot, snapshot.place(image_id), variant)

    def picture(self, image_id: str, *, side: int | None = None) -> bytes:
        """The JPEG that the models saw, or a copy whose longer side is at most `side`."""
        return self._tables().pictures.read(image_id, side)

    def draft(self, text: str, *, variant: str = MAIN) -> ReviewDraft:
        """Counts a text's tokens by the variant's tokenizer, and applies its rules."""
        selection.check_filter(snapshot := self._tables().snapshot, ReviewFilter(variant=variant))
        rules = snapshot.rules[variant]
        [(final, _)] = rules.apply([_checked(text)], [[]])
        whole = rules.wording.whole(rules.wording.body(text) or "")
        return ReviewDraft(
            tokens=rules.count_tokens(whole),
            limit=rules.token_limit,
            final=final,
            reworded=bool(text.strip()) and final != rules.wording.whole(text),
        )

    def save(
        self,
        image_id: str,
        *,
        caption: str | None = None,
        exclude: bool | None = None,
        variant: str = MAIN,
        based_on: str | None = None,
    ) -> ReviewChange:
        """Stores an edit. None leaves a value as it is, and a blank caption takes an edit back.

        Raises `Conflict` if the image's `version` is no longer `based_on`.
        """
        view = ReviewFilter(variant=variant)

        def change(snapshot: Snapshot) -> list[tuple[Row, Edit]]:
            selection.check_filter(snapshot, view)
            place = snapshot.place(image_id)
            image = snapshot.images(np.array([place]), f"{plans.IDENTITY}, status")[place]
            if image["image_id"] != image_id or image["status"] != "ok":
                raise UsageError("Only an image that could be read can be edited.")
            if based_on not in (None, snapshot.version(image, variant)):
                raise Conflict("This image was changed elsewhere meanwhile, so nothing was saved.")
            edits = {name: snapshot.edit(image, name).copy() for name in (variant, MAIN)}
            if caption is not None:
                rules, text = snapshot.rules[variant], _checked(caption).strip()
                if text and not (rules.wording.bare(text) and rules.apply([text], [[]])[0].caption):
                    raise UsageError(
                        f"The rules of the variant {variant} leave nothing of this text."
                    )
                edits[variant]["caption"] = rules.wording.bare(text) or None
            if exclude is not None:
                edits[MAIN]["exclude"] = exclude
            return [(image, edit) for edit in edits.values()]

        number, ids = self._store(change)
        return ReviewChange(images=len(ids), number=number, cards=self._cards(view, [image_id]))

    def undo(self, number: int) -> ReviewChange:
        """Takes a change back, but not for the images that have changed again since.

        Raises `Conflict` if that is all of them. Undoing an undo does the change again.
        """
        stored = read_edits_file(self._tables().snapshot.workspace.store, edits_file(number))
        if not stored or "replaced" not in stored:
            raise UsageError(f"No review has stored a change with the number {number}.")
        pairs = list(zip(stored["edits"], stored["replaced"], strict=True))

        def change(snapshot: Snapshot) -> list[tuple[Row, Edit]]:
            images, undone, moved_on = _by_id(snapshot, list(stored["shards"])), [], set()
            for made, before in pairs:
                image = images.get(made["image_id"])
                keys = [key for key in ("caption", "exclude") if made[key] != before[key]]
                now: Row = dict(snapshot.edit(made, made["variant"]))
                same_picture = image and image["content_hash"] == made["content_hash"]
                if image and same_picture and all(now[key] == made[key] for key in keys):
                    undone.append((image, made | now | {key: before[key] for key in keys}))
                else:
                    moved_on.add(made["image_id"])
            if not (undone := [each for each in undone if each[0]["image_id"] not in moved_on]):
                raise Conflict("That has been changed again since, so it was not undone.")
            return undone

        undo, ids = self._store(change)
        cards = self._cards(_EVERYTHING, ids) if len(stored["shards"]) == 1 else []
        left = len(stored["shards"]) - len(ids)
        return ReviewChange(images=len(ids), number=undo, left=left, cards=cards)

    def preview_replace(
        self,
        view: ReviewFilter,
        old: str,
        new: str,
        *,
        match_case: bool = False,
        whole_words: bool = True,
    ) -> ReviewPreview:
        """Of replacing a text in the final captions of a filter's images."""
        snapshot, places, _ = self._select(view)
        if snapshot.rules_differ:
            raise UsageError("The tables lack a change of captions.toml. Try again after the run.")
        texts = _checked(old), _checked(new)
        plan = plans.plan_replace(snapshot, view, places, *texts, match_case, whole_words)
        return self._preview(snapshot, plan)

    def preview_exclude(self, view: ReviewFilter, *, exclude: bool = True) -> ReviewPreview:
        """Of excluding a filter's images, or of taking their exclusion back."""
        snapshot, places, _ = self._select(view)
        return self._preview(snapshot, plans.plan_exclude(snapshot, view, places, exclude))

    def preview_redo(
        self, view: ReviewFilter, prompt: str, *, captioner: str | None = None
    ) -> ReviewPreview:
        """Of captioning a filter's images again, with a captioner's settings and another prompt."""
        snapshot, places, _ = self._select(view)
        section_values("captioners", {"prompt": _checked(prompt)})
        return self._preview(snapshot, plans.plan_redo(snapshot, view, places, prompt, captioner))

    def apply(self, plan: str) -> ReviewChange:
        """Does what a preview showed. Raises `Conflict`, and does nothing, if it no longer holds.

        A redo goes on in the background, and `status` tells of it.
        """
        if (planned := self._plans.get(plan)) is None:
            raise Conflict("That preview has expired. Look at a new one.")
        if not planned.images:
            return ReviewChange(images=0)
        if planned.redo:
            return self._start_redo(planned, *planned.redo)

        def change(snapshot: Snapshot) -> list[tuple[Row, Edit]]:
            ids, variant = [image["image_id"] for image in planned.images], planned.view.variant
            selection.check_filter(snapshot, planned.view)
            images = _by_id(snapshot, ids)
            stale = {
                id
                for id, version in zip(ids, planned.versions, strict=True)
                if id not in images or snapshot.version(images[id], variant) != version
            }
            if planned.replaces:  # a run may have chosen another caption
                finals = snapshot.final_rows(variant, places := _places(snapshot, ids))
                now = (finals.get(place, {}).get("caption") for place in places.tolist())
                texts = zip(ids, planned.replaces, now, strict=True)
                stale |= {id for id, then, text in texts if text != then}
            if stale:
                raise Conflict(
                    f"Since the preview, {len(stale):,} of these images have changed. Nothing was "
                    "saved. Look at a new preview."
                )
            # An exclusion shares its record with the caption of `main`, which may have changed.
            key = "caption" if planned.replaces else "exclude"
            return [
                (images[id], snapshot.edit(images[id], edit["variant"]) | {key: edit[key]})  # type: ignore[misc, literal-required]
                for id, edit in zip(ids, planned.edits, strict=True)
            ]

        number, ids = self._store(change)
        return ReviewChange(images=len(ids), number=number)

    def _start_redo(self, plan: plans.Plan, captioner: str, prompt: str) -> ReviewChange:
        with self._loading:  # so that the new config starts no build before the redo does
            if self._redo and self._redo.running:
                raise UsageError("A redo is still running. Start the next when it is done.")
            project = Project.open(self._project.folder)
            [base] = roles.named(project.config, [captioner])
            images = {image["image_id"]: image["content_hash"] for image in plan.images}
            given = vars(plan.view).items()
            keys = [
                f"{k} = {v!r}" for k, v in given if v != getattr(_EVERYTHING, k) and k != "sort"
            ]
            where = f"review had {', '.join(keys) or 'no filter'}"
            project = add_captioner(
                project, base, {"prompt": prompt}, images, where, Progress().note
            )
            name = project.config.captioners[-1].name
            self._redo = RedoProcess(project, name)
            plan.images = []  # a second click must not add a second captioner
        return ReviewChange(images=len(images), captioner=name)

    def _preview(self, snapshot: Snapshot, plan: plans.Plan) -> ReviewPreview:
        cards = self._cards(plan.view, [image["image_id"] for image in plan.images[:_EXAMPLES]])
        after: dict[str, str | None] = {}
        if plan.replaces:
            edits = plan.edits[:_EXAMPLES]
            texts = [edit["caption"] or "" for edit in edits]
            finals = snapshot.rules[plan.view.variant].apply(texts, [[] for _ in texts])
            after = {e["image_id"]: final.caption for e, final in zip(edits, finals, strict=True)}
        return ReviewPreview(
            plan=self._plans.add(plan),
            images=len(plan.images),
            examples=[(card, after.get(card.image_id)) for card in cards],
            notes=plan.notes,
        )

    def _cards(self, view: ReviewFilter, ids: Sequence[str]) -> list[ReviewCard]:
        places = _places(snapshot := self._tables().snapshot, ids)
        return read_cards(snapshot, view, places[places >= 0])

    def _store(
        self, change: Callable[[Snapshot], list[tuple[Row, Edit]]]
    ) -> tuple[int | None, list[str]]:
        """Stores what `change` makes of the latest edits. Returns its number, and the ids."""
        with self._writing:
            while True:
                snapshot = self._current()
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
                    with editing(self._project, Progress()):
                        save_edits(store, name, edits, shards, resize, replaced)
                except FileExistsError:  # someone else was first, so theirs is looked at
                    continue
                snapshot.add(edits)
                return snapshot.last_edit, list(shards)

    def _select(self, view: ReviewFilter) -> tuple[Snapshot, np.ndarray, np.ndarray | None]:
        """The places of a filter's images in its order, and by place any cosines."""
        while True:
            tables = self._tables()
            selection.check_filter(snapshot := tables.snapshot, view)
            self._current()
            mask = selection.matching(snapshot, view)
            if not view.where.strip():
                break
            if (places := self._places_where(snapshot, view)) is not None:
                mask &= selection.as_mask(snapshot, places)
                break
            self._refresh(wait=True)
            if self._loaded is tables:
                raise UsageError(self._problem or "The tables are being replaced. Try again.")
        cosines = None
        if view.like:
            place = snapshot.place(view.like)
            cosines = tables.cosines(lambda embeddings: embeddings.of(place))
        elif text := view.meaning.strip():
            cosines = tables.cosines(lambda _: self._embed(snapshot.workspace, _checked(text)))
        return snapshot, selection.ordered(snapshot, view, mask, cosines), cosines

    def _places_where(self, snapshot: Snapshot, view: ReviewFilter) -> np.ndarray | None:
        asked = condition.Condition(
            _checked(view.where),
            view.variant,
            view.captioner,
            snapshot.project.database,
            snapshot.stamp,
            snapshot.overlay._asdict(),
        )
        try:
            return self._sql.call(asked, seconds=condition.SECONDS, memory=condition.MEMORY)
        except TimeoutError:
            raise BadCondition(
                f"The condition was stopped after {condition.SECONDS} s. Simplify it, or use "
                "`caption-assets sql`."
            ) from None
        except MemoryError:
            raise BadCondition(condition.too_much_memory()) from None
        except (UsageError, ChildProcessError) as error:
            raise BadCondition(str(error)) from None

    def _embed(self, workspace: Workspace, text: str) -> np.ndarray:
        assert workspace.scorer  # as there are embeddings
        model = workspace.model(workspace.scorer).fetch(workspace.pin(workspace.scorer).version)
        try:
            return self._text_tower.call(model, [text])[0]
        except ChildProcessError as error:
            raise ChildProcessError(f"Cannot embed the text: {error}") from None

    def _tables(self) -> _Tables:
        if loaded := self._loaded:
            return loaded
        raise UsageError(self._problem or "This review is closed.")

    def _current(self) -> Snapshot:
        """With the edits that others have stored. It waits for no save, which follows them too."""
        snapshot = self._tables().snapshot
        if self._writing.acquire(blocking=False):
            try:
                snapshot.follow()
            finally:
                self._writing.release()
        return snapshot

    def _refresh(self, wait: bool) -> None:
        """Loads the tables anew if they or the config have changed. Calls go on meanwhile."""
        if not self._loading.acquire(blocking=wait):
            return
        try:
            if (stamps := self._stamps()) == self._seen:
                return
            self._seen, project = stamps, Project.open(self._project.folder)
            if differ := final_settings_differ(project):
                if self._may_build():
                    build_tables(Workspace(project), Progress())
                    self._seen, differ = self._stamps(), False
                elif self._loaded and self._loaded.snapshot.stamp == stamps[0]:
                    self._seen = None  # the old config goes with the old tables, until the build
                    return
            if self._loaded:  # memory peaks while there are two
                self._sql.close_if_idle()
                self._loaded.snapshot.free_buffers()
            loaded = _Tables(project)
            loaded.snapshot.rules_differ = differ
            with self._writing:
                loaded.snapshot.follow()
                self._project, self._loaded, self._problem = project, loaded, None
        except (UsageError, OSError) as error:
            self._problem = str(error) if isinstance(error, UsageError) else describe(error)
            if isinstance(error, OSError):  # a store that is out of reach may come back
                self._seen = None
        finally:
            self._loading.release()

    def _stamps(self) -> list[tuple[int, ...]]:
        return [
            condition.file_stamp(f) for f in (self._project.database, self._project.config_file)
        ]

    def _run_is_at_work(self) -> bool:
        if self._redo and self._redo.running:
            return True
        if not self._project.unbuilt.exists():  # first, as trying the lock may hold up a run
            return False
        with contextlib.suppress(OSError), Lock(self._project.run_lock) as lock:
            return not lock.take()
        return False

    def _may_build(self) -> bool:
        return os.access(self._project.folder, os.W_OK) and not self._run_is_at_work()


class BadCondition(UsageError):
    """A filter's SQL is wrong or too costly."""


def _places(snapshot: Snapshot, ids: Sequence[str]) -> np.ndarray:
    return snapshot.places_of(short_ids(ids))


def _by_id(snapshot: Snapshot, ids: Sequence[str]) -> dict[str, Row]:
    rows = snapshot.images(_places(snapshot, ids), plans.IDENTITY).values()
    return {row["image_id"]: row for row in rows}


def _checked(text: str) -> str:
    if not isinstance(text, str):
        raise UsageError(f"Give a str, not {text!r}.")
    if len(text) > _MOST_CHARS:
        raise UsageError(f"The text has {len(text):,} characters. Keep to {_MOST_CHARS:,}.")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UsageError("The text is not valid Unicode. Remove its lone surrogates.") from None
    return text
