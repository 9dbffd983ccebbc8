"""Finds the images whose embeddings lie nearest to a text's."""

import heapq

from caption_assets.api.results import SearchHit
from caption_assets.errors import UsageError
from caption_assets.sql import read_sql
from caption_assets.steps.embed import skipped_ids
from caption_assets.steps.phrases import embed_texts
from caption_assets.steps.workspace import Workspace
from caption_assets.store.parquet import tuples
from caption_assets.store.scores import embedding_matrix
from caption_assets.tables.query import records


def search(workspace: Workspace, text: str, limit: int) -> list[SearchHit]:
    """Returns the best match first. Holds one shard's embeddings at a time."""
    if not text.strip():
        raise UsageError('Say what to look for, as in: caption-assets search "a red bus"')
    stored = [(s, own) for s in workspace.shards() if (own := workspace.scores(s)) and own.footer()]
    if not stored:
        raise UsageError(
            "No image has an embedding yet. Make them with `caption-assets prepare --score`."
        )
    query, best = embed_texts(workspace, [text])[0], list[tuple[float, str]]()
    for shard, scores in stored:
        table = workspace.files.read_table(scores.file, ["image_id", "embedding"])
        hidden = shard.retired | skipped_ids(workspace, shard)
        if live := {id: vector for id, vector in tuples(table) if vector and id not in hidden}:
            cosines = (embedding_matrix(live.values()) @ query).tolist()
            best = heapq.nlargest(limit, [*best, *zip(cosines, live, strict=True)])
    rows = {
        row["image_id"]: row
        for row in records(workspace.project, read_sql("api/found"), ids=[id for _, id in best])
    }
    return [SearchHit(score=score, **rows[id]) for score, id in best if id in rows]
