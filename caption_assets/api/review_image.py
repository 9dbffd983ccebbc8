"""Gathers all that the tables say of one image."""

import json

import numpy as np

from caption_assets.api.marks import mark
from caption_assets.claims import Claim
from caption_assets.config.schema import SOURCE_TEXT
from caption_assets.review.cards import editable, flags_of, read_cards
from caption_assets.review.snapshot import Row, Snapshot
from caption_assets.review.types import ReviewFilter, ReviewImage, ReviewText
from caption_assets.sql import read_sql

_MOST_COPIES = 24
_FACTS = ("source", "width", "height", "sharpness", "brightness", "entropy", "metadata")


def read_image(snapshot: Snapshot, place: int, variant: str) -> ReviewImage:
    places, view = np.array([place]), ReviewFilter(variant=variant)
    [card], image = read_cards(snapshot, view, places), snapshot.images(places)[place]
    wording, offers = snapshot.rules[variant].wording, snapshot.offers(place, variant)
    captioners = {row["captioner"]: row for row in snapshot.captioners.to_pylist()}
    claims = snapshot.query(read_sql("api/claims"), ids=[card.image_id]).to_pylist()

    def text_of(row: Row) -> ReviewText:
        writer, caption = row["captioner"], row["caption"]
        about = captioners.get(writer, {})
        is_answer = about.get("schema") and row["status"] == "ok"
        offer = None if is_answer or not caption else wording.bare(row["pruned"] or caption)
        if writer in offers:
            offer = editable(wording, *offers[writer], is_edit=False)
        own = [
            Claim(**{name: each[name] for name in each.keys() - {"image_id", "captioner"}})
            for each in claims
            if each["captioner"] == writer
        ]
        pieces = mark(caption or "", own, row["pruned"], snapshot.project.config.flags)
        return ReviewText(
            writer=writer,
            variant=about.get("variant"),
            status=row["status"],
            caption=caption,
            error=row.get("error"),
            prompt=row.get("prompt"),
            score=row["score"],
            flags=flags_of(row),
            answer=json.loads(caption) if is_answer else None,
            offer=offer or None,
            pieces=[
                piece._asdict() | {"doubts": [(c.claim, c.support) for c in piece.doubts]}
                for piece in pieces
            ],
        )

    rows = snapshot.captions_of(places).to_pylist()
    rows.sort(key=lambda row: captioners[row["captioner"]]["rank"])
    if (image["source_text"] or "").strip():
        source = {
            name: image[f"source_{name}"] for name in ("score", "flags", "pruned", "pruned_flags")
        }
        rows.append(
            {**source, "captioner": SOURCE_TEXT, "caption": image["source_text"], "status": "ok"}
        )
    texts = [text_of(row) for row in rows]

    if edit := snapshot.edit(image, variant)["caption"]:
        start = editable(wording, edit, edit, is_edit=True)
    else:
        start = next((each.offer for each in texts if each.writer == card.writer), None) or ""
    group = snapshot.group[place]
    members = np.flatnonzero(snapshot.group == group) if group >= 0 else places[:0]
    members = members[np.argsort(members != group, kind="stable")][:_MOST_COPIES]
    facts = (name for name in image if name in _FACTS or name.startswith("similarity_"))
    return ReviewImage(
        card=card,
        text=start,
        texts=texts,
        facts={name: image[name] for name in facts if image[name] is not None},
        copies=read_cards(snapshot, view, members) if len(members) else [],
    )
