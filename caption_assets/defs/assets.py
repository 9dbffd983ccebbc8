"""raw_shards -> resized_images -> captions/<name> -> merged_captions -> quality_stats

The partitioned assets are one step that reports each asset and shard as it lands and fails last.
As separate steps, one bad shard would fail every partition downstream of it. Any Output or
MaterializeResult would instead mark the run's whole range as done.
"""

from collections.abc import Iterator
from contextlib import closing
from typing import Any

import dagster as dg

from caption_assets.config.schema import Captioner
from caption_assets.defs.instance import mark_owner
from caption_assets.defs.previews import markdown_table
from caption_assets.defs.resources import ComputeResource, LoggedProgress
from caption_assets.project import Project
from caption_assets.stages.pipeline import Selection, process
from caption_assets.stages.progress import Outcome, Progress
from caption_assets.stages.recipe import Recipe
from caption_assets.stages.sql import read_sql
from caption_assets.stages.stats import build_tables
from caption_assets.store.fingerprints import caption_spec, fingerprint

SHARDS = "shards"
POOL = "gpu"
GROUP = "caption_assets"
RAW = dg.AssetKey("raw_shards")
RESIZED = dg.AssetKey("resized_images")
MERGED = dg.AssetKey("merged_captions")
QUALITY = dg.AssetKey("quality_stats")


def captions_key(name: str) -> dg.AssetKey:
    return dg.AssetKey(["captions", name])


def build_assets(
    project: Project, listener: Progress
) -> tuple[dg.AssetsDefinition, dg.AssetsDefinition]:
    specs = _specs(Recipe(project))
    code_versions = {spec.key: spec.code_version for spec in specs}

    @dg.multi_asset(
        name="process_shards",
        specs=specs,
        can_subset=True,
        backfill_policy=dg.BackfillPolicy.multi_run(project.config.compute.shards_per_run),
        pool=POOL,
    )
    def process_shards(
        context: dg.AssetExecutionContext, compute: ComputeResource
    ) -> Iterator[dg.AssetMaterialization]:
        mark_owner(context.instance, context.run.run_id)
        recipe = Recipe(project)
        progress = LoggedProgress(context.log, listener)
        keys, chosen = set(context.partition_keys), context.selected_asset_keys
        shards = [shard for shard in recipe.store.shards() if shard.key in keys]
        captioners = tuple(c for c in recipe.config.captioners if captions_key(c.name) in chosen)
        selection = Selection(RAW in chosen, RESIZED in chosen, captioners, MERGED in chosen)
        problems = [f"Shard {key} is not in the store" for key in keys - {s.key for s in shards}]
        outcomes = process(recipe, shards, selection, compute.over(recipe.config.compute), progress)
        try:
            with closing(outcomes):
                for outcome in outcomes:
                    progress.outcome(outcome)
                    if outcome.error:
                        problems.append(outcome.problem())
                    else:
                        yield _materialization(outcome, code_versions)
        finally:
            quality = build_tables(recipe, progress)  # after a failed or cancelled run too
        yield dg.AssetMaterialization(QUALITY, metadata=_quality_metadata(project, quality))
        if problems:
            more = f"\nand {len(problems) - 20} more" if len(problems) > 20 else ""
            raise dg.Failure("\n".join(problems[:20]) + more, allow_retries=False)

    @dg.asset(key=QUALITY, deps=[MERGED], group_name=GROUP, kinds={"duckdb"})
    def quality_stats(context: dg.AssetExecutionContext) -> dg.MaterializeResult:
        """The DuckDB tables: images, captions, quality and final_captions.

        Every run of the assets above rebuilds them too.
        """
        quality = build_tables(Recipe(project), LoggedProgress(context.log, listener))
        return dg.MaterializeResult(metadata=_quality_metadata(project, quality))

    return process_shards, quality_stats


def _specs(recipe: Recipe) -> list[dg.AssetSpec]:
    partitions = dg.DynamicPartitionsDefinition(name=SHARDS)

    def spec(
        key: dg.AssetKey, deps: list[dg.AssetKey], version: str, kind: str, description: str
    ) -> dg.AssetSpec:
        return dg.AssetSpec(
            key,
            deps=deps,
            description=description,
            code_version=version,
            group_name=GROUP,
            kinds={kind},
            partitions_def=partitions,
            skippable=True,
        )

    captions = [
        spec(
            captions_key(captioner.name),
            [RESIZED],
            _settings_version(recipe, captioner),
            "pytorch",
            "A caption for each image from one model, made by torchrun workers.",
        ).merge_attributes(metadata={"model": captioner.model, "prompt": captioner.prompt})
        for captioner in recipe.config.captioners
    ]
    return [
        spec(RAW, [], "1", "parquet", "The images of each shard. The `scan` job adds shards."),
        spec(
            RESIZED,
            [RAW],
            recipe.resize,
            "parquet",
            "Upright sRGB JPEGs at the configured size. An unreadable file is a rejected row.",
        ),
        *captions,
        spec(
            MERGED,
            [caption.key for caption in captions] or [RESIZED],
            fingerprint([read_sql("merge"), [c.code_version for c in captions]]),
            "parquet",
            "One row for each image and captioner, in `store/merged`.",
        ),
    ]


def _settings_version(recipe: Recipe, captioner: Captioner) -> str:
    """Like the fingerprint, but known before the model is pinned and across all sources."""
    model = recipe.model(captioner)
    labels = {name: recipe.label_digests[name] for name, known in recipe.labels.items() if known}
    name = f"{model.name}@{model.revision}"
    return fingerprint(caption_spec(captioner, name, recipe.config.resize, labels))


def _materialization(
    outcome: Outcome, code_versions: dict[dg.AssetKey, str | None]
) -> dg.AssetMaterialization:
    if outcome.captioner:
        key = captions_key(outcome.captioner)
    else:
        key = {"raw": RAW, "resize": RESIZED, "merge": MERGED}[outcome.stage]
    return dg.AssetMaterialization(
        key,
        partition=outcome.shard,
        metadata={
            "dagster/partition_row_count": outcome.rows,
            **outcome.figures,
            "preview": dg.MetadataValue.md(markdown_table(outcome.preview)),
        },
        # An event that is made by hand goes stale only if it has these.
        tags={
            "dagster/code_version": code_versions[key] or "",
            "dagster/data_version": outcome.version,
        },
    )


def _quality_metadata(project: Project, quality: list[dict[str, Any]]) -> dict[str, Any]:
    return {
        "database": dg.MetadataValue.path(project.database),
        "captions": sum(row["ok"] for row in quality),
        "quality": dg.MetadataValue.md(markdown_table(quality)),
    }
