"""Reads the rows that a rank claims and turns them into requests."""

import functools
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from caption_assets import prompts
from caption_assets.captioners.base import Request, Result
from caption_assets.store.files import Files
from caption_assets.store.fingerprints import fingerprint
from caption_assets.store.schemas import RESIZED_GROUP_ROWS
from caption_assets.store.store import resized_file, shard_file
from caption_assets.worker.claims import claims
from caption_assets.worker.committer import Committer
from caption_assets.worker.events import Event, EventWriter
from caption_assets.worker.job import Job, ShardWork


class Feed:
    def __init__(self, job: Job, files: Files, events: EventWriter, committer: Committer) -> None:
        self._job = job
        self._files = files
        self._events = events
        self._committer = committer
        self._ids = itertools.count()
        self._in_flight: dict[int, tuple[ShardWork, dict[str, Any]]] = {}
        self._members = functools.lru_cache(1)(self._read_members)
        self._group = functools.lru_cache(1)(self._read_group)

    def requests(self, folder: Path) -> Iterator[Request]:
        for shard, rows in claims(self._job, folder):
            if shard.key in self._committer.broken:
                continue
            self._events.send(Event("claimed", shard.key, len(rows)))
            group, offset = divmod(rows.start, RESIZED_GROUP_ROWS)
            try:
                members = self._members(shard.key).slice(rows.start, len(rows)).to_pylist()
                images = self._group(shard.key, group).slice(offset, len(rows)).to_pylist()
            except OSError as error:
                self._committer.give_up(shard.key, error)
                continue
            for member, image in zip(members, images, strict=True):
                request, limit = (
                    self._request(shard, member, image),
                    self._job.settings.max_prompt_chars,
                )
                if len(request.prompt) <= limit:
                    yield request
                else:
                    reason = prompts.prompt_over_limit(len(request.prompt), limit)
                    self.finish(Result(request.id, error=reason), 0.0)

    def finish(self, result: Result, seconds: float) -> None:
        shard, row = self._in_flight.pop(result.id)
        row |= {
            "status": "ok" if result.error is None else "failed",
            "caption": result.caption,
            "error": result.error,
            "finish_reason": result.finish_reason,
            "prompt_tokens": result.prompt_tokens,
            "output_tokens": result.output_tokens,
            "seconds": seconds,
        }
        self._committer.add(shard.fingerprint, shard.key, row)

    def _request(self, shard: ShardWork, member: dict[str, Any], image: dict[str, Any]) -> Request:
        settings = self._job.settings
        member["label"] = self._job.labels[shard.source].get(member["label"], member["label"])
        prompt = prompts.render(settings.prompt, settings.fallback_prompt, member)
        content = image["content_hash"]
        # Seeded by content, so a picture gets the same draws wherever and whenever it is run.
        seed = int(fingerprint([settings.seed, content]), 16)
        failed = image["image_id"] in shard.failed
        request = Request(next(self._ids), image["image"]["bytes"], prompt, seed, failed)
        row = {"image_id": image["image_id"], "content_hash": content, "prompt": prompt}
        self._in_flight[request.id] = (shard, row)
        return request

    def _read_members(self, key: str) -> pa.Table:
        return self._files.read_table(shard_file(key), ["label", "source_text", "metadata"])

    def _read_group(self, key: str, group: int) -> pa.Table:
        with self._files.parquet(resized_file(self._job.resize, key)) as file:
            columns = ["image_id", "image", "content_hash"]
            return file.read_row_group(group, columns, use_threads=False)
