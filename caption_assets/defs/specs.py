"""What the UI says of each asset and check."""

import functools
import shlex
import textwrap
import warnings
from dataclasses import dataclass

import dagster as dg
import duckdb

from caption_assets.pipeline.graph import Graph
from caption_assets.project import Project
from caption_assets.sql import read_sql
from caption_assets.steps.base import Step
from caption_assets.steps.merge import Merge


@dataclass(frozen=True)
class Names:
    """A `prefix` keeps them apart from others in someone else's code location."""

    prefix: str = ""

    def of(self, name: str) -> str:
        """For a job, op, schedule, sensor or resource."""
        return f"{self.prefix}_{name}" if self.prefix else name

    def asset(self, step: str) -> dg.AssetKey:
        return dg.AssetKey([part for part in (self.prefix, *step.split("/")) if part])

    @property
    def quality(self) -> dg.AssetKey:
        return self.asset("quality_stats")

    @property
    def group(self) -> str:
        return self.prefix or "caption_assets"

    @property
    def shards(self) -> str:
        return self.of("shards")

    @property
    def partitions(self) -> dg.DynamicPartitionsDefinition:
        return dg.DynamicPartitionsDefinition(name=self.shards)


OWN = Names()  # in the project's own Dagster instance


UP_TO_DATE, FLAGGED_RATE = "up_to_date", "flagged_rate"
TABLES = ("final_captions", "captions", "images", "quality")


def asset_specs(graph: Graph, names: Names) -> list[dg.AssetSpec]:
    """One partitioned asset for each step."""
    return [_asset_spec(step, names) for step in graph]


def _asset_spec(step: Step, names: Names) -> dg.AssetSpec:
    about, metadata = step.description, step.metadata
    if step.query:
        table, columns, where = step.query
        query = f"select {columns} from {table}{where and f' where {where}'}"
        about, schema = (
            _with_commands(about, step.workspace.project, query),
            _table_schemas()[table],
        )
        label = "dagster/column_schema"
        if "caption" in columns.split(", "):  # the UI's list would push the preview off the screen
            about += f"\n\nIts columns: {', '.join(f'`{c.name}`' for c in schema.columns)}."
            label = f"columns_of_{table}"
        metadata |= {"dagster/table_name": table, label: schema}
    return dg.AssetSpec(
        names.asset(step.name),
        deps=[names.asset(each.name) for each in step.upstream],
        description=about,
        metadata=metadata,
        code_version=str(step.version),
        group_name=names.group,
        kinds={step.kind},
        partitions_def=names.partitions,
        skippable=True,
    )


def quality_spec(project: Project, names: Names) -> dg.AssetSpec:
    tables = ", ".join(f"`{name}`" for name in TABLES)
    about = f"The DuckDB tables: {tables}. Every run brings them up to date."
    about += " `caption-assets review` shows every image with its captions, to be corrected."
    about += " `caption-assets evaluate` compares the captioners in them with reference captions."
    return dg.AssetSpec(
        names.quality,
        deps=[names.asset(Merge.name)],
        description=_with_commands(about, project, "select key, caption from final_captions"),
        group_name=names.group,
        kinds={"duckdb"},
        skippable=True,
    )


def check_specs(graph: Graph, names: Names) -> list[dg.AssetCheckSpec]:
    """Of the partitioned assets."""
    with warnings.catch_warnings(action="ignore"):  # partitioned checks are in preview
        by_shard = [
            dg.AssetCheckSpec(
                check.name,
                asset=names.asset(step.name),
                description=check.description,
                partitions_def=names.partitions,
            )
            for step in graph
            for check in step.checks()
        ]
    return [*by_shard, *(_up_to_date(names.asset(step.name)) for step in graph)]


def quality_check_specs(names: Names) -> list[dg.AssetCheckSpec]:
    about = "As for a shard, but of all, and with `duplicate`."
    flagged = dg.AssetCheckSpec(FLAGGED_RATE, asset=names.quality, description=about)
    return [flagged, _up_to_date(names.quality)]


def _up_to_date(asset: dg.AssetKey) -> dg.AssetCheckSpec:
    about = "`caption-assets status` has no work left for it, under today's captions.toml."
    return dg.AssetCheckSpec(UP_TO_DATE, asset=asset, description=about)


def _with_commands(about: str, project: Project, query: str) -> str:
    """As an indented block of Markdown, which no folder's name can end."""
    where = shlex.quote(str(project.folder))
    command = f'caption-assets sql "{query} limit 20" \\\n  --project {where}'
    return f"{about}\n\n{textwrap.indent(command, '    ')}"


def table_schema(database: duckdb.DuckDBPyConnection, name: str) -> dg.TableSchema:
    """The key and the caption come first."""
    table = database.table(name)
    columns = map(dg.TableColumn, table.columns, map(str, table.types))
    return dg.TableSchema(sorted(columns, key=lambda c: c.name not in ("key", "caption")))


@functools.cache
def _table_schemas() -> dict[str, dg.TableSchema]:
    with duckdb.connect() as database:
        database.execute(read_sql("tables/tables"))
        return {name: table_schema(database, name) for name in ("images", "captions", "claims")}
