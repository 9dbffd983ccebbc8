"""Turns a shard's chunks of captions into its file, and says how the shard went."""

from caption_assets.config.schema import CaptionerSettings
from caption_assets.replies import clean_reply
from caption_assets.steps.inventory import split_skipped, usable_ids
from caption_assets.steps.progress import Outcome, failure
from caption_assets.steps.workspace import Workspace
from caption_assets.store.parquet import tuples
from caption_assets.store.store import Shard, shard_file


def fold_shard(workspace: Workspace, captioner: CaptionerSettings, shard: Shard) -> Outcome:
    """For a shard that has all its rows. It fails if one of its images has."""
    captions = workspace.captions(captioner, shard)
    assert captions is not None  # the model is pinned
    stored = captions.read()
    ids, skipped = split_skipped(
        workspace, shard, usable_ids(workspace, shard, captioner), stored.rows
    )
    if stored.chunks or captions.footer() is None:
        captions.fold(ids, stored, skipped=skipped)
    if not stored.rows.keys() >= set(ids):
        raise OSError(f"{captions.file} lacks some of its images")
    rows = [stored.rows[id] for id in ids]
    members = workspace.files.read_table(shard_file(shard.key), ["image_id", "key"])
    keys = dict(tuples(members))
    if failed := [row for row in rows if row["status"] != "ok"]:
        example = f"{keys[failed[0]['image_id']]}: {failed[0]['error']}"
        reason = f"{len(failed)} of {len(rows)} images failed, as {example}"
        return failure("caption", shard.key, reason, captioner.name)
    timed = [row["seconds"] for row in rows if row["seconds"] is not None]
    seconds = sum(timed)
    return Outcome(
        "caption",
        shard.key,
        captioner.name,
        version=(captions.footer() or {}).get("write_id", ""),
        rows=len(rows),
        figures={
            "truncated": sum(row["finish_reason"] == "length" for row in rows),
            "reused": len(rows) - len(timed),
            "output_tokens": sum(row["output_tokens"] or 0 for row in rows),
            "images_per_second": round(len(timed) / seconds, 3) if seconds else 0.0,
            "file": f"{workspace.files.url}/{captions.file}",
            **(stored.provenance[-1] if stored.provenance else {}),
        },
        preview=[
            {
                "key": keys[row["image_id"]],
                "caption": clean_reply(row["caption"], one_sentence=captioner.first_sentence),
            }
            for row in rows[:5]
        ],
    )
