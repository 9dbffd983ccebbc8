"""What the UI says of each asset and check."""

import contextlib
import functools
import shlex
import textwrap
import warnings
from dataclasses import dataclass

import dagster as dg
import duckdb

from caption_assets.config.schema import CaptionerSettings
from caption_assets.errors import UsageError
from caption_assets.models.catalog import effective
from caption_assets.project import Project
from caption_assets.sql import read_sql
from caption_assets.steps.checks import shard_checks
from caption_assets.steps.progress import Stage
from caption_assets.steps.results import steps
from caption_assets.steps.workspace import Workspace
from caption_assets.store.fingerprints import caption_spec, fingerprint

_ASSETS: dict[Stage, str] = {
    "raw": "raw_shards",
    "resize": "resized_images",
    "caption": "captions",
    "embed": "image_embeddings",
    "score": "scores",
    "merge": "merged_captions",
}


@dataclass(frozen=True)
class Names:
    """A `prefix` keeps them apart from others in someone else's code location."""

    prefix: str = ""

    def of(self, name: str) -> str:
        """For a job, op, schedule, sensor or resource."""
        return f"{self.prefix}_{name}" if self.prefix else name

    def asset(self, stage: Stage, captioner: str | None = None) -> dg.AssetKey:
        return dg.AssetKey([part for part in (self.prefix, _ASSETS[stage], captioner) if part])

    @property
    def quality(self) -> dg.AssetKey:
        return dg.AssetKey([part for part in (self.prefix, "quality_stats") if part])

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


def asset_specs(workspace: Workspace, names: Names) -> list[dg.AssetSpec]:
    """The partitioned ones."""

    def spec(
        key: dg.AssetKey,
        deps: list[dg.AssetSpec],
        version: str,
        about: str,
        kind: str = "parquet",
        **metadata: object,
    ) -> dg.AssetSpec:
        return dg.AssetSpec(
            key,
            deps=[dep.key for dep in deps],
            description=about,
            metadata=metadata,
            code_version=version,
            group_name=names.group,
            kinds={kind},
            partitions_def=names.partitions,
            skippable=True,
        )

    def in_table(asset: dg.AssetSpec, table: str, columns: str, where: str = "") -> dg.AssetSpec:
        """Adds a command that shows its rows, and the columns of the DuckDB table that has them."""
        query = f"select {columns} from {table}{where and f' where {where}'}"
        about = _with_commands(asset.description or "", workspace.project, query)
        schema = _table_schemas()[table]
        # The UI lists "dagster/column_schema" above the preview, which pushes that off the screen.
        previews_captions = "caption" in columns.split(", ")
        if previews_captions:
            about += f"\n\nIts columns: {', '.join(f'`{c.name}`' for c in schema.columns)}."
        label = f"columns_of_{table}" if previews_captions else "dagster/column_schema"
        return asset.replace_attributes(description=about).merge_attributes(
            metadata={"dagster/table_name": table, label: schema}
        )

    about = f"The images of each shard. The job `{names.of('scan')}` looks for changes in them."
    raw = in_table(spec(names.asset("raw"), [], "1", about), "images", "key, label")
    about = "Upright sRGB JPEGs at the configured size. An unreadable file is a rejected row."
    resized = spec(names.asset("resize"), [raw], workspace.resize, about)
    resized = in_table(resized, "images", "key, error", "status = 'rejected'")
    captions = []
    for each in workspace.config.captioners:
        key, version = names.asset("caption", each.name), _settings_version(workspace, each)
        about = "A caption for each image from one model. A shard is resized first if need be."
        asset = spec(
            key, [resized], version, about, "pytorch", model=each.model, prompt=each.prompt
        )
        where = f"captioner = '{each.name}'"
        captions.append(in_table(asset, "captions", "key, caption, error", where))
    embeddings, scores = [], []
    if scorer := workspace.scorer:
        version = fingerprint([scorer.model, scorer.revision, workspace.resize])
        about = "A SigLIP embedding of each image, for scores and `caption-assets search`."
        embeddings = [spec(names.asset("embed"), [resized], version, about, "pytorch")]
        about = "The cosine of each image with each of its captions, and with its source text."
        asset = spec(names.asset("score"), embeddings + captions, version, about, "pytorch")
        scores = [in_table(asset, "captions", "key, captioner, score")]
    version = fingerprint(
        [workspace.merge_version, [each.code_version for each in captions + scores]]
    )
    about = "One row for each image and captioner, also as Parquet in `store/merged`."
    merged = spec(names.asset("merge"), captions + scores or [resized], version, about)
    merged = in_table(merged, "captions", "key, captioner, caption, error")
    return [raw, resized, *captions, *embeddings, *scores, merged]


def quality_spec(project: Project, names: Names) -> dg.AssetSpec:
    tables = ", ".join(f"`{name}`" for name in TABLES)
    about = f"The DuckDB tables: {tables}. Every run rebuilds them."
    return dg.AssetSpec(
        names.quality,
        deps=[names.asset("merge")],
        description=_with_commands(about, project, "select key, caption from final_captions"),
        group_name=names.group,
        kinds={"duckdb"},
        skippable=True,
    )


def check_specs(workspace: Workspace, names: Names) -> list[dg.AssetCheckSpec]:
    """Of the partitioned assets."""
    with warnings.catch_warnings(action="ignore"):  # partitioned checks are in preview
        by_shard = [
            dg.AssetCheckSpec(
                check.name,
                asset=names.asset(check.stage, check.captioner),
                description=check.description,
                partitions_def=names.partitions,
            )
            for check in shard_checks(workspace)
        ]
    return [*by_shard, *(_up_to_date(names.asset(*step)) for step in steps(workspace))]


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
        return {name: table_schema(database, name) for name in ("images", "captions")}


def _settings_version(workspace: Workspace, captioner: CaptionerSettings) -> str:
    """Like the fingerprint, but known before the model is pinned and across all sources."""
    model = workspace.model(captioner)
    labels = {
        name: workspace.label_digests[name] for name, known in workspace.labels.items() if known
    }
    model_type = model.known_type()
    if model_type is None and model.kind == "folder":  # its weights may have been deleted
        with contextlib.suppress(UsageError):  # a run reports that
            model_type = pin.model_type if (pin := workspace.pinned(captioner)) else None
    settings, name = effective(captioner, model_type), f"{model.name}@{model.revision}"
    return fingerprint(caption_spec(settings, name, workspace.config.resize, labels))
