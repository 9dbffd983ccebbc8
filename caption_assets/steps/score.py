"""Embeds each image once, and scores each of its texts once."""

import contextlib
from collections import defaultdict
from collections.abc import Collection, Iterator

from caption_assets.config.schema import Compute
from caption_assets.execution.worker.job import ShardWork
from caption_assets.steps.dispatch import Dispatch, Outcomes
from caption_assets.steps.inventory import shard_state, usable_ids, usable_rows
from caption_assets.steps.progress import Outcome, Progress, failure
from caption_assets.steps.workspace import Workspace
from caption_assets.store.captions import Row
from caption_assets.store.files import DamagedFile
from caption_assets.store.scores import ShardScores, texts_to_score
from caption_assets.store.store import Shard

TITLE = "Scoring"
_MOST_HELD = 20_000  # embeddings, before they are committed


class Scoring(Dispatch):
    kind = "score"

    def __init__(self, workspace: Workspace, compute: Compute, progress: Progress) -> None:
        assert workspace.scorer
        super().__init__(workspace, workspace.scorer, compute, progress, TITLE)
        self._isolated: set[tuple[str, int]] = set()

    def run(self, shards: list[Shard]) -> Outcomes:
        """Two outcomes for each shard: of its embeddings, and of its scores."""
        with contextlib.closing(super().run(shards)) as outcomes:
            for embedded in outcomes:
                yield embedded
                yield self._scored(embedded)

    def _begin(self, shards: list[Shard]) -> None:
        self._workspace.pin(self._captioner, self._progress.note)
        self._workspace.store.save_spec("scores", self._workspace.score_spec() or {})
        self._copy_stored([shard for shard in shards if not self._done(shard)])

    def _done(self, shard: Shard) -> bool:
        tally = shard_state(self._workspace, shard).scores
        return bool(tally and tally.done)

    def _rows(self, shard: Shard) -> ShardScores:
        rows = self._workspace.scores(shard)
        assert rows is not None  # the model is pinned
        return rows

    def _copy_stored(self, shards: list[Shard]) -> None:
        """A renamed or copied image takes its twin's embedding and scores."""
        if not shards:
            return
        folder = self._rows(shards[0]).file.rpartition("/")[0]
        names = [name for name in self._workspace.files.names(folder) if name.endswith(".parquet")]
        wanted = self._unembedded(shards) if names else {}
        copies: dict[Shard, list[Row]] = defaultdict(list)
        for name in names:
            for twin in self._twins(name, wanted):
                for shard, id in wanted.pop(twin["content_hash"], ()):
                    copies[shard].append({**twin, "image_id": id})
            if name == names[-1] or sum(map(len, copies.values())) > _MOST_HELD:
                for shard, rows in copies.items():
                    self._rows(shard).append(rows, {})
                copies.clear()

    def _unembedded(self, shards: list[Shard]) -> dict[str, list[tuple[Shard, str]]]:
        """Each such image's shard and id, by its content hash."""
        found = defaultdict(list)
        for shard in shards:
            stored = self._rows(shard).read().rows
            for id, content in usable_rows(self._workspace, shard).values():
                if id not in stored and id not in self._workspace.decisions.excluded(shard):
                    found[content].append((shard, id))
        return found

    def _twins(self, name: str, wanted: Collection[str]) -> list[Row]:
        """The file's rows that have an embedding of one of these contents."""
        if wanted:
            with contextlib.suppress(FileNotFoundError, DamagedFile):
                contents = self._workspace.files.read_table(name, ["content_hash"])[0].to_pylist()
                if hits := [row for row, content in enumerate(contents) if content in wanted]:
                    rows = self._workspace.files.read_table(name).take(hits).to_pylist()
                    return [row for row in rows if row["embedding"]]
        return []

    def _missing(self, shard: Shard) -> ShardWork:
        workspace, scores = self._workspace, self._rows(shard)
        if self._done(shard):
            return self._work(shard, scores.fingerprint, [])
        captions = {
            fingerprint: captioner.first_sentence
            for captioner in workspace.config.captioners
            if (fingerprint := workspace.fingerprint(captioner, shard))
        }
        texts, stored = texts_to_score(workspace.files, shard.key, captions), scores.read().rows
        rows, excluded = [], workspace.decisions.excluded(shard)
        for row, (id, _) in usable_rows(workspace, shard).items():
            old = stored.get(id)
            if old and old["crashed"]:
                self._blame.distrust(shard.key, row)
            known = old and old["status"] == "ok" and texts[id].keys() <= set(old["text_ids"])
            if not known and id not in excluded and (shard.key, row) not in self._isolated:
                rows.append(row)
        return self._work(shard, scores.fingerprint, rows, captions=captions)

    def _isolate(self, shard: Shard, row: int, error: str) -> bool:
        id, content = usable_rows(self._workspace, shard)[row]
        old = self._rows(shard).read().rows.get(id, {})
        failed = {
            **old,
            "image_id": id,
            "content_hash": content,
            "status": "failed",
            "error": error,
            "attempts": self._compute.max_attempts,
            "crashed": True,
        }
        self._rows(shard).append([failed], {})
        self._isolated.add((shard.key, row))
        return not old.get("crashed")

    def _settle(self, key: str) -> Iterator[Outcome]:
        try:
            outcome = self._retried(self._fold, self._shards[key])
        except OSError as error:
            outcome = self._failure(key, error)
        yield outcome

    def _fold(self, shard: Shard) -> Outcome:
        scores, state = self._rows(shard), shard_state(self._workspace, shard)
        if not self._done(shard):
            excluded = self._workspace.decisions.excluded(shard)
            ids = [id for id in usable_ids(self._workspace, shard) if id not in excluded]
            scores.fold(ids, scores.read(), inputs=state.score_inputs, skipped=sorted(excluded))
        footer = scores.footer() or {}
        if footer.get("failed"):
            error = next(row["error"] for row in scores.read().rows.values() if row["error"])
            return self._failure(shard.key, f"{footer['failed']} images have no score, as {error}")
        return Outcome(
            "embed",
            shard.key,
            version=f"{scores.fingerprint}-{state.resized and state.resized.version}",
            rows=footer.get("ok", 0),
            figures={"file": f"{self._workspace.files.url}/{scores.file}"},
        )

    def _scored(self, embedded: Outcome) -> Outcome:
        shard = self._shards[embedded.shard]
        if embedded.error:
            return failure("score", shard.key, "its images are not embedded")
        state = shard_state(self._workspace, shard)
        if state.lack or not state.scores:
            return failure("score", shard.key, state.lack or "it is not scored")
        return Outcome(
            "score",
            shard.key,
            version=state.scores.version,
            rows=state.scores.ok,
            figures=embedded.figures,
        )

    def _failure(self, key: str, error: Exception | str) -> Outcome:
        return failure("embed", key, error)
