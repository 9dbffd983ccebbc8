"""What stored claims mean for their texts under today's thresholds: flags, and the pruned text."""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from caption_assets.claims import Claim
from caption_assets.claims.prune import FINISHED, prune
from caption_assets.claims.shorten import doubted
from caption_assets.config.schema import PRUNED_AWAY, SOURCE_TEXT, Config, Flags
from caption_assets.steps.flags import with_flags
from caption_assets.store import schemas
from caption_assets.store.claims import ShardClaims
from caption_assets.store.parquet import tuples

_STORED = ["image_id", "content_hash", "prompt", "claims"]
_OF_CLAIMS = {"invented", "unverified", PRUNED_AWAY}  # the only flags that a source text gets
_NO_SUPPORT = np.inf  # as the least support of a text, so that it is under no threshold

# By the name of a captioner, or `source_text`. None until its models are pinned.
StoredClaims = Mapping[str, ShardClaims | None]


def with_verdicts(rows: pa.Table, stored: StoredClaims, config: Config) -> pa.Table:
    """Adds `claims`, `flags`, `pruned_flags` and `pruned` to rows of captions."""
    claims = _claims_of(rows, stored)
    least = _least_support(claims)
    unverified = pc.and_(_is_of(rows, list(stored)), claims.is_null())
    rows = rows.append_column("least_support", pa.array(least))
    rows = rows.append_column("unverified", unverified)
    answering = [each.name for each in config.captioners if each.schema is not None]
    flags = with_flags(rows, config.flags, answering)["flags"]

    pruning = [name for name, each in config.verified.items() if each.verify == "prune"]
    in_doubt = pc.and_(_is_of(rows, pruning), pa.array(least < config.flags.prune_below))
    pruned = _pruned(
        rows.filter(in_doubt), claims.filter(in_doubt), flags.filter(in_doubt), config.flags
    )
    places = pc.index_in(np.arange(len(rows)), pc.indices_nonzero(in_doubt).cast(pa.int64()))
    rows = rows.append_column("claims", claims).append_column("flags", flags)
    for name in pruned.column_names:
        rows = rows.append_column(name, pruned[name].take(places))
    return rows


def with_source_verdicts(images: pa.Table, stored: StoredClaims, config: Config) -> pa.Table:
    """Adds the columns of `SOURCE_VERDICTS` to rows of `images`."""
    columns = {field.name: pa.nulls(len(images), field.type) for field in schemas.SOURCE_VERDICTS}
    columns["source_flags"] = pa.repeat(pa.scalar([], pa.list_(pa.string())), len(images))
    if SOURCE_TEXT in stored:
        texts = {field.name: pa.nulls(len(images), field.type) for field in schemas.CAPTIONS}
        texts |= {name: images[name] for name in ("image_id", "content_hash", "status")}
        texts |= {"caption": images[SOURCE_TEXT], "captioner": pa.repeat(SOURCE_TEXT, len(images))}
        judged = with_verdicts(pa.table(texts), stored, config)
        columns |= {f"source_{name}": judged[name] for name in ("claims", "pruned")}
        for name in ("flags", "pruned_flags"):
            columns[f"source_{name}"] = [
                flags and [flag for flag in flags if flag in _OF_CLAIMS]
                for flags in judged[name].to_pylist()
            ]
    added = pa.table(columns, schemas.SOURCE_VERDICTS)
    return pa.table([*images.columns, *added.columns], [*images.column_names, *added.column_names])


def _is_of(rows: pa.Table, captioners: list[str]) -> pa.Array:
    return pc.is_in(rows["captioner"], pa.array(captioners, pa.string())).combine_chunks()


def _claims_of(rows: pa.Table, stored: StoredClaims) -> pa.ListArray:
    """Each row's claims. Null unless just this text was verified, and on just this picture."""
    tables = [schemas.CLAIMS.empty_table().select(_STORED)]
    names = [pa.array([], pa.string())]
    for name, results in stored.items():
        if results and results.parts():
            table = results.table(folded=bool(results.footer()) and not results.chunks())
            tables.append(ok := table.filter(pc.field("status") == "ok").select(_STORED))
            names.append(pa.repeat(name, len(ok)))
    found = pa.concat_tables(tables)
    places = pc.index_in(
        pc.binary_join_element_wise(rows["captioner"], rows["image_id"], " "),
        pc.binary_join_element_wise(pa.chunked_array(names), found["image_id"], " "),
    )
    same = pc.and_(
        pc.equal(found["prompt"].take(places), rows["caption"]),
        pc.equal(found["content_hash"].take(places), rows["content_hash"]),
    )
    return found["claims"].take(pc.if_else(same, places, None)).combine_chunks()


def _least_support(claims: pa.ListArray) -> np.ndarray:
    least = np.full(len(claims), _NO_SUPPORT)
    support = claims.flatten().field("support").cast(pa.float64()).fill_null(_NO_SUPPORT)
    np.minimum.at(least, pc.list_parent_indices(claims).to_numpy(), support.to_numpy())
    return least


def _pruned(rows: pa.Table, claims: pa.ListArray, flags: pa.Array, settings: Flags) -> pa.Table:
    """`pruned_flags` and `pruned` for rows that have a doubted claim."""
    columns = pa.schema(map(schemas.MERGED.field, ("pruned_flags", "pruned")))
    if not len(rows):
        return columns.empty_table()
    flat = list(map(Claim._make, tuples(pa.Table.from_struct_array(claims.flatten()))))
    ends = np.cumsum(pc.list_value_length(claims).to_numpy()).tolist()
    wholes = rows.select(["caption", "finish_reason", "output_tokens"]).to_pylist()
    rests = [
        _rest(whole, flat[start:end], settings.prune_below)
        for whole, start, end in zip(wholes, [0, *ends], ends, strict=False)
    ]
    for name in rests[0]:
        values = pa.array([rest[name] for rest in rests], rows[name].type)
        rows = rows.set_column(rows.column_names.index(name), name, values)
    rest_flags = with_flags(rows, settings)["flags"].to_pylist()

    results: list[dict[str, object]] = []
    for whole, rest, before, after in zip(
        wholes, rests, flags.to_pylist(), rest_flags, strict=True
    ):
        if rest["caption"] == whole["caption"]:
            results.append({})
        elif "empty" in after:
            results.append({"pruned": "", "pruned_flags": [*before, PRUNED_AWAY]})
        else:
            results.append({"pruned": rest["caption"], "pruned_flags": after})
    return pa.Table.from_pylist(results, columns)


def _rest(whole: dict[str, Any], claims: list[Claim], below: float) -> dict[str, Any]:
    """What flags.sql must know of a caption once it is pruned."""
    text, tokens = whole["caption"], whole["output_tokens"]
    rest = prune(text, claims, below)
    left = [each for each in claims if text[each.start : each.end] in rest]
    supports = (each.support for each in left if each.support is not None)
    # `prune` may also drop a last sentence that only goes on about a doubted one.
    ends_alike = _last_word(text) == _last_word(rest)
    doubts_the_last = max(c.sentence_end for c in doubted(claims, below)) >= len(text.rstrip())
    lost_its_end = not ends_alike or (doubts_the_last and FINISHED.search(rest))
    return {
        "caption": rest,
        "finish_reason": "stop" if lost_its_end else whole["finish_reason"],
        "output_tokens": tokens and math.ceil(tokens * len(rest) / len(text)),
        "least_support": min((each for each in supports if each >= below), default=_NO_SUPPORT),
    }


def _last_word(text: str) -> list[str]:
    """With the marks after it. Pruning may have given it a capital."""
    return re.findall(r"\w+[^\w\s]*", text[-100:].lower())[-1:]
