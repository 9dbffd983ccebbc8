"""A shard's rows of the `images` table."""

import pyarrow as pa
import pyarrow.compute as pc

from caption_assets.steps.base import States, live_rows
from caption_assets.steps.resize import Resize
from caption_assets.steps.score import Score
from caption_assets.steps.workspace import Workspace
from caption_assets.store import schemas
from caption_assets.store.parquet import tuples
from caption_assets.store.scores import text_id
from caption_assets.store.store import Shard, shard_file


def stored_scores(workspace: Workspace, shard: Shard, states: States) -> pa.Table:
    if Score.name not in states or (scores := workspace.scores(shard)) is None:
        return schemas.SCORES.empty_table().select(Score.columns)
    if states[Score.name].current:
        return workspace.files.read_table(scores.file, Score.columns)
    return scores.table(folded=False).select(Score.columns)


def image_rows(workspace: Workspace, shard: Shard, states: States, scores: pa.Table) -> pa.Table:
    """They are pending until the shard is resized."""
    members, names = (
        workspace.files.read_table(shard_file(shard.key)),
        workspace.labels[shard.source],
    )
    columns = {field.name: pa.nulls(shard.size, field.type) for field in schemas.IMAGES}
    columns |= {name: members[name] for name in ("image_id", "key", "source_text", "metadata")}
    columns |= {
        "source": pa.repeat(shard.source, shard.size),
        "shard": pa.repeat(shard.key, shard.size),
        "status": pa.repeat("pending", shard.size),
        "label": [names.get(label, label) for label in members["label"].to_pylist()],
    }
    if states[Resize.name].current:
        wanted = ["status", "error", "width", "height", "content_hash", "phash"]
        resized = workspace.files.read_table(workspace.resized_file(shard), wanted)
        columns |= {name: resized[name] for name in resized.column_names}
    if len(scores) and members["source_text"].null_count < shard.size:
        known = {
            id: dict(zip(texts or (), values or (), strict=True))
            for id, texts, values in tuples(scores)
        }
        columns["source_score"] = [
            known.get(id, {}).get(text_id(text or ""))
            for id, text in tuples(members.select(["image_id", "source_text"]))
        ]
    if excluded := workspace.decisions.excluded(shard):
        skipped = pc.is_in(members["image_id"], pa.array(list(excluded), pa.string()))
        columns["skipped"] = pc.if_else(skipped, "excluded", None)
    return live_rows(pa.table(columns, schemas.IMAGES), shard)
