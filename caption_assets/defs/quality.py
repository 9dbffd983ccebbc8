"""What the UI shows of the DuckDB tables, as the asset `quality_stats`."""

from typing import Any

import dagster as dg

from caption_assets.defs.previews import preview
from caption_assets.defs.specs import TABLES, table_schema
from caption_assets.project import Project
from caption_assets.stages.checks import Finding, few_flagged
from caption_assets.stages.tables.query import connect, records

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
