"""`Review`: finds, shows and corrects a project's images. The page of `review` calls only this."""

import os
import threading
from pathlib import Path
from typing import Self

import numpy as np

from caption_assets.api.redo_process import RedoProcess
from caption_assets.api.review_image import read_image
from caption_assets.api.review_redo import start_redo
from caption_assets.config.overrides import section_values
from caption_assets.config.schema import MAIN, Variant
from caption_assets.errors import Conflict, UsageError
from caption_assets.review import changes, plans
from caption_assets.review.cards import read_cards
from caption_assets.review.condition import BadCondition as BadCondition
from caption_assets.review.finder import Finder
from caption_assets.review.live import LiveTables
from caption_assets.review.recent import Recent
from caption_assets.review.selection import check_filter, check_text
from caption_assets.review.snapshot import ALL_FLAGS, STATES, Snapshot, short_ids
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
from caption_assets.store.edits import edits_file, read_edits_file
from caption_assets.store.fingerprints import fingerprint

_EVERYTHING = ReviewFilter()
_EXAMPLES, _LABELS = 30, 50


class Review:
    """Any thread may call it. Close it, or use it in a `with` block."""

    def __init__(self, folder: Path, progress: Progress) -> None:
        self._finder = Finder()
        self._plans = Recent[plans.EditPlan | plans.RedoPlan](plans.MOST_EDITS)
        self._redo: RedoProcess | None = None
        self._starting_redo = threading.Lock()
        self._live = LiveTables(folder, progress, self._finder.make_room, self._is_redoing)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stops a redo, and gives the tables the edits, unless a run is at work and will."""
        self._finder.close()
        if self._redo:
            self._redo.stop()
        self._live.close()

    def status(self) -> ReviewStatus:
        """Also takes in what a run, a new config or someone else's edits have changed."""
        self._live.refresh(wait=False)
        snapshot = self._live.current() if self._live.loaded else None
        config = (snapshot or self._live).project.config
        state = snapshot.state if snapshot else np.empty(0)
        rules = {name: config.rules_of(name) or Variant() for name in config.variant_names}
        return ReviewStatus(
            project=fingerprint(os.fsencode(self._live.project.folder).hex()),
            title=", ".join(source.name for source in config.sources),
            tables=snapshot.name if snapshot else "",
            edits=snapshot.last_edit if snapshot else 0,
            running=self._live.watch_run(),
            problem=self._live.problem,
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
        snapshot = self._live.tables().snapshot
        found = snapshot.query(f"{sql} order by 1 limit {_LABELS}", text=check_text(containing))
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
        return self._finder.page(self._live, view, offset, limit, listing, around)

    def prepare_search(self) -> None:
        """Does the slow part of the first search by meaning ahead of it."""
        self._finder.embed(self._live.tables(), "a photo")

    def image(self, image_id: str, *, variant: str = MAIN) -> ReviewImage:
        check_filter(snapshot := self._live.current(), ReviewFilter(variant=variant))
        return read_image(snapshot, snapshot.place(image_id), variant)

    def picture(self, image_id: str, *, side: int | None = None) -> bytes:
        """The JPEG that the models saw, or a copy whose longer side is at most `side`."""
        return self._live.tables().pictures.read(image_id, side)

    def draft(self, text: str, *, variant: str = MAIN) -> ReviewDraft:
        """Counts a text's tokens by the variant's tokenizer, and applies its rules."""
        check_filter(snapshot := self._live.tables().snapshot, ReviewFilter(variant=variant))
        rules = snapshot.rules[variant]
        [(final, _)] = rules.apply([check_text(text)], [[]])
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
        with self._live.writing:  # so that its card has this change's version, and no later one
            number, ids = self._live.store(
                lambda now: changes.of_save(now, image_id, caption, exclude, variant, based_on)
            )
            cards = self._cards(ReviewFilter(variant=variant), short_ids([image_id]))
        return ReviewChange(images=len(ids), number=number, cards=cards)

    def undo(self, number: int) -> ReviewChange:
        """Takes a change back, but not for the images that have changed again since.

        Raises `Conflict` if that is all of them. Undoing an undo does the change again.
        """
        stored = read_edits_file(self._live.tables().snapshot.workspace.store, edits_file(number))
        if not stored or "replaced" not in stored:
            raise UsageError(f"No review has stored a change with the number {number}.")
        self._finder.make_room_for(len(stored["edits"]))
        undo, ids = self._live.store(lambda snapshot: changes.of_undo(snapshot, stored))
        cards = self._cards(_EVERYTHING, short_ids(ids)) if len(stored["shards"]) == 1 else []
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
        snapshot, places, _ = self._finder.select(self._live, view)
        if snapshot.rules_differ:
            raise UsageError("The tables lack a change of captions.toml. Try again after the run.")
        texts = check_text(old), check_text(new)
        plan = plans.plan_replace(snapshot, view, places, *texts, match_case, whole_words)
        return self._preview(snapshot, plan)

    def preview_exclude(self, view: ReviewFilter, *, exclude: bool = True) -> ReviewPreview:
        """Of excluding a filter's images, or of taking their exclusion back."""
        snapshot, places, _ = self._finder.select(self._live, view)
        return self._preview(snapshot, plans.plan_exclude(snapshot, view, places, exclude))

    def preview_redo(
        self, view: ReviewFilter, prompt: str, *, captioner: str | None = None
    ) -> ReviewPreview:
        """Of captioning a filter's images again, with a captioner's settings and another prompt."""
        snapshot, places, _ = self._finder.select(self._live, view)
        section_values("captioners", {"prompt": check_text(prompt)})
        return self._preview(snapshot, plans.plan_redo(snapshot, view, places, prompt, captioner))

    def apply(self, plan: str) -> ReviewChange:
        """Does what a preview showed. Raises `Conflict`, and does nothing, if it no longer holds.

        A redo goes on in the background, and `status` tells of it.
        """
        if (planned := self._plans.get(plan)) is None:
            raise Conflict("That preview has expired. Look at a new one.")
        if not len(planned.ids):
            return ReviewChange(images=0)
        if isinstance(planned, plans.RedoPlan):
            return self._start_redo(planned)
        self._finder.make_room_for(len(planned.edits))
        number, ids = self._live.store(lambda snapshot: changes.of_plan(snapshot, planned))
        return ReviewChange(images=len(ids), number=number)

    def _is_redoing(self) -> bool:
        return self._starting_redo.locked() or bool(self._redo and self._redo.running)

    def _start_redo(self, plan: plans.RedoPlan) -> ReviewChange:
        with self._starting_redo:
            if self._redo and self._redo.running:
                raise UsageError("A redo is still running. Start the next when it is done.")
            self._redo = start_redo(self._live.current(), plan)
            images, plan.ids = len(plan.ids), plan.ids[:0]  # or a second click adds a second one
            return ReviewChange(images=images, captioner=self._redo.captioner)

    def _preview(self, snapshot: Snapshot, plan: plans.EditPlan | plans.RedoPlan) -> ReviewPreview:
        cards = self._cards(plan.view, plan.ids[:_EXAMPLES])
        after: dict[str, str | None] = {}
        if isinstance(plan, plans.EditPlan) and plan.replaces:
            edits = plan.edits[:_EXAMPLES]
            texts = [edit["caption"] or "" for edit in edits]
            finals = snapshot.rules[plan.view.variant].apply(texts, [[] for _ in texts])
            after = {e["image_id"]: final.caption for e, final in zip(edits, finals, strict=True)}
        return ReviewPreview(
            plan=self._plans.add(plan, len(plan.ids)),
            images=len(plan.ids),
            examples=[(card, after.get(card.image_id)) for card in cards],
            notes=plan.notes,
        )

    def _cards(self, view: ReviewFilter, ids: np.ndarray) -> list[ReviewCard]:
        places = (snapshot := self._live.tables().snapshot).places_of(ids)
        return read_cards(snapshot, view, places[places >= 0])
