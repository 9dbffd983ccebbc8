"""From the stages' outcomes to Dagster's events."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import dagster as dg
from dagster._core.definitions.asset_checks.asset_check_evaluation import (
    AssetCheckEvaluationTargetMaterializationData,
)

from caption_assets.defs.specs import TABLES, Names, asset_specs, table_schema
from caption_assets.project import Project
from caption_assets.steps.checks import Check, Finding, few_flagged, shard_checks
from caption_assets.steps.progress import Outcome
from caption_assets.steps.results import Result, Step, failed_images, results, steps
from caption_assets.steps.workspace import Workspace
from caption_assets.store.fingerprints import fingerprint
from caption_assets.store.store import Shard
from caption_assets.tables.query import connect, records

_CAPTIONS = "select key, caption, chosen_from from final_captions limit 5"
_FAILED = "select key, captioner, error from captions where status = 'failed' limit 20"
_REJECTED = "select key, error from images where status = 'rejected' limit 20"
_QUALITY = "select captioner, ok, failed, pending, flagged_rate, mean_score from quality"


def tables_metadata(project: Project) -> dict[str, Any]:
    queries = {
        "final_captions": _CAPTIONS,
        "failed_images": _FAILED,
        "rejected_images": _REJECTED,
        "quality": _QUALITY,
    }
    with connect(project) as database:
        rows = {name: database.sql(q).to_arrow_table().to_pylist() for name, q in queries.items()}
        # Not as "dagster/column_schema", whose long list would push the captions off the screen.
        columns = {f"columns_of_{name}": table_schema(database, name) for name in TABLES}
    return {
        **{name: preview(each) for name, each in rows.items() if each},
        "captions": sum(row["ok"] for row in rows["quality"]),
        "database": dg.MetadataValue.path(project.database),
        **columns,
    }


def flagged_rate(project: Project) -> Finding:
    rows = records(project, _QUALITY)
    return few_flagged(project.config, {r["captioner"]: r["flagged_rate"] for r in rows if r["ok"]})


_PUNCTUATION = re.compile(r"([!-/:-@\[-`{-~])")
_CELL_LIMIT = 300
_INLINE_LIMIT = 1000  # the UI hides longer Markdown behind a link


def preview(rows: Sequence[Mapping[str, object]]) -> dg.MetadataValue:
    """As many of the first rows as the UI shows without a click."""
    count = len(rows)
    while count > 1 and len(markdown_table(rows[:count])) >= _INLINE_LIMIT:
        count -= 1
    return dg.MetadataValue.md(markdown_table(rows[:count]))


def markdown_table(rows: Sequence[Mapping[str, object]]) -> str:
    if not rows:
        return "No rows."
    lines = [map(_cell, rows[0]), ["---"] * len(rows[0]), *(map(_cell, r.values()) for r in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _cell(value: object) -> str:
    text = f"{value:.3g}" if isinstance(value, float) else "" if value is None else str(value)
    return _PUNCTUATION.sub(r"\\\1", " ".join(text.split())[:_CELL_LIMIT])


VERSION_TAG = "dagster/data_version"
Log = Callable[[dg.AssetMaterialization | dg.AssetObservation | dg.AssetCheckEvaluation], None]
_MOST_FAILED = 20  # images in one list


class Reporter:
    def __init__(
        self,
        workspace: Workspace,
        instance: dg.DagsterInstance,
        names: Names,
        log: Log,
        selected: Collection[dg.AssetCheckKey] | None = None,
    ) -> None:
        """It runs the `selected` checks, or all."""
        self._workspace = workspace
        self._instance = instance
        self._names = names
        self._log = log
        self._specs = {spec.key: spec for spec in asset_specs(workspace, names)}
        self._steps = steps(workspace)
        self._limits: dict[Step, list[str]] = defaultdict(list)
        self.checks: dict[Step, dict[dg.AssetCheckKey, Check]] = defaultdict(dict)
        for check in shard_checks(workspace):
            step = (check.stage, check.captioner)
            key = dg.AssetCheckKey(names.asset(*step), check.name)
            self._limits[step].append(check.description)
            if selected is None or key in selected:
                self.checks[step][key] = check
        self.findings: dict[dg.AssetCheckKey, list[str]] = defaultdict(list)  # of failed checks
        self.failed_images: list[dict[str, str]] = []  # the first of each shard

    def versions(self, found: Mapping[Step, Result]) -> dict[Step, str]:
        """The data version of each of a shard's results.

        It differs when the result must be reported again: when its rows, its settings, its checks'
        limits or its inputs do. Dagster would call it stale after an input's new version.
        """
        by_asset: dict[dg.AssetKey, str] = {}
        for step in self._steps:
            if result := found.get(step):
                spec = self._specs[self._names.asset(*step)]
                inputs = [by_asset.get(dep.asset_key) for dep in spec.deps]
                parts = [result.version, result.done, spec.code_version, self._limits[step], inputs]
                by_asset[spec.key] = fingerprint(parts)
        return {step: by_asset[self._names.asset(*step)] for step in found}

    def report(self, outcome: Outcome, shard: Shard) -> None:
        """A shard that fails is not materialized, which is what marks it as failed."""
        step = (outcome.stage, outcome.captioner)
        asset, found = self._names.asset(*step), results(self._workspace, shard)
        if not outcome.error:
            metadata = {
                "preview": preview(outcome.preview),
                "dagster/partition_row_count": outcome.rows,
                **outcome.figures,
            }
            version = self.versions({step: Result(outcome.version), **found})[step]
            tags = {VERSION_TAG: version, **self._provenance(asset, shard)}
            self._log(dg.AssetMaterialization(asset, None, metadata, shard.key, tags))
            self.check(step, shard)
        elif step in found and not found[step].done:
            tags = {VERSION_TAG: self.versions(found)[step]}
            failed = self._failed(shard, outcome.captioner)
            metadata = {**failed_metadata(failed), "failed": len(failed)}
            self._log(dg.AssetObservation(asset, outcome.error, metadata, shard.key, tags))
            if outcome.captioner:
                self.failed_images += failed[:_MOST_FAILED]
            self.check(step, shard, quietly=True)

    def check(self, step: Step, shard: Shard, quietly: bool = False) -> None:
        if not self.checks[step]:
            return
        target = check_target(self._instance, self._names.asset(*step), shard.key)
        for key, check in self.checks[step].items():
            passed, found = check.run(self._workspace, shard)
            if not passed and not quietly:
                self.findings[key].append(f"in shard {shard.key}, {found}")
            self._log(
                dg.AssetCheckEvaluation(
                    key.asset_key,
                    key.name,
                    passed,
                    target_materialization_data=target,
                    description=found,
                    partition=shard.key,
                )
            )

    def summary(self, key: dg.AssetCheckKey) -> str:
        """What a failed check found."""
        first, *others = self.findings[key]
        return f"{first} (it fails in {len(others) + 1:,} shards)" if others else first

    def sum_up(self, key: dg.AssetCheckKey, shards: int) -> None:
        """Logs one result for all the shards that were checked."""
        failed = key in self.findings
        self._log(
            dg.AssetCheckEvaluation(
                key.asset_key,
                key.name,
                not failed,
                target_materialization_data=check_target(self._instance, key.asset_key),
                description=self.summary(key) if failed else f"it passes in {shards:,} shards",
            )
        )

    def _failed(self, shard: Shard, name: str | None) -> list[dict[str, str]]:
        """The images that this captioner, or any, failed on."""
        return [
            {"key": key, "captioner": captioner.name, "error": error}
            for captioner in self._workspace.config.captioners
            if name in (None, captioner.name)
            for key, error in failed_images(self._workspace, captioner, shard).items()
        ]

    def _provenance(self, asset: dg.AssetKey, shard: Shard) -> dict[str, str]:
        """Without these an event made by hand is never stale, and without the inputs' always."""
        spec = self._specs[asset]
        tags = {"dagster/code_version": spec.code_version or ""}
        for dep in spec.deps:
            latest = self._instance.get_latest_data_version_record(dep.asset_key, False, shard.key)
            event = latest and latest.asset_materialization
            version = (event.tags or {}).get(VERSION_TAG) if event else None
            name = dep.asset_key.to_user_string()
            tags[f"dagster/input_data_version/{name}"] = version or "NULL"
            tags[f"dagster/input_event_pointer/{name}"] = (
                str(latest.storage_id) if latest else "NULL"
            )
        return tags


def failed_metadata(images: list[dict[str, str]]) -> dict[str, Any]:
    table = markdown_table(images[:_MOST_FAILED])
    return {"failed_images": dg.MetadataValue.md(table)}


def check_target(
    instance: dg.DagsterInstance, asset: dg.AssetKey, shard: str | None = None
) -> AssetCheckEvaluationTargetMaterializationData | None:
    """The UI shows a check's result only if it names the latest materialization."""
    latest = instance.get_latest_data_version_record(asset, False, shard)
    if latest is None:
        return None
    return AssetCheckEvaluationTargetMaterializationData(
        storage_id=latest.storage_id, run_id=latest.run_id, timestamp=latest.timestamp
    )
