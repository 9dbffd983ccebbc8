"""One captioner's work: reuses what it can, has the rest made, and folds each shard."""

import contextlib
from collections.abc import Iterator

from caption_assets.config.schema import CaptionerSettings, Compute
from caption_assets.execution.worker.job import ShardWork
from caption_assets.models.catalog import effective, ignored_options
from caption_assets.prompts import misspellings
from caption_assets.steps.dispatch import Dispatch, Outcomes
from caption_assets.steps.flags import GarbageWatch
from caption_assets.steps.fold import fold_shard
from caption_assets.steps.needs import Needs
from caption_assets.steps.progress import Outcome, Progress, failure
from caption_assets.steps.reuse import Reuse
from caption_assets.steps.workspace import Workspace
from caption_assets.store.fingerprints import fingerprint
from caption_assets.store.store import Shard


class Captioning(Dispatch):
    kind = "caption"

    def __init__(
        self,
        workspace: Workspace,
        captioner: CaptionerSettings,
        compute: Compute,
        progress: Progress,
        *,
        automatic: bool = False,
    ) -> None:
        """An `automatic` run leaves alone the images that have used up their attempts."""
        super().__init__(
            workspace, captioner, compute, progress, f"Captioning with {captioner.name}"
        )
        self._most_attempts = compute.max_attempts if automatic else None
        self._garbage = GarbageWatch(workspace.config.flags)
        self._rounds: list[Reuse] = []
        self._needs: Needs
        self._reuse: Reuse
        self._parked: list[str] = []  # shards that lack only copies from others

    def run(self, shards: list[Shard]) -> Outcomes:
        yield from super().run(shards)
        if count := sum(reuse.count for reuse in self._rounds):
            reused = f"{count:,} captions of identical images and prompts"
            self._progress.note(f"{self._captioner.name}: reused {reused}")

    def _begin(self, shards: list[Shard]) -> None:
        """A further round is for shards that waited for a copy from one that failed."""
        if not self._rounds:
            pin = self._workspace.pin(self._captioner, self._progress.note)
            ignored = ignored_options(self._captioner, pin.model_type)
            for sentence in [*ignored, *misspellings(self._captioner.prompt)]:
                self._progress.note(sentence)
            for name, spec in self._workspace.store.specs("captions").items():
                if spec is None and self._workspace.files.names(f"captions/{name}"):
                    self._progress.note(
                        f"captions/{name} in the store has lost its spec.json, so its captions are "
                        "not reused. One run with the settings that made them writes it again."
                    )
            self._settings = effective(self._captioner, pin.model_type)
            self._needs = Needs(self._workspace, self._settings, self._most_attempts)
        self._reuse, self._parked = Reuse(self._needs, shards), []
        self._rounds.append(self._reuse)

    def _missing(self, shard: Shard) -> ShardWork:
        spec = self._workspace.spec(self._captioner, shard.source)
        assert spec is not None  # the model is pinned
        self._workspace.store.save_spec("captions", spec)
        rows, failed = self._reuse.left(shard)
        for row, need in failed.items():
            if need.crashed:
                self._blame.distrust(shard.key, row)
        attempts = {need.image_id: need.attempts for need in failed.values()}
        return self._work(shard, fingerprint(spec), rows, failed=attempts)

    def _committed(self, chunk: str) -> None:
        super()._committed(chunk)
        if self._workspace.config.checks.stop_on_garbage:
            with contextlib.suppress(OSError):  # the fold reports it
                self._garbage.judge(self._workspace.files.read_table(chunk))

    def _isolate(self, shard: Shard, row: int, error: str) -> bool:
        if (need := self._needs(shard).get(row)) is None:
            return False  # its result was committed just before the crash
        failed = {
            **need._asdict(),
            "status": "failed",
            "error": error,
            "crashed": True,
            "attempts": max(need.attempts + 1, self._compute.max_attempts),
        }
        self._needs.captions(shard).append([failed], {})
        return not need.crashed

    def _settle(self, key: str) -> Iterator[Outcome]:
        """Finishes the shards that now have all their rows."""
        try:
            self._retried(self._reuse.share, key)
            self._parked.append(key)
        except OSError as error:
            yield self._failure(key, error)
        for ready in [each for each in self._parked if not self._reuse.following[each]]:
            self._parked.remove(ready)
            try:
                self._retried(self._reuse.commit, ready)
                outcome = self._retried(
                    fold_shard, self._workspace, self._captioner, self._shards[ready]
                )
            except OSError as error:
                outcome = self._failure(ready, error)
            yield outcome

    def _failure(self, key: str, error: Exception | str) -> Outcome:
        return failure("caption", key, error, self._captioner.name)
