"""Finds the images whose embeddings lie nearest to a text's."""

import heapq

import numpy as np

from caption_assets.api.results import SearchHit
from caption_assets.errors import UsageError
from caption_assets.sql import read_sql
from caption_assets.steps.workspace import Workspace
from caption_assets.store.parquet import tuples
from caption_assets.system.processes import run_module
from caption_assets.tables.query import records


def search(workspace: Workspace, text: str, limit: int) -> list[SearchHit]:
    """Returns the best match first. Holds one shard's embeddings at a time."""
    if not text.strip():
        raise UsageError('Say what to look for, as in: caption-assets search "a red bus"')
    stored = [(s, own) for s in workspace.shards() if (own := workspace.scores(s)) and own.footer()]
    if not stored:
        raise UsageError(
            "No image has an embedding yet. Make them with `caption-assets run --score`."
        )
    query, best = _embed(workspace, text), list[tuple[float, str]]()
    for shard, scores in stored:
        table = workspace.files.read_table(scores.file, ["image_id", "embedding"])
        hidden = shard.retired | workspace.decisions.excluded(shard)
        if live := {id: vector for id, vector in tuples(table) if vector and id not in hidden}:
            matrix = np.frombuffer(b"".join(live.values()), np.float16).reshape(len(live), -1)
            best = heapq.nlargest(
                limit,
                [*best, *zip((matrix.astype(np.float32) @ query).tolist(), live, strict=True)],
            )
    rows = {
        row["image_id"]: row
        for row in records(workspace.project, read_sql("api/found"), ids=[id for _, id in best])
    }
    return [SearchHit(score=score, **rows[id]) for score, id in best if id in rows]


def _embed(workspace: Workspace, text: str) -> np.ndarray:
    """Embeds the text in a process of its own, as that needs torch."""
    assert workspace.scorer  # there are embeddings
    folder = workspace.model(workspace.scorer).fetch(workspace.pin(workspace.scorer).version)
    try:
        module = "caption_assets.backends.scorer"
        embedding = run_module(module, folder, input=text.encode(errors="replace"))
    except ChildProcessError as error:
        raise ChildProcessError(f"Cannot embed the text: {error}") from None
    return np.frombuffer(embedding, np.float32)
