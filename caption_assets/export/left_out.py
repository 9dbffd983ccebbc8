"""Why images have no final caption, and how to keep them. For `run` and `export`."""

from collections import Counter

import duckdb

from caption_assets.config.schema import Config
from caption_assets.sql import read_sql

REASONS = {
    "rejected": "rejected as unreadable or by a filter",
    "pending": "not yet resized",
    "excluded": "excluded by an edit",
    "flagged": "with only flagged captions",
    "uncaptioned": "with no caption",
}
# For each flag, the setting that governs it.
_SETTINGS = {
    "too_long": "over token_window = {token_window} under [flags]; 0 allows any length",
    "mismatch": "scored under mismatch_below = {mismatch_below} under [flags]; -1 allows any score",
    "duplicate": "one text on duplicate_images = {duplicate_images} or more, under [flags]; "
    "a larger number allows it",
    "truncated": "cut off at max_new_tokens = {max_new_tokens}; `run` with a larger "
    "--max-new-tokens, or --first-sentence, captions again",
    "repetition": "the model loops; for a local one, try repetition_penalty = 1.1",
}
_NO_SETTING = "no setting governs it; another prompt or model may avoid it"


def left_out(
    database: duckdb.DuckDBPyConnection, config: Config, keep_flagged: bool = False
) -> tuple[Counter[str], list[str]]:
    """Counts the images that the table `final` lacks, by reason, and explains their flags."""
    database.execute(read_sql("export/left_out"))
    counted = database.sql("select reason, count(*) from left_out group by all").fetchall()
    reasons = Counter({REASONS[reason]: count for reason, count in counted})
    flags = database.sql(read_sql("export/flag_counts")).fetchall()
    if not flags:
        return reasons, []
    lines = ["Of those with only flagged captions (an image may count under several flags):"]
    for flag, images, names in flags:
        limits = sorted({each.max_new_tokens for each in config.captioners if each.name in names})
        setting = _SETTINGS.get(flag, _NO_SETTING).format(
            **config.flags.model_dump(), max_new_tokens=" or ".join(map(str, limits))
        )
        lines.append(f"  {images:,} {flag}: {setting}")
    if not keep_flagged and any(flag != "empty" for flag, *_ in flags):
        lines.append("To keep those captions: `export --keep-flagged`.")
    if any("[flags]" in _SETTINGS.get(flag, "") for flag, *_ in flags):
        lines.append("Changing [flags] in captions.toml keeps them too, and calls no model.")
    lines.append('To caption only those images again: `redo --where "chosen_from is null"`.')
    return reasons, lines
