"""Applies flags.sql, and stops a captioner that writes mostly garbage."""

from collections.abc import Collection

import pyarrow as pa

from caption_assets.config.schema import ROW_FLAGS, CaptionerSettings, Flags
from caption_assets.execution.worker.feed import Breaker
from caption_assets.sql import run_sql
from caption_assets.store import schemas
from caption_assets.store.captions import Row, cleaned

_GARBAGE = {"empty", "repetition", "garbage"}
_JUDGED = 200  # rows of each chunk
# What flags.sql reads beside a stored caption's columns.
_OPTIONAL = [
    *map(schemas.MERGED.field, ("score", "label", "source_text", "reply", "captioner")),
    pa.field("least_support", pa.float64()),  # among its claims
    pa.field("unverified", pa.bool_()),
]


def counts_as_flagged(row: Row, counted: Collection[str]) -> bool:
    """For `flagged_rate`. A merged file of an older release lacks `pruned`."""
    return row.get("pruned") == "" or any(flag in counted for flag in row.get("flags") or ())


def with_flags(rows: pa.Table, settings: Flags, answering: Collection[str] = ()) -> pa.Table:
    """Adds the column `flags` to rows of captions. A merged row's other columns count as null.

    The rows of the captioners that are `answering` in JSON get no flags.
    """
    for field in _OPTIONAL:
        if field.name not in rows.column_names:
            rows = rows.append_column(field, pa.nulls(len(rows), field.type))
    limits = settings.model_dump(include=ROW_FLAGS)
    return run_sql("steps/flags", {"unflagged": rows}, answering=list(answering), **limits)


class GarbageWatch:
    """Flags a sample of a captioner's output while it runs."""

    def __init__(self, settings: Flags, captioner: CaptionerSettings) -> None:
        self._settings = settings
        self._captioner = captioner.model_copy(update={"first_sentence": False})
        self._breaker = Breaker(
            "captions are garbage",
            "Check the model and its dtype, or set stop_on_garbage = false under [checks].",
        )

    def judge(self, chunk: pa.Table) -> None:
        """Raises `Unavailable` once most of the latest captions are garbage."""
        if self._captioner.schema is not None:  # the worker has checked each answer
            return
        rows = cleaned(chunk[:_JUDGED], self._captioner)
        for row in (
            with_flags(rows, self._settings).select(["status", "caption", "flags"]).to_pylist()
        ):
            if row["status"] == "ok":
                bad = _GARBAGE.intersection(row["flags"])
                self._breaker.add(repr((row["caption"] or "")[:80]) if bad else None)
