"""Works out a change of many images, so that exactly what is previewed can then be applied."""

import dataclasses
from dataclasses import dataclass, field

import numpy as np
import regex

from caption_assets.config import roles
from caption_assets.config.schema import MAIN
from caption_assets.errors import UsageError
from caption_assets.review.cards import editable
from caption_assets.review.selection import spellings, with_terms
from caption_assets.review.snapshot import STATES, Snapshot, short_ids
from caption_assets.review.types import ReviewFilter
from caption_assets.store.edits import Edit
from caption_assets.tables.wording import as_whole_words

MOST_EDITS = 100_000  # every command reads every edit, into about a kilobyte of memory
IDENTITY = "image_id, content_hash, shard"


@dataclass
class Plan:
    view: ReviewFilter
    ids: np.ndarray  # `short_ids` of the images that it changes, in the filter's order
    notes: list[str]


@dataclass
class EditPlan(Plan):
    edits: list[Edit]  # one for each image
    versions: list[str]  # of each image, when it was planned
    replaces: list[str] = field(default_factory=list)  # the final captions that they are made from


@dataclass
class RedoPlan(Plan):
    captioner: str
    prompt: str


def plan_replace(
    snapshot: Snapshot,
    view: ReviewFilter,
    places: np.ndarray,
    old: str,
    new: str,
    match_case: bool,
    whole_words: bool,
) -> EditPlan:
    """In the final captions, apart from their prefix and suffix."""
    if not old.strip():
        raise UsageError("Say what to find.")
    view, wording = dataclasses.replace(view, captioner=None), snapshot.rules[view.variant].wording
    pattern = f"(?:{'|'.join(map(regex.escape, spellings(old)))})"
    if whole_words:  # as the variant's `replace` takes them
        pattern = as_whole_words(old, pattern)
    if not new:  # so that one of the spaces around it goes too
        pattern = rf"(?:(?<=\A|\s){pattern} +| +{pattern}(?=[,.;:!?]|\Z)|{pattern})"
    finder = regex.compile(pattern, 0 if match_case else regex.IGNORECASE)

    has_it = with_terms(snapshot, view, [old], in_keys=False) & snapshot.finals[view.variant].exists
    places = _few(places[has_it[places]], f"`replace` under [variants.{view.variant}]")
    images = snapshot.images(places, IDENTITY)
    # Before the texts, so that a save between the two is a conflict, and is not overwritten.
    versions = {place: snapshot.version(image, view.variant) for place, image in images.items()}
    finals = snapshot.final_rows(view.variant, places)
    plan, emptied, entangled = EditPlan(view, places[:0], [], [], []), 0, 0
    for place in filter(finals.__contains__, places.tolist()):
        image, final = images[place], finals[place]
        is_edit = final["chosen_from"] == "edit"
        before = editable(wording, final["caption"], final["raw_caption"], is_edit)
        if (after := finder.sub(lambda _: new, before).strip()) == before:
            continue
        if not any(map(str.isalnum, wording.body(after) or "")):
            emptied += 1
        elif not is_edit and wording.body(before) != wording.bare(final["caption"]):
            entangled += 1
        else:
            plan.edits.append({**snapshot.edit(image, view.variant), "caption": after})
            plan.versions.append(versions[place])
            plan.replaces.append(final["caption"])
    plan.ids = short_ids(edit["image_id"] for edit in plan.edits)
    if emptied:
        plan.notes.append(f"Left alone, as nothing would remain of the caption: {emptied:,}.")
    if entangled:
        plan.notes.append(f"Left alone, as the variant's `replace` would act twice: {entangled:,}.")
    return plan


def plan_exclude(
    snapshot: Snapshot, view: ReviewFilter, places: np.ndarray, exclude: bool
) -> EditPlan:
    states = [STATES.index(each) for each in (("ok", "filter") if exclude else ("excluded",))]
    chosen = _few(places[np.isin(snapshot.state[places], states)], "`where` under [filter]")
    plan = EditPlan(view, snapshot.ids[chosen], [], [], [])
    images = snapshot.images(chosen, IDENTITY)
    for image in map(images.__getitem__, chosen.tolist()):
        plan.edits.append({**snapshot.edit(image, MAIN), "exclude": exclude})
        plan.versions.append(snapshot.version(image, view.variant))
    if exclude and view.show == "duplicates" and (kept := sum(snapshot.group[chosen] == chosen)):
        plan.notes.append(f'The kept ones go too, unless you choose "Only the copies": {kept:,}.')
    if others := len(places) - len(chosen):
        why = "excluded already, rejected or not yet read" if exclude else "not excluded"
        plan.notes.append(f"Left alone, as they are {why}: {others:,}.")
    return plan


def plan_redo(
    snapshot: Snapshot, view: ReviewFilter, places: np.ndarray, prompt: str, captioner: str | None
) -> RedoPlan:
    name = captioner or view.captioner
    base = roles.redone(snapshot.project.config, name, None if name else view.variant)
    if not prompt.strip() or prompt.strip() == base.prompt.strip():
        raise UsageError(f"Write another prompt than that of {base.name}.")
    chosen = places[snapshot.state[places] == STATES.index("ok")]
    plan = RedoPlan(view, snapshot.ids[chosen], [], base.name, prompt)
    if others := len(places) - len(chosen):
        plan.notes.append(f"Left alone, as they are skipped, rejected or not yet read: {others:,}.")
    if edited := int(snapshot.edited[base.competes_in or MAIN][chosen].sum()):
        plan.notes.append(f"With an edit, which stays the final caption: {edited:,}.")
    return plan


def _few(places: np.ndarray, instead: str) -> np.ndarray:
    if len(places) > MOST_EDITS:
        raise UsageError(
            f"That is {len(places):,} images, and one change takes at most {MOST_EDITS:,}. Narrow "
            f"the filter, or write a rule in captions.toml: {instead}."
        )
    return places
