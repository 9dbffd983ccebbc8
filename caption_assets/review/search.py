"""Finds the images whose embeddings lie nearest to a text's."""

import heapq
from typing import Any

import numpy as np

from caption_assets.errors import UsageError
from caption_assets.stages.recipe import Recipe
from caption_assets.stages.sql import read_sql
from caption_assets.stages.tables.query import records
from caption_assets.store.parquet import tuples
from caption_assets.system.children import run_module


def search(recipe: Recipe, text: str, limit: int) -> list[dict[str, Any]]:
    """The best first. Holds one shard's embeddings at a time."""
    if not text.strip():
        raise UsageError('Say what to look for, as in: caption-assets search "a red bus"')
    stored = [(s, own) for s in recipe.shards() if (own := recipe.scores(s)) and own.footer()]
    if not stored:
        raise UsageError(
            "No image has an embedding yet. Make them with `caption-assets run --score`."
        )
    query, best = _embed(recipe, text), list[tuple[float, str]]()
    for shard, scores in stored:
        table = recipe.files.read_table(scores.file, ["image_id", "embedding"])
        hidden = shard.retired | recipe.decisions.excluded(shard)
        if live := {id: vector for id, vector in tuples(table) if vector and id not in hidden}:
            matrix = np.frombuffer(b"".join(live.values()), np.float16).reshape(len(live), -1)
            best = heapq.nlargest(
                limit,
                [*best, *zip((matrix.astype(np.float32) @ query).tolist(), live, strict=True)],
            )
    rows = {
        row["image_id"]: row
        for row in records(
            recipe.project, read_sql("found", __package__), ids=[id for _, id in best]
        )
    }
    return [{"score": score, **rows[id]} for score, id in best if id in rows]


def _embed(recipe: Recipe, text: str) -> np.ndarray:
    """In a process of its own, as it needs torch."""
    assert recipe.scorer  # there are embeddings
    folder = recipe.model(recipe.scorer).fetch(recipe.pin(recipe.scorer).version)
    try:
        module = "caption_assets.captioners.scorer"
        embedding = run_module(module, folder, input=text.encode(errors="replace"))
    except ChildProcessError as error:
        raise ChildProcessError(f"Cannot embed the text: {error}") from None
    return np.frombuffer(embedding, np.float32)
