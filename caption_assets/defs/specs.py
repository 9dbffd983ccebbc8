"""What the UI says of each asset and check."""

import contextlib
import functools
import shlex
import textwrap
import warnings

import dagster as dg
import duckdb

from caption_assets.config.schema import CaptionerSettings
from caption_assets.defs.names import Names
from caption_assets.errors import UsageError
from caption_assets.models.catalog import effective
from caption_assets.project import Project
from caption_assets.stages.checks import shard_checks
from caption_assets.stages.recipe import Recipe
from caption_assets.stages.results import steps
from caption_assets.stages.sql import read_sql
from caption_assets.store.fingerprints import caption_spec, fingerprint

UP_TO_DATE, FLAGGED_RATE = "up_to_date", "flagged_rate"


def asset_specs(recipe: Recipe, names: Names) -> list[dg.AssetSpec]:
    """The partitioned ones."""

    def spec(
        key: dg.AssetKey,
        deps: list[dg.AssetSpec],
        version: str,
        about: str,
        table: str | None = None,
        query: str = "",
        kind: str = "parquet",
    ) -> dg.AssetSpec:
        """`table` is the DuckDB table that has its rows, and `query` shows some of them."""
        columns = {
            "dagster/table_name": table,
            "dagster/column_schema": _table_schemas().get(table),
        }
        return dg.AssetSpec(
            key,
            deps=[dep.key for dep in deps],
            description=_with_commands(about, recipe.project, query) if table else about,
            metadata=columns if table else {},
            code_version=version,
            group_name=names.group,
            kinds={kind},
            partitions_def=names.partitions,
            skippable=True,
        )

    about = (
        f"The images of each shard. The job `{names.of('scan')}` looks for new, changed and "
        "removed ones."
    )
    raw = spec(names.asset("raw"), [], "1", about, "images", "select key, label from images")
    about = "Upright sRGB JPEGs at the configured size. An unreadable file is a rejected row."
    query = "select key, error from images where status = 'rejected'"
    resized = spec(names.asset("resize"), [raw], recipe.resize, about, "images", query)
    captions = [
        spec(
            names.asset("caption", captioner.name),
            [resized],
            _settings_version(recipe, captioner),
            "A caption for each image from one model. A shard is resized first if need be.",
            "captions",
            f"select key, caption, error from captions where captioner = '{captioner.name}'",
            "pytorch",
        ).merge_attributes(metadata={"model": captioner.model, "prompt": captioner.prompt})
        for captioner in recipe.config.captioners
    ]
    embeddings, scores = [], []
    if scorer := recipe.scorer:
        version = fingerprint([scorer.model, scorer.revision, recipe.resize])
        about = "A SigLIP embedding of each image, for scores and `caption-assets search`."
        embeddings = [spec(names.asset("embed"), [resized], version, about, kind="pytorch")]
        about = "The cosine of each image with each of its captions, and with its source text."
        deps, query = embeddings + captions, "select key, caption, score from captions"
        scores = [spec(names.asset("score"), deps, version, about, "captions", query, "pytorch")]
    merged = spec(
        names.asset("merge"),
        captions + scores or [resized],
        fingerprint([recipe.merge_version, [each.code_version for each in captions + scores]]),
        "One row for each image and captioner, also as Parquet in `store/merged`.",
        "captions",
        "select key, captioner, caption, error from captions",
    )
    return [raw, resized, *captions, *embeddings, *scores, merged]


def quality_spec(project: Project, names: Names) -> dg.AssetSpec:
    about = (
        "The DuckDB tables: `final_captions`, `captions`, `images` and `quality`. "
        "Every run of the assets above rebuilds them too."
    )
    queries = ("select key, caption from final_captions", "from quality")
    return dg.AssetSpec(
        names.quality,
        deps=[names.asset("merge")],
        description=_with_commands(about, project, *queries),
        metadata={"dagster/table_name": "quality"},
        group_name=names.group,
        kinds={"duckdb"},
        skippable=True,
    )


def check_specs(recipe: Recipe, names: Names) -> list[dg.AssetCheckSpec]:
    """Of the partitioned assets."""
    with warnings.catch_warnings(action="ignore"):  # partitioned checks are in preview
        by_shard = [
            dg.AssetCheckSpec(
                check.name,
                asset=names.asset(check.stage, check.captioner),
                description=check.description,
                partitions_def=names.partitions,
            )
            for check in shard_checks(recipe)
        ]
    return [*by_shard, *(_up_to_date(names.asset(*step)) for step in steps(recipe))]


def quality_check_specs(names: Names) -> list[dg.AssetCheckSpec]:
    about = "As for a shard, but of all, and with `duplicate`."
    flagged = dg.AssetCheckSpec(FLAGGED_RATE, asset=names.quality, description=about)
    return [flagged, _up_to_date(names.quality)]


def _up_to_date(asset: dg.AssetKey) -> dg.AssetCheckSpec:
    about = "`caption-assets status` has no work left for it, under today's captions.toml."
    return dg.AssetCheckSpec(UP_TO_DATE, asset=asset, description=about)


def _with_commands(about: str, project: Project, *queries: str) -> str:
    """As an indented block of Markdown, which no folder's name can end."""
    where = shlex.quote(str(project.folder))
    lines = "\n".join(f'caption-assets sql "{q} limit 20" --project {where}' for q in queries)
    return f"{about}\n\n{textwrap.indent(lines, '    ')}"


def table_schema(database: duckdb.DuckDBPyConnection, name: str) -> dg.TableSchema:
    """The key and the caption come first."""
    table = database.table(name)
    columns = map(dg.TableColumn, table.columns, map(str, table.types))
    return dg.TableSchema(sorted(columns, key=lambda c: c.name not in ("key", "caption")))


@functools.cache
def _table_schemas() -> dict[str | None, dg.TableSchema]:
    with duckdb.connect() as database:
        database.execute(read_sql("tables"))
        return {name: table_schema(database, name) for name in ("images", "captions")}


def _settings_version(recipe: Recipe, captioner: CaptionerSettings) -> str:
    """Like the fingerprint, but known before the model is pinned and across all sources."""
    model = recipe.model(captioner)
    labels = {name: recipe.label_digests[name] for name, known in recipe.labels.items() if known}
    model_type = model.known_type()
    if model_type is None and model.kind == "folder":  # its weights may have been deleted
        with contextlib.suppress(UsageError):  # a run reports that
            model_type = pin.model_type if (pin := recipe.pinned(captioner)) else None
    settings, name = effective(captioner, model_type), f"{model.name}@{model.revision}"
    return fingerprint(caption_spec(settings, name, recipe.config.resize, labels))
