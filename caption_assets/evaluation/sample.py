"""Draws a seeded sample from the tables, with every set of captions that is to be measured."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import duckdb
import pyarrow as pa

from caption_assets.config import roles
from caption_assets.config.schema import CaptionerSettings, Config
from caption_assets.errors import UsageError
from caption_assets.evaluation.truth import Image, Lookup
from caption_assets.sources.base import printable
from caption_assets.sql import read_sql, set_variables
from caption_assets.steps.flags import counts_as_flagged
from caption_assets.tables.query import narrowed

Row = dict[str, Any]
_HAVE_TEXT = r"select image_id from images where regexp_matches(source_text, '[\pL\pN]')"


class NothingToEvaluate(UsageError):
    """No image has both a caption in prose and references or boxes."""


@dataclass(frozen=True)
class Choice:
    """Which captions are evaluated, and on which images."""

    images: int  # at most
    sample_seed: int = 0
    captioners: Sequence[str] = ()
    variants: Sequence[str] = ()
    where: str | None = None
    baseline: str | None = None


@dataclass(frozen=True)
class Captions:
    """One row of the result. Its texts are in the sample's order, and None where it has none."""

    name: str
    kind: str
    captioner: str | None
    variant: str | None
    texts: list[str | None]
    failed: int = 0
    scores: Sequence[float] = ()
    flagged: int | None = None


@dataclass(frozen=True)
class Sample:
    images: list[Row]
    drawn_from: int
    unreached: int  # images that could be drawn once they are captioned
    replies: dict[str, list[Row]]  # of `captions`, by captioner and image. Empty if not asked
    finals: dict[str, list[Row]]  # of `final_variants`, likewise


def lookup_in(database: duckdb.DuckDBPyConnection) -> Lookup:
    def lookup(leaves: set[str]) -> list[Image]:
        database.register("leaves", _column("leaf", [printable(leaf) for leaf in leaves]))
        return [Image(*row) for row in database.sql(read_sql("evaluation/named")).fetchall()]

    return lookup


def images_with_text(database: duckdb.DuckDBPyConnection) -> int:
    return len(database.sql(_HAVE_TEXT))


def chosen_captioners(config: Config, choice: Choice) -> list[CaptionerSettings]:
    """With the baseline, and without those that write JSON."""
    for variant in choice.variants:
        if variant not in config.variant_names:
            known = ", ".join(config.variant_names)
            raise UsageError(f"There is no variant {variant!r}. The project has {known}.")
    for each in roles.named(config, choice.captioners):
        if each.schema is not None:
            raise UsageError(f"{each.name} writes JSON, and only prose is evaluated. Name another.")
        if choice.variants and each.competes_in not in choice.variants:
            raise UsageError(f"{each.name} writes for no --variant given. Leave one flag out.")
    baseline = (choice.baseline or "").removesuffix(" (pruned)")

    def is_chosen(each: CaptionerSettings) -> bool:
        if choice.captioners:
            return each.name in choice.captioners
        return not choice.variants or each.competes_in in choice.variants

    prose = [each for each in config.captioners if each.schema is None]
    if not any(map(is_chosen, prose)):
        raise NothingToEvaluate(
            "No captioner writes prose here, and JSON is not evaluated. Add one with "
            "`caption-assets run --model MODEL`, or choose another --variant."
        )
    return [each for each in prose if is_chosen(each) or each.name == baseline]


def draw(
    database: duckdb.DuckDBPyConnection,
    known: Collection[str] | None,
    captioners: Sequence[CaptionerSettings],
    choice: Choice,
) -> Sample:
    """From the images with these ids, or with None from those that have a `source_text`."""

    def records(name: str) -> list[Row]:
        return database.sql(read_sql(f"evaluation/{name}")).to_arrow_table().to_pylist()

    def by(column: str, rows: list[Row]) -> dict[str, list[Row]]:
        found: dict[str, list[Row]] = defaultdict(lambda: [{}] * len(places))
        for row in rows:
            found[row[column]][places[row["image_id"]]] = row
        return found

    database.register(
        "known", database.sql(_HAVE_TEXT) if known is None else _column("image_id", known)
    )
    if choice.where:
        wanted = narrowed(database.sql(read_sql("evaluation/rows")), choice.where)
    else:
        wanted = database.table("images")
    database.register("wanted", wanted.select("image_id"))
    names = [each.name for each in captioners]
    set_variables(
        database,
        captioners=names,
        sample_seed=str(choice.sample_seed),
        sample_size=min(choice.images, 2**40),
    )
    database.execute(read_sql("evaluation/sample"))
    reached = dict(database.sql("select reached, count(*) from eligible group by all").fetchall())
    images = records("images")
    places = {row["image_id"]: place for place, row in enumerate(images)}
    return Sample(
        images=images,
        drawn_from=reached.get(True, 0),
        unreached=reached.get(False, 0),
        replies=by("captioner", records("captions")),
        finals=by("variant", records("finals")),
    )


def caption_sets(
    config: Config, sample: Sample, captioners: Sequence[CaptionerSettings], choice: Choice
) -> list[Captions]:
    """Each captioner's whole and pruned replies, then the final captions that are none of those."""
    sets = [each for c in captioners for each in _replies(config, c, sample.replies[c.name])]
    for variant in config.variant_names:
        rows, name = sample.finals[variant], f"{variant} (final)"
        texts = [row.get("caption") for row in rows]
        is_chosen = not choice.captioners and variant in (choice.variants or [variant])
        is_json = any(c.schema is not None for c in config.captioners if c.competes_in == variant)
        is_new = not any(
            all(text in (None, theirs) for text, theirs in zip(texts, each.texts, strict=True))
            for each in sets
            if each.variant == variant
        )
        if any(texts) and not is_json and ((is_chosen and is_new) or name == choice.baseline):
            sets.append(Captions(name, "final", None, variant, texts, scores=_scores(rows)))
    return sets


def _replies(config: Config, captioner: CaptionerSettings, rows: list[Row]) -> Iterator[Captions]:
    name, variant = captioner.name, captioner.competes_in
    failed = sum(row.get("status") == "failed" for row in rows)
    rows = [row if row.get("status") == "ok" else {} for row in rows]
    texts = [(row["caption"] or "") if row else None for row in rows]
    counted = set(config.counted_flags(captioner))
    flagged = sum(counts_as_flagged(row, counted) for row in rows)
    yield Captions(name, "captioner", name, variant, texts, failed, _scores(rows), flagged)
    if captioner.verify == "prune":
        pruned = [_pruned(row) if row else None for row in rows]
        yield Captions(f"{name} (pruned)", "pruned", name, variant, pruned, failed)


def _pruned(row: Row) -> str | None:
    """None until it is verified, as the whole reply must not pass for what pruning leaves."""
    if "unverified" in row["flags"]:
        return None
    return (row["caption"] or "") if row["pruned"] is None else row["pruned"]


def _scores(rows: list[Row]) -> list[float]:
    return [row["score"] for row in rows if row.get("score") is not None]


def _column(name: str, values: Collection[str]) -> pa.Table:
    return pa.table({name: pa.array(list(values), pa.string())})
