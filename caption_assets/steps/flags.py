"""Applies flags.sql, and stops a captioner that writes mostly garbage."""

import pyarrow as pa

from caption_assets.config.schema import ROW_FLAGS, Flags
from caption_assets.execution.worker.feed import Breaker
from caption_assets.sql import run_sql
from caption_assets.store import schemas
from caption_assets.store.captions import cleaned

_GARBAGE = {"empty", "repetition", "garbage"}
_JUDGED = 200  # rows of each chunk


def with_flags(rows: pa.Table, settings: Flags) -> pa.Table:
    """Adds the column `flags` to rows of captions. A merged row's other columns count as null."""
    for field in map(schemas.MERGED.field, ("score", "label", "source_text", "reply")):
        if field.name not in rows.column_names:
            rows = rows.append_column(field, pa.nulls(len(rows), field.type))
    limits = settings.model_dump(include=ROW_FLAGS)
    return run_sql("steps/flags", {"unflagged": rows}, **limits)


class GarbageWatch:
    """Flags a sample of a captioner's output while it runs."""

    def __init__(self, settings: Flags) -> None:
        self._settings = settings
        self._breaker = Breaker(
            "captions are garbage",
            "Check the model and its dtype, or set stop_on_garbage = false under [checks].",
        )

    def judge(self, chunk: pa.Table) -> None:
        """Raises `Unavailable` once most of the latest captions are garbage."""
        rows = cleaned(chunk[:_JUDGED], one_sentence=False)
        for row in (
            with_flags(rows, self._settings).select(["status", "caption", "flags"]).to_pylist()
        ):
            if row["status"] == "ok":
                bad = _GARBAGE.intersection(row["flags"])
                self._breaker.add(repr((row["caption"] or "")[:80]) if bad else None)
