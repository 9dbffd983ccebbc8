"""A rank's requests to the scorer, and the rows that its scores make."""

from collections.abc import Iterable

from caption_assets.backends.base import (
    Scorer,
    ToScore,
)
from caption_assets.execution.worker.feed import Feed
from caption_assets.execution.worker.job import ShardWork
from caption_assets.store.captions import Row
from caption_assets.store.scores import ShardScores, texts_to_score


class ScoreFeed(Feed[Scorer, ToScore]):
    _latest: tuple[str, dict[str, dict[str, str]], dict[str, Row]] | None = None  # of one shard

    def _request(self, shard: ShardWork, index: int, image: Row) -> ToScore:
        if self._latest is None or self._latest[0] != shard.key:
            for name in shard.chunks:
                self._files.written(name)
            self._latest = (
                shard.key,
                texts_to_score(self._files, shard.key, shard.captions),
                ShardScores(self._files, shard.fingerprint, shard.key).read().rows,
            )
        id, (_, texts, stored) = image["image_id"], self._latest
        old = stored.get(id, {})
        known = old.get("text_ids") or []
        new = {name: text for name, text in texts[id].items() if name not in known}
        request = ToScore(
            next(self._ids), image["image"]["bytes"], old.get("embedding"), list(new.values())
        )
        row = {"image_id": id, "content_hash": image["content_hash"], "status": "ok"}
        row |= {"text_ids": [*known, *new], "scores": old.get("scores") or []}
        self._in_flight[request.id] = (shard, row)
        return request

    def _work(self, model: Scorer, requests: Iterable[ToScore]) -> None:
        for result in self._answers(model.score, requests):
            shard, row = self._in_flight.pop(result.id)
            row |= {"embedding": result.embedding, "scores": row["scores"] + result.scores}
            self._committer.add(shard, row)
