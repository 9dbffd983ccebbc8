"""Counts what an export holds and lacks, and says why images have no final caption."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

import duckdb

from caption_assets.config.schema import MAIN, PRUNED_AWAY, Config
from caption_assets.sql import read_sql

# Why an image has no final caption.
REASONS = {
    "rejected": "rejected as unreadable or by a filter",
    "pending": "not yet resized",
    "excluded": "excluded by an edit",
    "filter": "skipped by [filter]",
    "flagged": "with only flagged captions",
    "unasked": "that a captioner's `where` did not ask about",
    "elsewhere": "whose captioners are all in other variants, or in none",
    "uncaptioned": "with no caption",
}
CHANGED = "changed or gone since they were captioned"
# For each flag, the setting that governs it.
_SETTINGS = {
    "too_long": "over token_window = {token_window} under [flags]; 0 allows any length",
    "mismatch": "scored under mismatch_below = {mismatch_below} under [flags]; -1 allows any score",
    "duplicate": "one text on duplicate_images = {duplicate_images} or more, under [flags]; "
    "a larger number allows it",
    "truncated": "cut off at max_new_tokens = {max_new_tokens}; `run` with a larger "
    "--max-new-tokens, or --first-sentence, captions again",
    "repetition": "the model loops; for a local one, try repetition_penalty = 1.1",
    "invented": "a claim has support under invented_below = {invented_below} under [flags], and 0 "
    'allows any; verify = "prune" drops just the sentences with one under prune_below',
    PRUNED_AWAY: "nothing is left once the sentences with a claim under prune_below = "
    "{prune_below} under [flags] are dropped; a lower value keeps more",
    "unverified": "`verify` is on, and the verifier has failed on it or not reached it; `run` "
    'asks again, and verify = "off" takes it unchecked',
}
_NO_SETTING = "no setting governs it; another prompt or model may avoid it"


@dataclass
class Counts:
    exported: Counter[str] = field(default_factory=Counter)  # by `chosen_from`
    # The captions of the variants after the leading one, by variant and `chosen_from`.
    others: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    answers: Counter[str] = field(default_factory=Counter)  # by captioner
    splits: Counter[str] = field(default_factory=Counter)
    left_out: Counter[str] = field(default_factory=Counter)  # by reason
    unread: int = 0  # of those, the pictures that should have been there
    advice: list[str] = field(default_factory=list)  # lines about what left some out


def left_out(
    database: duckdb.DuckDBPyConnection,
    config: Config,
    variant: str = MAIN,
    *,
    captioner: str | None = None,
    keep_flagged: bool = False,
) -> tuple[Counter[str], list[str]]:
    """Counts the images that the table `final` lacks in a variant, by reason, and gives advice."""
    writers = [each for each in config.captioners if each.competes_in == variant]
    writers = [each for each in config.captioners if each.name == captioner] or writers
    # A redo has no row for the images outside its subset either.
    asking = [each.name for each in writers] if any(not each.only for each in writers) else []
    elsewhere = bool(config.captioners and not writers)
    values = {"variant": variant, "asking": asking, "elsewhere": elsewhere}
    database.execute(read_sql("export/left_out"), values)
    found = dict(database.sql("select reason, count(*) from left_out group by all").fetchall())
    advice = _flag_advice(database, config, variant, keep_flagged)
    if "filter" in found:
        advice.append(
            "`status` shows what each condition of [filter] drops. After you loosen one, `run` "
            "captions only what it lets in."
        )
    if "unasked" in found:
        advice.append(
            f"The variant {variant} is written by {', '.join(asking)}. For more images, widen "
            "`where` there or in a captioner that is read there, or add a captioner for the rest."
        )
    if "elsewhere" in found and (others := [n for n in config.variant_names if n != variant]):
        advice.append(
            f"The captions of {', '.join(others)} are in the table final_variants. To export them: "
            "`export --variant all`."
        )
    return Counter({REASONS[reason]: count for reason, count in found.items()}), advice


def _flag_advice(
    database: duckdb.DuckDBPyConnection, config: Config, variant: str, keep_flagged: bool
) -> list[str]:
    flags = database.sql(read_sql("export/flag_counts"), params={"variant": variant}).fetchall()
    if not flags:
        return []
    settings = dict(_SETTINGS)
    if (rules := config.variants.get(variant)) and rules.max_tokens:
        limit = f"max_tokens = {rules.max_tokens} under [variants.{variant}]"
        settings |= {"too_long": f"no word fits {limit}", "clipped": f"no sentence fits {limit}"}
    lines = ["Of those with only flagged captions (an image may count under several flags):"]
    for flag, count, names in flags:
        limits = sorted({each.max_new_tokens for each in config.captioners if each.name in names})
        setting = settings.get(flag, _NO_SETTING).format(
            **config.flags.model_dump(), max_new_tokens=" or ".join(map(str, limits))
        )
        lines.append(f"  {count:,} {flag}: {setting}")
    if not keep_flagged and any(flag != "empty" for flag, *_ in flags):
        lines.append("To keep those captions: `export --keep-flagged`.")
    if any("[flags]" in settings.get(flag, "") for flag, *_ in flags):
        lines.append("Changing [flags] in captions.toml keeps them too, and calls no model.")
    found = {flag for flag, *_ in flags}
    if (rules or variant != MAIN) and found - {"unverified", PRUNED_AWAY}:
        lines.append(f"`flags` under [variants.{variant}] lists those that disqualify a caption.")
    if variant == MAIN and found != {"unverified"}:
        lines.append('To caption only those images again: `redo --where "chosen_from is null"`.')
    return lines
