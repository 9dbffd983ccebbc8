"""Finds and orders the images of a filter, as masks over a snapshot's places."""

import functools
import re
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from typing import get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from caption_assets.errors import UsageError
from caption_assets.review.snapshot import ALL_FLAGS, STATES, Snapshot, Texts, flag_bits
from caption_assets.review.types import ReviewFilter, Show, Sort
from caption_assets.sql import read_sql

_TERMS = re.compile(r'"([^"]+)"|([^\s"]+)')
_MOST_TERMS = 30  # each is a bit of an integer
_MOST_CHARS = 100_000  # of a caption, or of any other text


def check_text(text: str) -> str:
    if not isinstance(text, str):
        raise UsageError(f"Give a str, not {text!r}.")
    if len(text) > _MOST_CHARS:
        raise UsageError(f"The text has {len(text):,} characters. Keep to {_MOST_CHARS:,}.")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UsageError("The text is not valid Unicode. Remove its lone surrogates.") from None
    return text


def spellings(text: str) -> list[str]:
    """With its accents composed, and apart from their letters, as in file names from macOS."""
    forms = unicodedata.normalize("NFC", text), unicodedata.normalize("NFD", text)
    return list(dict.fromkeys([text, *forms]))


def check_filter(snapshot: Snapshot, view: ReviewFilter) -> None:
    for text in (view.words, view.where, view.meaning, view.label or "", view.like or ""):
        check_text(text)
    choices: dict[str, list[str | None]] = {
        "variant": list(snapshot.finals),
        "captioner": [None, *snapshot.captions],
        "flag": [None, "any", *ALL_FLAGS],
        "source": [None, *snapshot.workspace.sources],
        "show": list(get_args(Show)),
        "sort": list(get_args(Sort)),
    }
    for name, known in choices.items():
        if (value := getattr(view, name)) not in known:
            listed = ", ".join(filter(None, known))
            raise UsageError(f"There is no {name} {value!r}. Choose from {listed}.")
    if view.meaning.strip() and view.like:
        raise UsageError("Give `meaning` or `like`, not both.")
    if view.nearest < 1:
        raise UsageError(f"nearest must be at least 1, not {view.nearest}.")


def rivals(snapshot: Snapshot, variant: str) -> dict[str, Texts]:
    """The captions of a variant's captioners, in the config's order."""
    own = snapshot.captioners.filter(pc.field("variant") == variant)["captioner"]
    return {name: snapshot.captions[name] for name in own.to_pylist()}


def matching(snapshot: Snapshot, view: ReviewFilter) -> np.ndarray:
    """By place, whether an image meets all of the filter but its SQL and its meaning."""
    mask = _shown(snapshot, view)
    if view.captioner:
        mask &= snapshot.captions[view.captioner].exists
    if view.flag:
        wanted = flag_bits(ALL_FLAGS if view.flag == "any" else [view.flag])
        mask &= (_flags(snapshot, view) & wanted) > 0
    for column, value in (("label", view.label), ("source", view.source)):
        if value is not None:
            found = snapshot.query(f"select rowid from images where {column} = $value", value=value)
            mask &= as_mask(snapshot, found["rowid"].to_numpy())
    if terms := [phrase or word for phrase, word in _TERMS.findall(view.words)]:
        mask &= with_terms(snapshot, view, terms)
    return mask


def as_mask(snapshot: Snapshot, places: np.ndarray) -> np.ndarray:
    mask = np.zeros(snapshot.size, bool)
    mask[places] = True
    return mask


def _shown(snapshot: Snapshot, view: ReviewFilter) -> np.ndarray:
    def among(*states: str) -> np.ndarray:
        return np.logical_or.reduce([snapshot.state == STATES.index(each) for each in states])

    match view.show:
        case "final":
            return snapshot.finals[view.variant].exists.copy()
        case "lacking":
            return among("ok") & ~snapshot.finals[view.variant].exists
        case "edited":
            return snapshot.edited[view.variant].copy()
        case "skipped":
            return among("excluded", "filter")
        case "excluded" | "rejected":
            return among(view.show)
        case "filtered":
            return among("filter")
        case "duplicates":
            return snapshot.group >= 0
        case "copies":
            return (snapshot.group >= 0) & (snapshot.group != np.arange(snapshot.size))
    return snapshot.state >= 0


def _flags(snapshot: Snapshot, view: ReviewFilter) -> np.ndarray:
    """Those of one captioner, or of any text of the variant."""
    if view.captioner:
        return snapshot.captions[view.captioner].flags
    texts = [snapshot.finals[view.variant], *rivals(snapshot, view.variant).values()]
    return functools.reduce(np.bitwise_or, (each.flags for each in texts), snapshot.source_flags)


def with_terms(
    snapshot: Snapshot, view: ReviewFilter, terms: list[str], in_keys: bool = True
) -> np.ndarray:
    """By place, whether each term is in the text that its card shows, or in its key."""
    if len(terms) > _MOST_TERMS:
        raise UsageError(f"Search for at most {_MOST_TERMS} words, or put a phrase in quotes.")
    forms = list(dict.fromkeys(form for term in terms for form in spellings(term)))
    has = {form: f"contains(text, lower(${n}))" for n, form in enumerate(forms, 1)}
    tests = (
        f"(({' or '.join(has[form] for form in spellings(term))})::integer << {n})"
        for n, term in enumerate(terms)
    )
    sql = f"select row::integer as row, {' | '.join(tests)} as bits from ({{}})"

    def scan(rows: str, size: int, **tables: pa.Table) -> np.ndarray:
        """The terms in each row. One more entry, of none, answers the row -1."""
        with snapshot.cursor() as cursor:
            for name, table in tables.items():
                cursor.register(name, table)
            found = cursor.sql(sql.format(rows), params=forms).to_arrow_table()
        at = found["row"].to_numpy()
        bits = np.zeros(max(size, at.max(initial=0) + 1) + 1, np.int32)
        bits[at] = found["bits"].fill_null(0).to_numpy()
        return bits

    def scan_rows(table: str, rows: np.ndarray) -> np.ndarray:
        """By place. Only the wanted rows' texts are read, if those are few."""
        wanted = pa.table({"row": rows[rows >= 0].astype(np.int64)})
        source = f"select rowid as row, lower(caption) as text from {table}"
        if not len(wanted):
            return np.zeros(len(rows), np.int32)
        if len(wanted) < snapshot.size / 10:
            source += " where rowid in (select row from wanted)"
        elif table == "captions":
            source += " where captioner in (select captioner from writers)"
        return scan(source, rows.max() + 1, wanted=wanted, writers=writers)[rows]

    shown = rivals(snapshot, view.variant)
    writers = pa.table(
        {"captioner": pa.array([view.captioner] if view.captioner else shown, "string")}
    )

    def scan_captions() -> np.ndarray:
        if view.captioner:
            return scan_rows("captions", snapshot.captions[view.captioner].row)
        overlay, finals = snapshot.overlay, snapshot.finals[view.variant]
        bits = scan_rows(finals.table, finals.row)
        if len(overlay.images):
            new = overlay.finals.filter(pc.field("variant") == view.variant)
            at = overlay.images["place"].to_numpy()
            source = "select place as row, lower(caption) as text from new"
            bits[at] = scan(source, snapshot.size, new=new)[at]
        stand_ins = np.full(snapshot.size, -1, np.int32)  # what a card with no final one shows
        for texts in reversed(shown.values()):
            np.copyto(stand_ins, texts.row, where=texts.exists & ~finals.exists)
        return bits | scan_rows("captions", stand_ins)

    with ThreadPoolExecutor(1) as pool:  # each scan keeps only about one core busy
        captions = pool.submit(scan_captions)
        keys = "select rowid as row, lower(key) as text from images"
        bits = scan(keys, snapshot.size)[:-1] if in_keys else 0
        return (captions.result() | bits) == (1 << len(terms)) - 1


def ordered(
    snapshot: Snapshot, view: ReviewFilter, mask: np.ndarray, similarity: np.ndarray | None
) -> np.ndarray:
    """The places of the mask, in the filter's order. Ties go by name."""
    places = snapshot.by_name[mask[snapshot.by_name]]
    if similarity is not None:
        places = _sorted(places[~np.isnan(similarity[places])], -similarity)[: view.nearest]
    if view.sort == "disagreement":
        places = _sorted(places, -_disagreement(snapshot, view.variant))
    elif view.sort != "name":
        score = _scores(snapshot, view)
        places = _sorted(places, score if view.sort == "worst" else -score)
    if view.show in ("duplicates", "copies"):  # a group stands where its first image did
        groups = snapshot.group[places]
        _, first, inverse = np.unique(groups, return_index=True, return_inverse=True)
        places = places[np.argsort(2 * first[inverse] + (groups != places), kind="stable")]
    return places


def _sorted(places: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Stable, with NaN last. Sorting integers that end in the position is several times faster."""
    floats = np.nan_to_num(values[places].astype(np.float32), nan=np.inf) + np.float32(0)  # no -0
    bits = floats.view(np.int32)
    keys = (bits ^ ((bits >> 31) & 0x7FFFFFFF)).astype(np.int64) << 32 | np.arange(len(places))
    return places[np.sort(keys) & 0xFFFFFFFF]


def _scores(snapshot: Snapshot, view: ReviewFilter) -> np.ndarray:
    """Those that the cards show."""
    if view.captioner:
        return snapshot.captions[view.captioner].score
    score = np.full(snapshot.size, np.nan, np.float32)
    for texts in reversed(
        [snapshot.finals[view.variant], *rivals(snapshot, view.variant).values()]
    ):
        np.copyto(score, texts.score, where=texts.exists)
    return score


def _disagreement(snapshot: Snapshot, variant: str) -> np.ndarray:
    """The spread of the scores of a variant's captions, or with no scores, of their words."""
    if len(texts := rivals(snapshot, variant)) < 2:
        raise UsageError(f"Disagreement takes two captioners, and {variant} has {len(texts)}.")
    scores = [each.score for each in texts.values()]
    gap = functools.reduce(np.fmax, scores) - functools.reduce(np.fmin, scores)
    if np.isnan(gap).all():
        if variant not in snapshot.word_gaps:
            rows = snapshot.query(read_sql("review/word_gap"), captioners=list(texts))
            gap[rows["place"].to_numpy()] = rows["gap"].to_numpy()
            snapshot.word_gaps[variant] = gap
        return snapshot.word_gaps[variant]
    return gap
