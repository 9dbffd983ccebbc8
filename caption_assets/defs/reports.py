"""From the steps' outcomes to Dagster's events."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import dagster as dg
from dagster._core.definitions.asset_checks.asset_check_evaluation import (
    AssetCheckEvaluationTargetMaterializationData,
)

from caption_assets.defs.specs import TABLES, Names, table_schema
from caption_assets.pipeline.graph import Graph
from caption_assets.project import Project
from caption_assets.steps.base import Check, Finding, States, Step, StepState
from caption_assets.steps.generate import Generate
from caption_assets.steps.merge import check_flagged_rates
from caption_assets.steps.progress import Outcome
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
    rates = {row["captioner"]: row["flagged_rate"] for row in rows if row["ok"]}
    return check_flagged_rates(project.config, rates)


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
    value = f"{len(value):,} bytes" if isinstance(value, bytes) else value
    text = f"{value:.3g}" if isinstance(value, float) else "" if value is None else str(value)
    return _PUNCTUATION.sub(r"\\\1", " ".join(text.split())[:_CELL_LIMIT])


VERSION_TAG = "dagster/data_version"
Log = Callable[[dg.AssetMaterialization | dg.AssetObservation | dg.AssetCheckEvaluation], None]
_MOST_FAILED = 20  # images in one list


def results(states: States) -> States:
    """Those that Dagster hears of: what is done, and what has failed images to show."""
    return {name: state for name, state in states.items() if state.done or state.failed}


class Reporter:
    """Logs a shard's outcomes as materializations, and runs their checks."""

    def __init__(
        self,
        graph: Graph,
        instance: dg.DagsterInstance,
        names: Names,
        log: Log,
        selected: Collection[dg.AssetCheckKey] | None = None,
    ) -> None:
        """It runs the `selected` checks, or all."""
        self._graph = graph
        self._instance = instance
        self._names = names
        self._log = log
        self._limits = {step: [check.description for check in step.checks()] for step in graph}
        self.checks: dict[Step, dict[dg.AssetCheckKey, Check]] = defaultdict(dict)
        for step in graph:
            for check in step.checks():
                key = dg.AssetCheckKey(names.asset(step.name), check.name)
                if selected is None or key in selected:
                    self.checks[step][key] = check
        self.findings: dict[dg.AssetCheckKey, list[str]] = defaultdict(list)  # of failed checks
        self.failed_images: list[dict[str, str]] = []  # the first of each shard

    def versions(self, found: States) -> dict[str, str]:
        """The data version of each of a shard's results, by step.

        It differs when the result must be reported again: when its rows, its settings, its checks'
        limits or its inputs do. Dagster would call it stale after an input's new version.
        """
        versions: dict[str, str] = {}
        for step in self._graph:
            if state := found.get(step.name):
                inputs = [versions.get(each.name) for each in step.upstream]
                parts = [state.version, state.done, step.version, self._limits[step], inputs]
                versions[step.name] = fingerprint(parts)
        return versions

    def report(self, outcome: Outcome, shard: Shard) -> None:
        """A shard that fails is not materialized, which is what marks it as failed."""
        step, found = self._graph[outcome.step], results(self._graph.states(shard))
        asset = self._names.asset(step.name)
        if not outcome.error:
            metadata = {
                "preview": preview(outcome.preview),
                "dagster/partition_row_count": outcome.rows,
                **outcome.figures,
            }
            found = {step.name: StepState(version=outcome.version, done=True), **found}
            tags = {VERSION_TAG: self.versions(found)[step.name], **self._provenance(step, shard)}
            self._log(dg.AssetMaterialization(asset, None, metadata, shard.key, tags))
            self.check(step, shard)
        elif step.name in found and not found[step.name].done:
            tags = {VERSION_TAG: self.versions(found)[step.name]}
            failed = step.failed_images(shard)
            metadata = {**failed_metadata(failed), "failed": len(failed)}
            self._log(dg.AssetObservation(asset, outcome.error, metadata, shard.key, tags))
            if isinstance(step, Generate):
                self.failed_images += failed[:_MOST_FAILED]
            self.check(step, shard, quietly=True)

    def check(self, step: Step, shard: Shard, quietly: bool = False) -> None:
        if not self.checks[step]:
            return
        target = check_target(self._instance, self._names.asset(step.name), shard.key)
        live = self._graph.workspace.is_live(shard)
        for key, check in self.checks[step].items():
            passed, found = check.run(shard) if live else (True, "it has no images")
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

    def _provenance(self, step: Step, shard: Shard) -> dict[str, str]:
        """Without these an event made by hand is never stale, and without the inputs' always."""
        tags = {"dagster/code_version": str(step.version)}
        for asset in (self._names.asset(each.name) for each in step.upstream):
            latest = self._instance.get_latest_data_version_record(asset, False, shard.key)
            event = latest and latest.asset_materialization
            version = (event.tags or {}).get(VERSION_TAG) if event else None
            name = asset.to_user_string()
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
