"""The edits that a save, an undo or a plan makes of a snapshot's latest ones.

Each raises `Conflict` where it would overwrite a change that its caller has not seen.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from caption_assets.config.schema import MAIN
from caption_assets.errors import Conflict, UsageError
from caption_assets.review.plans import IDENTITY, EditPlan
from caption_assets.review.selection import check_filter, check_text
from caption_assets.review.snapshot import Row, Snapshot, short_ids
from caption_assets.review.types import ReviewFilter
from caption_assets.store.edits import Edit


def of_save(
    snapshot: Snapshot,
    image_id: str,
    caption: str | None,
    exclude: bool | None,
    variant: str,
    based_on: str | None,
) -> list[tuple[Row, Edit]]:
    check_filter(snapshot, ReviewFilter(variant=variant))
    if exclude is not None and not isinstance(exclude, bool):
        raise UsageError(f"exclude must be True, False or None, not {exclude!r}.")
    place = snapshot.place(image_id)
    image = snapshot.images(np.array([place]), f"{IDENTITY}, status")[place]
    if image["image_id"] != image_id or image["status"] != "ok":
        raise UsageError("Only an image that could be read can be edited.")
    if based_on not in (None, snapshot.version(image, variant)):
        raise Conflict("This image was changed elsewhere meanwhile, so nothing was saved.")
    edits = {name: snapshot.edit(image, name).copy() for name in (variant, MAIN)}
    if caption is not None:
        rules, text = snapshot.rules[variant], check_text(caption).strip()
        if text and not (rules.wording.bare(text) and rules.apply([text], [[]])[0].caption):
            raise UsageError(f"The rules of the variant {variant} leave nothing of this text.")
        edits[variant]["caption"] = rules.wording.bare(text) or None
    if exclude is not None:
        edits[MAIN]["exclude"] = exclude
    return [(image, edit) for edit in edits.values()]


def of_undo(snapshot: Snapshot, stored: dict[str, Any]) -> list[tuple[Row, Edit]]:
    """Of a file of edits. It leaves out the images that have changed again since."""
    images, undone, moved_on = _by_id(snapshot, list(stored["shards"])), [], set()
    for made, before in zip(stored["edits"], stored["replaced"], strict=True):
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


def of_plan(snapshot: Snapshot, plan: EditPlan) -> list[tuple[Row, Edit]]:
    check_filter(snapshot, plan.view)
    ids, variant = [edit["image_id"] for edit in plan.edits], plan.view.variant
    images = _by_id(snapshot, ids)
    stale = {
        id
        for id, version in zip(ids, plan.versions, strict=True)
        if id not in images or snapshot.version(images[id], variant) != version
    }
    if plan.replaces:  # a run may have chosen another caption
        finals = snapshot.final_rows(variant, places := snapshot.places_of(short_ids(ids)))
        now = (finals.get(place, {}).get("caption") for place in places.tolist())
        stale |= {id for id, a, b in zip(ids, plan.replaces, now, strict=True) if a != b}
    if stale:
        raise Conflict(
            f"Since the preview, {len(stale):,} of these images have changed. Nothing was saved. "
            "Look at a new preview."
        )
    changed = []
    for planned in plan.edits:  # a caption of `main` and an exclusion share a record
        edit = snapshot.edit(image := images[planned["image_id"]], planned["variant"]).copy()
        if plan.replaces:
            edit["caption"] = planned["caption"]
        else:
            edit["exclude"] = planned["exclude"]
        changed.append((image, edit))
    return changed


def _by_id(snapshot: Snapshot, ids: Sequence[str]) -> dict[str, Row]:
    rows = snapshot.images(snapshot.places_of(short_ids(ids)), IDENTITY).values()
    return {row["image_id"]: row for row in rows}
