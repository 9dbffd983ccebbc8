"""Chooses the final captions: for the tables, or anew under an export's options."""

from collections.abc import Sequence

import duckdb
import pyarrow as pa

from caption_assets.config.schema import MAIN, Config
from caption_assets.errors import UsageError
from caption_assets.project import Project
from caption_assets.sql import read_sql, set_variables
from caption_assets.tables.variants import variant_rules

_FINAL = pa.struct([("caption", pa.string()), ("flags", pa.list_(pa.string()))])


def create_final(
    database: duckdb.DuckDBPyConnection,
    project: Project,
    variants: Sequence[str],
    *,
    captioner: str | None = None,
    keep_flagged: bool = False,
) -> None:
    """Makes two temporary tables or views on a connection to the tables, which may be read-only.

    `final` has the columns of `final_variants`, and the rows of these variants. `disqualified` has
    `variant`, `image_id`, `captioner` and `flags`: for each image that lacks a final caption in a
    variant, its captions there, each with just the flags that disqualify it.

    A `captioner` is the only one in `variant_of` it, which must be among `variants`. The other
    variants stay as they are.
    """
    config = project.config
    for name in variants:
        if name not in config.variant_names:
            choices = ", ".join(config.variant_names)
            raise UsageError(f"There is no variant {name!r}. Choose from {choices}.")
    if captioner and (own := variant_of(config, captioner)) not in variants:
        raise UsageError(
            f"The captioner {captioner} belongs to the variant {own}. Add `--variant {own}`, or "
            "leave --captioner out."
        )
    chooser = Chooser(database, project, captioner=captioner, keep_flagged=keep_flagged)
    if captioner or keep_flagged:
        database.execute("create temp table final as from final_variants limit 0")
        chooser.insert("final", variants)
    else:
        set_variables(database, final_variants=list(variants))
        database.execute(read_sql("tables/final_view"))
    database.execute(read_sql("tables/disqualified_table"))
    for name in variants:
        chooser.run("disqualified", name)


def variant_of(config: Config, captioner: str | None) -> str:
    """The variant under which a captioner is exported: its own, or else `main`."""
    homes = {each.name: each.competes_in for each in config.captioners}
    if captioner is not None and captioner not in homes:
        raise UsageError(f"There is no captioner {captioner!r}. Choose from {', '.join(homes)}.")
    return homes.get(captioner or "") or MAIN


class Chooser:
    """Runs candidates.sql and what reads it, one variant at a time.

    It gives the connection a function, so make only one for each, and outside any transaction.
    """

    def __init__(
        self,
        database: duckdb.DuckDBPyConnection,
        project: Project,
        *,
        captioner: str | None = None,
        keep_flagged: bool = False,
    ) -> None:
        self._database, self._config, self._captioner = database, project.config, captioner
        self._rules = rules = {each.name: each for each in variant_rules(project)}

        def apply_rules(variant: pa.Array, texts: pa.Array, flags: pa.Array) -> pa.Array:
            finals = rules[variant[0].as_py()].apply(texts.to_pylist(), flags.to_pylist())
            return pa.array(finals, _FINAL)

        database.create_function(  # type: ignore[call-overload]
            "apply_rules",
            apply_rules,
            ["varchar", "varchar", "varchar[]"],
            "struct(caption varchar, flags varchar[])",
            type="arrow",
            side_effects=True,  # so that it is called once for a row
        )
        database.execute(read_sql("tables/openers"))
        set_variables(
            database,
            keep_flagged=keep_flagged,
            mismatch_below=project.config.flags.mismatch_below,
            strip_openers=project.config.final.strip_openers,
        )

    def insert(self, table: str, variants: Sequence[str], prefix: str = "") -> None:
        """Adds the final captions of `<prefix>images`, from `<prefix>captions`, to a table."""
        columns = ", ".join(self._database.table(table).columns)
        for name in variants:
            self.run("final", name, table=table, columns=columns, prefix=prefix)

    def run(self, file: str, variant: str, **fragments: str) -> None:
        """`fragments` are our own SQL, and never a user's text."""
        config, captioner, rules = self._config, self._captioner, self._rules[variant]
        members = [each.name for each in config.captioners if each.competes_in == variant]
        alone = captioner is not None and variant_of(config, captioner) == variant
        # One that is in no variant may write JSON or a mere "yes", so its replies go as they are.
        as_they_are = alone and captioner not in members
        rules.require_usable()  # here, as DuckDB would wrap the error of a function
        set_variables(
            self._database,
            variant=variant,
            competitors=[captioner] if alone else members,
            use_edits=not as_they_are,
            use_source_text=config.final.use_source_text and variant == MAIN and not alone,
            rewrites=rules.rewrites and not as_they_are,
            starts_sentence=rules.wording.prefix_is_a_sentence or as_they_are,
            disqualifying=rules.disqualifying,
        )
        candidates = read_sql("tables/candidates")
        self._database.execute(
            read_sql(f"tables/{file}").format(candidates=candidates, **fragments)
        )
