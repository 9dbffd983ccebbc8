"""Reads what a page shows of a few images: their cards, and their editable text."""

import numpy as np

from caption_assets.review.selection import rivals
from caption_assets.review.snapshot import STATES, Row, Snapshot
from caption_assets.review.types import ReviewCard, ReviewFilter
from caption_assets.tables.wording import Wording

_CARD_CHARS = 2000
_IMAGE_COLUMNS = "image_id, key, label, error, content_hash, duplicate_of"
_CAPTION_COLUMNS = "captioner, caption, status, error, score, flags, pruned_flags"


def read_cards(
    snapshot: Snapshot, view: ReviewFilter, places: np.ndarray, cosines: np.ndarray | None = None
) -> list[ReviewCard]:
    """In the order of `places`, as `cosines` is."""
    images, finals = (
        snapshot.images(places, _IMAGE_COLUMNS),
        snapshot.final_rows(view.variant, places),
    )
    if view.captioner:
        others = snapshot.text_rows([snapshot.captions[view.captioner]], places, _CAPTION_COLUMNS)
    else:
        lacking = places[~np.isin(places, list(finals))]
        choices = list(rivals(snapshot, view.variant).values())
        others = snapshot.text_rows(choices, lacking, _CAPTION_COLUMNS)
    cards = []
    for number, place in enumerate(places.tolist()):
        image, final, state = images[place], finals.get(place, {}), STATES[snapshot.state[place]]
        text = others.get(place, {} if view.captioner else final)
        writer, has_picture = text.get("captioner") or text.get("chosen_from"), state in STATES[:3]
        grouped = snapshot.group[place] >= 0
        cards.append(
            ReviewCard(
                image_id=image["image_id"],
                key=image["key"],
                label=image["label"],
                state=state,
                error=image["error"] or text.get("error"),
                caption=text.get("caption") and text["caption"][:_CARD_CHARS],
                writer=writer,
                is_final=bool(final) and final["chosen_from"] == writer,
                score=text.get("score"),
                flags=flags_of(text),
                edited=bool(snapshot.edited[view.variant][place]),
                version=snapshot.version(image, view.variant),
                picture=snapshot.workspace.resize + image["content_hash"][:16]
                if has_picture
                else None,
                group=(image["duplicate_of"] or image["image_id"]) if grouped else None,
                similarity=None if cosines is None else float(cosines[number]),
            )
        )
    return cards


def flags_of(text: Row) -> list[str]:
    failed = ["failed"] if text.get("status") == "failed" else []
    return list(
        dict.fromkeys([*failed, *(text.get("flags") or ()), *(text.get("pruned_flags") or ())])
    )


def editable(wording: Wording, final: str, raw: str, is_edit: bool) -> str:
    """The text that an edit starts from, on which the variant's rules act only once.

    That is the final caption without prefix and suffix, but an edit keeps what trimming hides.
    Where the rules would change that text again, as left = "right" does beside right = "left", it
    is the text from before them.
    """
    text = (wording.body(raw) or "") if is_edit else wording.bare(final)
    return text if wording.body(text) == text else wording.bare(raw)
