"""Reads what a page shows of a few images: their cards, their pictures and their editable text."""

import functools
import io

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from PIL import Image

from caption_assets.errors import UsageError
from caption_assets.review.selection import rivals
from caption_assets.review.snapshot import STATES, Row, Snapshot
from caption_assets.review.types import ReviewCard, ReviewFilter
from caption_assets.store.files import Files
from caption_assets.store.schemas import RESIZED_GROUP_ROWS
from caption_assets.store.store import resized_file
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


class Pictures:
    """The resized JPEGs of a snapshot's images. Neighbours share a read."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot, files = snapshot, snapshot.workspace.files
        self._ids = functools.lru_cache(256)(functools.partial(_read_ids, files))
        self._group = functools.lru_cache(8)(functools.partial(_read_group, files))

    def read(self, image_id: str, side: int | None) -> bytes:
        place = self._snapshot.place(image_id)
        shard = self._snapshot.images(np.array([place]), "shard")[place]["shard"]
        name, jpeg = resized_file(self._snapshot.workspace.resize, shard), None
        try:
            if (row := pc.index(self._ids(name), image_id).as_py()) >= 0:
                group, offset = divmod(row, RESIZED_GROUP_ROWS)
                jpeg = (self._group(name, group)[offset].as_py() or {}).get("bytes")
        except FileNotFoundError:
            pass
        if not jpeg:
            raise UsageError("That image has no resized picture. `caption-assets run` makes them.")
        return jpeg if side is None else _shrunk(jpeg, side)


def _read_ids(files: Files, name: str) -> pa.Array:
    return files.read_table(name, ["image_id"])["image_id"].combine_chunks()


def _read_group(files: Files, name: str, group: int) -> pa.ChunkedArray:
    with files.parquet(name) as file:
        return file.read(["image"], group)["image"]


def _shrunk(jpeg: bytes, side: int) -> bytes:
    with Image.open(io.BytesIO(jpeg), formats=["JPEG"]) as picture:
        if max(picture.size) <= side:
            return jpeg
        picture.thumbnail((side, side))
        picture.save(out := io.BytesIO(), "JPEG", quality=85)
    return out.getvalue()
