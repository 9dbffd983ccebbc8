"""Turns a filter into a list of images, and pages through it.

SQL and SigLIP's text tower each run in a helper process, so the server needs no torch.
"""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from caption_assets.errors import UsageError
from caption_assets.review import condition, selection
from caption_assets.review.cards import read_cards
from caption_assets.review.condition import BadCondition
from caption_assets.review.live import LiveTables, Tables
from caption_assets.review.recent import Recent
from caption_assets.review.snapshot import Snapshot
from caption_assets.review.types import ReviewFilter, ReviewPage
from caption_assets.steps.workspace import Workspace
from caption_assets.system.helper import HelperProcess

_MOST_CARDS = 1000
_MANY_EDITS = 20_000  # each takes about 7 kB while it is stored or undone
_LISTED_IMAGES = 8_000_000  # in all lists that are kept, at 8 bytes each


class Selected(NamedTuple):
    snapshot: Snapshot
    places: np.ndarray  # in the filter's order
    cosines: np.ndarray | None  # by place


class _Listing(NamedTuple):
    view: ReviewFilter
    ids: np.ndarray  # `short_ids`, which outlast a build
    cosines: np.ndarray | None


class Finder:
    def __init__(self) -> None:
        self._listings = Recent[_Listing](_LISTED_IMAGES)
        self._sql = HelperProcess(condition.__name__, "places_where")
        self._text_tower = HelperProcess("caption_assets.backends.embed_texts", "embed")

    def make_room(self) -> None:
        self._sql.close_if_idle()

    def make_room_for(self, edits: int) -> None:
        if edits > _MANY_EDITS:  # only then, as the text tower takes seconds to come back
            self._sql.close_if_idle()
            self._text_tower.close_if_idle()

    def close(self) -> None:
        self._sql.close()
        self._text_tower.close()

    def page(
        self,
        live: LiveTables,
        view: ReviewFilter,
        offset: int,
        limit: int,
        listing: str | None,
        around: str | None,
    ) -> ReviewPage:
        if offset < 0 or not 1 <= limit <= _MOST_CARDS:
            raise UsageError(f"offset must be at least 0, and limit from 1 to {_MOST_CARDS:,}.")
        found = self._listings.get(listing)
        if listing is None or found is None or found.view != view:
            snapshot, places, cosines = self.select(live, view)
            cosines = None if cosines is None else cosines[places]
            found = _Listing(view, snapshot.ids[places], cosines)
            listing = self._listings.add(found, len(places))
        selection.check_filter(snapshot := live.current(), view)
        if around:
            with contextlib.suppress(UsageError):  # it is gone, so the list starts at `offset`
                for position in np.flatnonzero(found.ids == snapshot.ids[snapshot.place(around)]):
                    offset = int(position) // limit * limit
        page = slice(offset, offset + limit)
        here = (places := snapshot.places_of(found.ids[page])) >= 0
        cosines = None if found.cosines is None else found.cosines[page][here]
        cards = read_cards(snapshot, view, places[here], cosines)
        return ReviewPage(total=len(found.ids), offset=offset, listing=listing, cards=cards)

    def select(self, live: LiveTables, view: ReviewFilter) -> Selected:
        while True:
            tables = live.tables()
            selection.check_filter(snapshot := tables.snapshot, view)
            live.current()
            mask = selection.matching(snapshot, view)
            if not view.where.strip():
                break
            if (places := self._places_where(snapshot, view)) is not None:
                mask &= selection.as_mask(snapshot, places)
                break
            live.refresh(wait=True)
            if live.loaded is tables:
                raise UsageError(live.problem or "The tables are being replaced. Try again.")
        cosines = None
        if view.like:
            cosines = tables.embeddings.cosines(tables.embeddings.of(snapshot.place(view.like)))
        elif text := view.meaning.strip():
            cosines = tables.embeddings.cosines(self.embed(tables, text))
        return Selected(snapshot, selection.ordered(snapshot, view, mask, cosines), cosines)

    def embed(self, tables: Tables, text: str) -> np.ndarray:
        """Also makes the embeddings ready, as the first time both take seconds."""
        tables.embeddings.require_any()
        with ThreadPoolExecutor(1) as pool:
            vector = pool.submit(self._embed, tables.snapshot.workspace, text)
            tables.embeddings.prepare()
            return vector.result()

    def _embed(self, workspace: Workspace, text: str) -> np.ndarray:
        assert workspace.scorer  # as there are embeddings
        model = workspace.model(workspace.scorer).fetch(workspace.pin(workspace.scorer).version)
        try:
            return self._text_tower.call(model, [text])[0]
        except ChildProcessError as error:
            raise ChildProcessError(f"Cannot embed the text: {error}") from None

    def _places_where(self, snapshot: Snapshot, view: ReviewFilter) -> np.ndarray | None:
        asked = condition.Condition(
            view.where,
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
