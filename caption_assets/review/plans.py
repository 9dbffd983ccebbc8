"""Works out a change of many images, so that exactly what is previewed can then be applied."""

import dataclasses
from dataclasses import dataclass, field

import numpy as np
import regex

from caption_assets.config import roles
from caption_assets.config.schema import MAIN
from caption_assets.errors import UsageError
from caption_assets.review.cards import editable
from caption_assets.review.selection import with_terms
from caption_assets.review.snapshot import STATES, Row, Snapshot
from caption_assets.review.types import ReviewFilter
from caption_assets.store.edits import Edit
from caption_assets.tables.wording import UNSPACED

MOST_EDITS = 100_000  # every command reads every edit, into about a kilobyte of memory
IDENTITY = "image_id, content_hash, shard"
_LETTER = rf"(?:(?!{UNSPACED})\w)"


@dataclass
class Plan:
    view: ReviewFilter
    images: list[Row]  # with the columns of `IDENTITY`, in the filter's order
    notes: list[str]
    versions: list[str] = field(default_factory=list)  # of each image, when it was planned
    edits: list[Edit] = field(default_factory=list)  # one for each image
    replaces: list[str] = field(default_factory=list)  # the final captions that they are made from
    redo: tuple[str, str] | None = None  # the captioner and its new prompt


def plan_replace(
    snapshot: Snapshot,
    view: ReviewFilter,
    places: np.ndarray,
    old: str,
    new: str,
    match_case: bool,
    whole_words: bool,
) -> Plan:
    """In the final captions, apart from their prefix and suffix."""
    if not old.strip():
        raise UsageError("Say what to find.")
    view, wording = dataclasses.replace(view, captioner=None), snapshot.rules[view.variant].wording
    pattern = regex.escape(old)
    if whole_words and regex.match(_LETTER, old[0]):
        pattern = rf"(?<!{_LETTER}){pattern}"
    if whole_words and regex.match(_LETTER, old[-1]):
        pattern += rf"(?!{_LETTER})"
    if not new:  # so that one of the spaces around it goes too
        pattern = rf"(?:(?<=\A|\s){pattern} +| +{pattern}(?=[,.;:!?]|\Z)|{pattern})"
    finder = regex.compile(pattern, 0 if match_case else regex.IGNORECASE)

    has_it = with_terms(snapshot, view, [old], in_keys=False) & snapshot.finals[view.variant].exists
    places = _few(places[has_it[places]], f"`replace` under [variants.{view.variant}]")
    images, finals = snapshot.images(places, IDENTITY), snapshot.final_rows(view.variant, places)
    plan, emptied, entangled = Plan(view, [], []), 0, 0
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
            _add(plan, snapshot, image, {**snapshot.edit(image, view.variant), "caption": after})
            plan.replaces.append(final["caption"])
    if emptied:
        plan.notes.append(f"Left alone, as nothing would remain of the caption: {emptied:,}.")
    if entangled:
        plan.notes.append(f"Left alone, as the variant's `replace` would act twice: {entangled:,}.")
    return plan


def plan_exclude(snapshot: Snapshot, view: ReviewFilter, places: np.ndarray, exclude: bool) -> Plan:
    states = [STATES.index(each) for each in (("ok", "filter") if exclude else ("excluded",))]
    chosen = _few(places[np.isin(snapshot.state[places], states)], "`where` under [filter]")
    plan, images = Plan(view, [], []), snapshot.images(chosen, IDENTITY)
    for image in map(images.__getitem__, chosen.tolist()):
        _add(plan, snapshot, image, {**snapshot.edit(image, MAIN), "exclude": exclude})
    if others := len(places) - len(chosen):
        why = "excluded already, rejected or not yet read" if exclude else "not excluded"
        plan.notes.append(f"Left alone, as they are {why}: {others:,}.")
    return plan


def plan_redo(
    snapshot: Snapshot, view: ReviewFilter, places: np.ndarray, prompt: str, captioner: str | None
) -> Plan:
    name = captioner or view.captioner
    base = roles.redone(snapshot.project.config, name, None if name else view.variant)
    if not prompt.strip() or prompt.strip() == base.prompt.strip():
        raise UsageError(f"Write another prompt than that of {base.name}.")
    chosen = places[snapshot.state[places] == STATES.index("ok")]
    images = snapshot.images(chosen, IDENTITY)
    plan = Plan(view, [images[place] for place in chosen.tolist()], [], redo=(base.name, prompt))
    if others := len(places) - len(chosen):
        plan.notes.append(f"Left alone, as they are skipped, rejected or not yet read: {others:,}.")
    if edited := int(snapshot.edited[base.competes_in or MAIN][chosen].sum()):
        plan.notes.append(f"With an edit, which stays the final caption: {edited:,}.")
    return plan


def _add(plan: Plan, snapshot: Snapshot, image: Row, edit: Edit) -> None:
    plan.images.append(image)
    plan.edits.append(edit)
    plan.versions.append(snapshot.version(image, plan.view.variant))


def _few(places: np.ndarray, instead: str) -> np.ndarray:
    if len(places) > MOST_EDITS:
        raise UsageError(
            f"That is {len(places):,} images, and one change takes at most {MOST_EDITS:,}. Narrow "
            f"the filter, or write a rule in captions.toml: {instead}."
        )
    return places
