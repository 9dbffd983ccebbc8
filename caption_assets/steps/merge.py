"""Joins a shard's images with every captioner's rows, into the store's public Parquet."""

import time

import pyarrow as pa
import pyarrow.compute as pc

from caption_assets.config.schema import Compute
from caption_assets.sql import run_sql
from caption_assets.steps.faults import retried
from caption_assets.steps.flags import with_flags
from caption_assets.steps.inventory import ShardState, shard_state, usable_ids
from caption_assets.steps.progress import Outcome, failure
from caption_assets.steps.workspace import Workspace
from caption_assets.store import schemas
from caption_assets.store.captions import cleaned
from caption_assets.store.scores import text_id
from caption_assets.store.store import Shard, merged_file, shard_file

_RESULTS = pa.schema([*schemas.CAPTIONS, *map(schemas.MERGED.field, ("reply", "captioner"))])
_CAPTIONERS = pa.schema(
    [
        ("captioner", pa.string()),
        ("rank", pa.int32()),
        ("fingerprint", pa.string()),
        ("ids", pa.list_(pa.string())),
    ]
)


def merge_shard(workspace: Workspace, shard: Shard, compute: Compute) -> Outcome:
    """The file is written with whatever is there. The outcome fails if a caption is lacking."""
    try:
        state = shard_state(workspace, shard)
        retried(compute, lambda: refresh(workspace, state))
        if state.lack or state.resized is None:
            return failure("merge", shard.key, state.lack or "")
        table = workspace.files.read_table(merged_file(shard.key), ["key", "captioner", "caption"])
        footer = workspace.files.footer(merged_file(shard.key)) or {}
    except OSError as error:
        return failure("merge", shard.key, error)
    return Outcome(
        "merge",
        shard.key,
        version=state.merge_inputs,
        rows=table.num_rows,
        figures={
            "images": state.resized.ok,
            "captioners": len(state.captions),
            "images_per_second": footer.get("images_per_second", 0.0),
        },
        preview=table.slice(0, 6).to_pylist(),
    )


def refresh(workspace: Workspace, state: ShardState) -> None:
    """Rewrites the merged file unless it is current."""
    if state.merged:
        return
    started = time.monotonic()
    table = merged_rows(workspace, state)
    footer = {
        "inputs": state.merge_inputs,
        "fingerprints": {
            c.name: workspace.fingerprint(c, state.shard) for c in workspace.config.captioners
        },
        "images_per_second": round(state.shard.live / (time.monotonic() - started), 1),
    }
    workspace.files.write_table(merged_file(state.shard.key), table, footer)


def merged_rows(workspace: Workspace, state: ShardState) -> pa.Table:
    results, captioners = [_RESULTS.empty_table()], []
    for rank, captioner in enumerate(workspace.config.captioners):
        name, tally = captioner.name, state.captions[captioner.name]
        fingerprint = workspace.fingerprint(captioner, state.shard)
        ids = None  # all
        if captioner.only and state.resized:
            ids = usable_ids(workspace, state.shard, captioner)
        captioners.append({"captioner": name, "rank": rank, "fingerprint": fingerprint, "ids": ids})
        captions = workspace.captions(captioner, state.shard)
        if captions and tally.ok + tally.bad:
            table = cleaned(captions.table(tally.done), captioner.first_sentence)
            results.append(table.append_column("captioner", pa.repeat(name, len(table))))
    tables = {
        "scores": (scores := _scores(workspace, state)),
        "images": _image_rows(workspace, state, scores),
        "captioners": pa.Table.from_pylist(captioners, _CAPTIONERS),
        "results": pa.concat_tables(results, promote_options="default"),
    }
    flagged = with_flags(run_sql("steps/merge", tables), workspace.config.flags)
    return flagged.select(schemas.MERGED.names).cast(schemas.MERGED)


def _scores(workspace: Workspace, state: ShardState) -> pa.Table:
    columns, scores = ["image_id", "text_ids", "scores"], workspace.scores(state.shard)
    if scores is None or state.scores is None:
        return schemas.SCORES.empty_table().select(columns)
    if state.scores.done:
        return workspace.files.read_table(scores.file, columns)
    return scores.table(folded=False).select(columns)


def image_rows(workspace: Workspace, state: ShardState) -> pa.Table:
    """The shard's rows of the `images` table. They are pending until it is resized."""
    return _image_rows(workspace, state, _scores(workspace, state))


def _image_rows(workspace: Workspace, state: ShardState, scores: pa.Table) -> pa.Table:
    shard = state.shard
    members = workspace.files.read_table(shard_file(shard.key))
    names = workspace.labels[shard.source]
    columns = {field.name: pa.nulls(shard.size, field.type) for field in schemas.IMAGES}
    columns |= {name: members[name] for name in ("image_id", "key", "source_text", "metadata")}
    columns |= {
        "source": pa.repeat(shard.source, shard.size),
        "shard": pa.repeat(shard.key, shard.size),
        "status": pa.repeat("pending", shard.size),
        "label": [names.get(label, label) for label in members["label"].to_pylist()],
    }
    if state.resized is not None:
        wanted = ["status", "error", "width", "height", "content_hash", "phash"]
        resized = workspace.files.read_table(workspace.resized_file(shard), wanted)
        columns |= {name: resized[name] for name in resized.column_names}
    if len(scores) and members["source_text"].null_count < shard.size:
        known = {
            row["image_id"]: dict(zip(row["text_ids"] or (), row["scores"] or (), strict=True))
            for row in scores.to_pylist()
        }
        pairs = zip(
            members["image_id"].to_pylist(), members["source_text"].to_pylist(), strict=True
        )
        columns["source_score"] = [known.get(id, {}).get(text_id(text or "")) for id, text in pairs]
    if excluded := workspace.decisions.excluded(shard):
        skipped = pc.is_in(members["image_id"], pa.array(list(excluded), pa.string()))
        columns["skipped"] = pc.if_else(skipped, "excluded", None)
    table = pa.table(columns, schemas.IMAGES)
    retired = pc.is_in(table["image_id"], pa.array(shard.retired, pa.string()))
    return table.filter(pc.invert(retired))
