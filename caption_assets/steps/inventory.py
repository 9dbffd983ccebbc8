"""Asks the store what is done. Reads only footers where it can, and never a pixel."""

import contextlib
import functools
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from caption_assets.config.schema import CaptionerSettings
from caption_assets.steps.workspace import Workspace
from caption_assets.store.captions import Row, Stored, least_attempts
from caption_assets.store.fingerprints import fingerprint
from caption_assets.store.parquet import Footer, tuples
from caption_assets.store.store import Shard, merged_file, shard_file


@dataclass(frozen=True)
class Tally:
    """Live images only."""

    ok: int = 0
    bad: int = 0  # rejected images, or failed captions
    pending: int = 0
    version: str = ""  # differs when the stored rows do
    done: bool = False
    attempts: int = 0  # the fewest that a failed caption has had


@dataclass(frozen=True)
class ShardState:
    shard: Shard
    resized: Tally | None
    captions: dict[str, Tally]  # by captioner
    scores: Tally | None  # None if nothing is scored
    score_inputs: str  # a hash of all that is to be scored
    merge_inputs: str  # a hash of all that the merged file is made from
    merged: bool  # whether that file is made from these inputs

    @property
    def done(self) -> bool:
        return self.resized is not None and not self._unfinished and self.merged

    @property
    def untouched(self) -> bool:
        """Whether captions are wanted, and there is not one."""
        tallies = self.captions.values()
        return any(tally.pending for tally in tallies) and not any(tally.ok for tally in tallies)

    @property
    def lack(self) -> str | None:
        """What is to be done before its scores or merged rows can be whole."""
        assets = [f"captions/{name}" for name, tally in self.captions.items() if not tally.done]
        if assets:
            return f"it lacks captions; materialize {', '.join(assets)} first"
        if self.resized is None:
            return "its images are not resized; materialize resized_images first"
        return "it lacks scores; materialize scores first" if self._unfinished else None

    @property
    def _unfinished(self) -> list[Tally]:
        return [
            tally for tally in (*self.captions.values(), self.scores) if tally and not tally.done
        ]

    def spent(self, max_attempts: int) -> bool:
        """Whether all that it lacks is for images that have used up their attempts."""
        open_ = self._unfinished
        used_up = all(not tally.pending and tally.attempts >= max_attempts for tally in open_)
        return bool(open_) and used_up and self.merged


def shard_states(workspace: Workspace, shards: list[Shard]) -> list[ShardState]:
    if shards:  # read once, before the threads ask
        workspace.decisions.excluded(shards[0])
        for captioner in workspace.config.captioners:
            _renamed_into(workspace, captioner, shards[0])
    with ThreadPoolExecutor(1 if workspace.files.local else 16) as pool:
        return list(pool.map(functools.partial(shard_state, workspace), shards))


def shard_state(workspace: Workspace, shard: Shard) -> ShardState:
    """What cannot be read counts as not done. The stage that makes it reports the error."""
    resized = resized_tally(workspace, shard)
    captions = {
        c.name: caption_tally(workspace, c, shard, resized) for c in workspace.config.captioners
    }
    versions = [
        (c.name, workspace.fingerprint(c, shard), captions[c.name].version)
        for c in workspace.config.captioners
    ]
    texts = fingerprint(
        [resized and resized.version, sorted(each[1:] for each in versions if each[1])]
    )
    scores = _score_tally(workspace, shard, texts) if workspace.scorer else None
    inputs = fingerprint(
        [
            workspace.merge_version,
            workspace.label_digests[shard.source],
            texts,
            versions,
            scores and scores.version,
            sorted(workspace.decisions.excluded(shard)),
            [
                usable_ids(workspace, shard, c)
                for c in workspace.config.captioners
                if resized and _renamed_into(workspace, c, shard)
            ],
        ]
    )
    footer = None
    with contextlib.suppress(OSError):
        footer = workspace.files.footer(merged_file(shard.key))
    return ShardState(
        shard, resized, captions, scores, texts, inputs, (footer or {}).get("inputs") == inputs
    )


def _score_tally(workspace: Workspace, shard: Shard, inputs: str) -> Tally:
    with contextlib.suppress(OSError):
        if scores := workspace.scores(shard):
            footer = scores.footer() or {}
            version = fingerprint([footer.get("write_id"), scores.chunks()])
            if footer.get("inputs") != inputs or not _still_excluded(workspace, shard, footer):
                return Tally(pending=shard.live, version=version)
            ok, failed = footer["ok"], footer["failed"]
            return Tally(ok, failed, 0, version, not failed, footer["attempts"])
    return Tally(pending=shard.live)


def resized_tally(workspace: Workspace, shard: Shard) -> Tally | None:
    try:
        footer = workspace.files.footer(workspace.resized_file(shard))
        if footer is None:
            return None
        ok = len(usable_rows(workspace, shard)) if shard.retired else footer["ok"]
    except OSError:
        return None
    waiting = len(set(footer["pending_ids"]) - shard.retired)  # for the next scan
    version = f"{footer['write_id']}-{len(shard.retired)}"
    return Tally(ok, shard.live - ok - waiting, waiting, version, done=True)


def caption_tally(
    workspace: Workspace, captioner: CaptionerSettings, shard: Shard, resized: Tally | None
) -> Tally:
    if resized is None:
        return Tally(pending=_unresized(workspace, captioner, shard))
    captions, wanted = workspace.captions(captioner, shard), resized.ok
    try:
        if captioner.only and not (wanted := len(usable_rows(workspace, shard, captioner))):
            return Tally(done=True)
        excluded = workspace.decisions.excluded(shard)
        footer, chunks = (captions.footer(), captions.chunks()) if captions else (None, [])
        if footer and _covers(workspace, captioner, shard, footer, wanted):
            if not footer["failed"]:
                return Tally(footer["ok"], version=footer["write_id"], done=True)
            if not chunks and not excluded:
                counted = (footer["ok"], footer["failed"])
                return Tally(*counted, version=footer["write_id"], attempts=footer["attempts"])
        if footer is None and not chunks and not excluded:
            return Tally(pending=wanted)
        stored = captions.read() if captions else Stored()
        ids, _ = split_skipped(
            workspace, shard, usable_ids(workspace, shard, captioner), stored.rows
        )
    except OSError:
        return Tally(pending=wanted)
    rows = [stored.rows.get(id, {"status": "pending"}) for id in ids]
    counts = Counter(row["status"] for row in rows)
    return Tally(
        counts["ok"],
        counts["failed"],
        counts["pending"],
        fingerprint([footer and footer["write_id"], stored.chunks]) if footer or chunks else "",
        done=counts["ok"] == len(ids) and not stored.chunks,
        attempts=least_attempts([row for row in rows if row["status"] == "failed"]),
    )


def _covers(
    workspace: Workspace, captioner: CaptionerSettings, shard: Shard, footer: Footer, wanted: int
) -> bool:
    """Whether the counts in a caption file's footer are of the images that are wanted today."""
    return (
        footer["ok"] + footer["failed"] + len(footer.get("skipped", ())) == wanted
        and not shard.retired
        and not _renamed_into(workspace, captioner, shard)
        and _still_excluded(workspace, shard, footer)
    )


def _renamed_into(workspace: Workspace, captioner: CaptionerSettings, shard: Shard) -> bool:
    """Whether the shard has images that came into this redo by a rename."""
    only = captioner.only
    return only is not None and shard.key in workspace.decisions.subset(only).moved_to


def _still_excluded(workspace: Workspace, shard: Shard, footer: Footer) -> bool:
    """Whether the images that a file was written without are still not wanted."""
    return set(footer.get("skipped", ())) <= workspace.decisions.excluded(shard) | shard.retired


def split_skipped(
    workspace: Workspace, shard: Shard, ids: list[str], stored: Mapping[str, Row]
) -> tuple[list[str], list[str]]:
    """The ids that count, and those that are skipped: excluded, and with no result to keep."""
    excluded = workspace.decisions.excluded(shard)
    skipped = {id for id in excluded if stored.get(id, {}).get("status") != "ok"}
    return [id for id in ids if id not in skipped], [id for id in ids if id in skipped]


def _unresized(workspace: Workspace, captioner: CaptionerSettings, shard: Shard) -> int:
    if captioner.only:
        with contextlib.suppress(OSError):
            ids = workspace.files.read_table(shard_file(shard.key), ["image_id"])[0].to_pylist()
            return len(
                workspace.decisions.subset(captioner.only).ids.intersection(ids) - shard.retired
            )
    return shard.live


def usable_rows(
    workspace: Workspace, shard: Shard, captioner: CaptionerSettings | None = None
) -> dict[int, tuple[str, str]]:
    """By row, the id and content hash of each ok image, or of those that this captioner is for."""
    columns = ["image_id", "content_hash", "status"]
    table = workspace.files.read_table(workspace.resized_file(shard), columns)
    only = workspace.decisions.subset(captioner.only).ids if captioner and captioner.only else None
    return {
        row: (id, content)
        for row, (id, content, status) in enumerate(tuples(table))
        if status == "ok" and id not in shard.retired and (only is None or id in only)
    }


def usable_ids(
    workspace: Workspace, shard: Shard, captioner: CaptionerSettings | None = None
) -> list[str]:
    return [id for id, _ in usable_rows(workspace, shard, captioner).values()]
