"""A shard's rows of the `images` table."""

import contextlib

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from caption_assets.steps.base import States, live_rows
from caption_assets.steps.image_conditions import image_schema, similarity_columns
from caption_assets.steps.measures import late_measures
from caption_assets.steps.phrases import stored_phrase
from caption_assets.steps.resize import Resize
from caption_assets.steps.workspace import Workspace
from caption_assets.store import schemas
from caption_assets.store.filtered import filtered_file
from caption_assets.store.parquet import tuples
from caption_assets.store.scores import EMBED, embedding_matrix, text_id
from caption_assets.store.store import Shard, shard_file

_SCORED = ["image_id", "text_ids", "scores"]


def stored_scores(workspace: Workspace, shard: Shard, states: States) -> pa.Table:
    """With the embeddings, if the project has phrases to compare them with."""
    columns = [*_SCORED, "embedding"] if workspace.config.similarity else _SCORED
    if EMBED not in states or (scores := workspace.scores(shard)) is None:
        return schemas.SCORES.empty_table().select(columns)
    if scores.footer() and not scores.chunks():
        return workspace.files.read_table(scores.file, columns)
    return scores.table(folded=False).select(columns)


def images_version(workspace: Workspace, shard: Shard) -> list[object]:
    """What the rows depend on, beyond the shard's members, labels, pixels, scores and edits."""
    filtered = measured = None
    with contextlib.suppress(OSError):  # reading the rows reports it
        measured = late_measures(workspace, shard)
        if workspace.conditions.exist:
            filtered = (workspace.files.footer(filtered_file(shard.key)) or {}).get("images")
    phrases = {
        column: stored_phrase(workspace, phrase) is not None and phrase
        for column, phrase in similarity_columns(workspace.config).items()
    }
    return [filtered, measured, phrases]


def image_rows(workspace: Workspace, shard: Shard, states: States, scores: pa.Table) -> pa.Table:
    """They are pending until the shard is resized, and skipped as the filter last decided."""
    rows, name = unfiltered_rows(workspace, shard, states, scores), filtered_file(shard.key)
    if not (workspace.conditions.exist and workspace.files.footer(name)):
        return rows
    filtered = workspace.files.read_table(name, ["image_id", "skipped", "duplicate_of"])
    filtered = filtered.take(pc.index_in(rows["image_id"], filtered["image_id"]))
    rows = with_column(rows, "skipped", pc.coalesce(rows["skipped"], filtered["skipped"]))
    return with_column(rows, "duplicate_of", filtered["duplicate_of"])


def with_column(table: pa.Table, name: str, values: pa.Array) -> pa.Table:
    return table.set_column(table.column_names.index(name), name, values)


def unfiltered_rows(
    workspace: Workspace, shard: Shard, states: States, scores: pa.Table
) -> pa.Table:
    """What the filter starts from: no image has a `duplicate_of`, and only edits skip any."""
    files, schema = workspace.files, image_schema(workspace.config)
    members, names = files.read_table(shard_file(shard.key)), workspace.labels[shard.source]
    columns = {field.name: pa.nulls(shard.size, field.type) for field in schema}
    columns |= {name: members[name] for name in ("image_id", "key", "source_text", "metadata")}
    columns |= {
        "source": pa.repeat(shard.source, shard.size),
        "shard": pa.repeat(shard.key, shard.size),
        "status": pa.repeat("pending", shard.size),
        "label": [names.get(label, label) for label in members["label"].to_pylist()],
    }
    if states[Resize.name].current:
        wanted = ["status", "error", "width", "height", "content_hash", *schemas.MEASURES.names]
        for file in filter(None, [workspace.resized_file(shard), late_measures(workspace, shard)]):
            stored = files.read_table(file, wanted)  # those of them that it has
            columns |= {name: stored[name] for name in stored.column_names}
    if len(scores) and members["source_text"].null_count < shard.size:
        known = {
            id: dict(zip(texts or (), values or (), strict=True))
            for id, texts, values in tuples(scores.select(_SCORED))
        }
        columns["source_score"] = [
            known.get(id, {}).get(text_id(text or ""))
            for id, text in tuples(members.select(["image_id", "source_text"]))
        ]
    if workspace.config.similarity:
        columns |= _similarities(workspace, members["image_id"], scores)
    if excluded := workspace.decisions.excluded(shard):
        skipped = pc.is_in(members["image_id"], pa.array(list(excluded), pa.string()))
        columns["skipped"] = pc.if_else(skipped, "excluded", None)
    return live_rows(pa.table(columns, schema), shard)


def _similarities(workspace: Workspace, ids: pa.Array, scores: pa.Table) -> dict[str, pa.Array]:
    """By column, each image's cosine with the phrase. Null for an image with no embedding."""
    embedded = scores.filter(pc.field("embedding").is_valid())
    if not len(embedded):
        return {}
    matrix = embedding_matrix(embedded["embedding"].to_pylist())
    places = pc.index_in(ids, embedded["image_id"])
    # BLAS would round a row differently in shards of different sizes.
    return {
        column: pa.array(np.einsum("ij,j->i", matrix, vector), pa.float64()).take(places)
        for column, phrase in similarity_columns(workspace.config).items()
        if (vector := stored_phrase(workspace, phrase)) is not None
    }
