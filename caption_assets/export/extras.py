"""The columns that an export gains from several variants, and from answers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import duckdb
import pyarrow as pa

from caption_assets.config.schema import MAIN, Config
from caption_assets.sql import read_sql

_DTYPES = {pa.int64(): "int64", pa.float64(): "float64", pa.bool_(): "bool"}


@dataclass(frozen=True)
class Extras:
    variants: tuple[str, ...] = ()  # all that are exported, the leading one first
    answers: tuple[str, ...] = ()  # the captioners that have a schema
    schema: pa.Schema = pa.schema([])  # noqa: RUF009 - it is immutable

    @property
    def features(self) -> dict[str, Any]:
        """In the form of `RECORD`."""
        return {field.name: _feature(field.type) for field in self.schema}

    @property
    def variant_cell(self) -> dict[str, str]:
        """A CSV's column `variant`, without which `edit` would take its captions for main's."""
        return {} if self.variants[:1] in ((), (MAIN,)) else {"variant": self.variants[0]}

    @property
    def cell_features(self) -> dict[str, str]:
        """Those of a CSV. pandas reads no blank as an integer or a boolean."""
        kinds = self.features
        kinds |= {name: kinds[column][field] for name, (column, field) in self.fields().items()}
        kinds |= dict.fromkeys(self.variant_cell, "string")
        return {
            name: "float64" if kind in ("int64", "float64") else "string"
            for name, kind in kinds.items()
            if name.removeprefix("answers_") not in self.answers or not name.startswith("answers_")
        }

    @property
    def flags(self) -> list[str]:
        """The columns that are lists of flags, and so text in Parquet and CSV."""
        return [name for name in self.schema.names if name.startswith("flags_")]

    def fields(self) -> dict[str, tuple[str, str]]:
        """Each answer's field by its name in a CSV, with its column and its name there."""
        return {
            f"answers_{name}.{field.name}": (f"answers_{name}", field.name)
            for name in self.answers
            for field in self.schema.field(f"answers_{name}").type
        }


def with_extras(
    database: duckdb.DuckDBPyConnection,
    config: Config,
    rows: duckdb.DuckDBPyRelation,
    variants: Sequence[str],
) -> tuple[duckdb.DuckDBPyRelation, Extras]:
    """Adds `caption_<variant>` and the like, and a struct `answers_<captioner>` of each answer."""
    answers = tuple(each.name for each in config.captioners if each.schema is not None)
    # Variants and captioners are named with letters, digits and _ alone.
    parts = [read_sql("export/variant").format(name=name) for name in variants if len(variants) > 1]
    parts += [read_sql("export/answers").format(name=name) for name in answers]
    before = len(rows.columns)
    for number, part in enumerate(parts):
        rows = rows.join(database.sql(part).set_alias(f"extra_{number}"), "image_id", "left")
        rows = rows.select("*").set_alias("rows")
    schema = rows.limit(0).to_arrow_table().schema
    return rows, Extras(tuple(variants), answers, pa.schema(list(schema)[before:]))


def _feature(kind: pa.DataType) -> Any:
    if pa.types.is_struct(kind):
        return {field.name: _feature(field.type) for field in kind}
    return [_feature(kind.value_type)] if pa.types.is_list(kind) else _DTYPES.get(kind, "string")
