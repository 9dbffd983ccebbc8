"""Chooses the images and the variants of an export."""

from dataclasses import dataclass

import duckdb

from caption_assets.config.schema import MAIN, Config
from caption_assets.errors import UsageError
from caption_assets.export.extras import Extras, with_extras
from caption_assets.export.left_out import Counts, left_out
from caption_assets.project import Project
from caption_assets.sql import read_sql
from caption_assets.tables.final import create_final, variant_of
from caption_assets.tables.query import narrowed

_ALL = "all"


@dataclass(frozen=True)
class Choice:
    where: str | None = None
    captioner: str | None = None
    keep_flagged: bool = False
    dedupe: bool = False
    resized: bool = False
    images: bool = True
    variants: tuple[str, ...] = ()  # as they were given


def chosen_variants(
    database: duckdb.DuckDBPyConnection, config: Config, choice: Choice
) -> list[str]:
    """The first one leads: it gives each image's caption, and an image without it is left out."""
    homes = {each.competes_in for each in config.captioners}
    written = [name for name in config.variant_names if name in homes]
    if choice.variants:
        has_main = MAIN in written or not written or len(database.table("final_captions"))
        everything = [*written, MAIN] if has_main else written
        names = (everything if name == _ALL else [name] for name in choice.variants)
        return list(dict.fromkeys(name for each in names for name in each))
    if choice.captioner or MAIN in written or not config.captioners or config.final.use_source_text:
        return [variant_of(config, choice.captioner)]
    if written:
        raise UsageError(
            f"No captioner writes the variant main, which a plain export takes. Give --variant "
            f"{written[0]}"
            + (f", or --variant all for {', '.join(written)}." if written[1:] else ".")
        )
    name = config.captioners[0].name
    raise UsageError(
        "Each captioner has a `schema` or `output = false`, so no image has a final caption. Give "
        f'--captioner {name} to export its replies as captions, or give one variant = "main".'
    )


def choose(
    project: Project,
    database: duckdb.DuckDBPyConnection,
    choice: Choice,
    variants: list[str],
    counts: Counts,
) -> Extras:
    """Fills the temporary tables `final` and `chosen`, and counts what they leave out."""
    config, leading = project.config, variants[0]
    create_final(
        database, project, variants, captioner=choice.captioner, keep_flagged=choice.keep_flagged
    )
    alone = choice.captioner if variant_of(config, choice.captioner) == leading else None
    counts.left_out, counts.advice = left_out(
        database, config, leading, captioner=alone, keep_flagged=choice.keep_flagged
    )
    [(lacking,)] = database.sql(read_sql("export/lacking")).fetchall()
    if lacking:
        counts.advice.append(
            f"{lacking:,} images lack the variant {leading} but have another. The first --variant "
            "decides which images are exported."
        )

    database.execute("set variable first_variant = ?", [leading])
    rows, extras = with_extras(database, config, database.sql(read_sql("export/rows")), variants)
    # As in a captioner's `where`, an answer also goes by its captioner's bare name.
    bare = [name for name in extras.answers if name.lower() not in map(str.lower, rows.columns)]
    named = rows.select(", ".join(["*", *(f'"answers_{name}" as "{name}"' for name in bare)]))
    wanted = narrowed(named, choice.where or "true")
    database.register("wanted", wanted.select(duckdb.StarExpression(exclude=bare)))
    database.execute("create temp table chosen as from wanted order by shard")
    before = len(database.table("chosen"))
    captioned = len(database.sql("from final where variant = getvariable('first_variant')"))
    counts.left_out["by the condition"] = captioned - before
    if choice.dedupe:
        database.execute(read_sql("export/dedupe"))
        counts.left_out["as duplicates"] = before - len(database.table("chosen"))
    return extras
