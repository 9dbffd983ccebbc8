"""One run of a captioner: renders its prompts, and watches what it writes."""

import contextlib
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from caption_assets import prompts
from caption_assets.execution.worker.job import ShardWork
from caption_assets.models.options import ignored_options
from caption_assets.steps.base import Run, ShardQueue
from caption_assets.steps.chain import Plan, render_prompts
from caption_assets.steps.flags import GarbageWatch
from caption_assets.steps.request_planner import RequestPlanner, Requests
from caption_assets.store.claims import ShardClaims
from caption_assets.store.fingerprints import fingerprint
from caption_assets.store.store import Shard

if TYPE_CHECKING:
    from caption_assets.steps.generate import Generate


class CaptionPlanner(RequestPlanner):
    kind = "caption"
    step: "Generate"
    _copies = "captions of identical images and prompts"

    def __init__(
        self, step: "Generate", queue: ShardQueue, run: Run, requests: dict[str, Requests]
    ) -> None:
        super().__init__(step, queue, run, requests)
        self._garbage = GarbageWatch(self.workspace.config.flags, step.captioner)

    def _remarks(self, model_type: str | None) -> list[str]:
        captioner = self.captioner
        return [*ignored_options(captioner, model_type), *prompts.misspellings(captioner.prompt)]

    def _prompts(self, shard: Shard, plan: Plan, rows: Iterable[int]) -> Mapping[int, str]:
        return plan.prompts or render_prompts(self.workspace, self.captioner, shard, rows)

    def work_is_certain(self) -> bool:
        """With nothing to reuse, the model can load while the first shard is resized."""
        local = self.compute.launcher == "local"
        return local and not self.step.is_selective and self._requests.index.is_empty

    def _missing(self, shard: Shard) -> ShardWork:
        """A worker that can will verify each caption while it has the picture's keys."""
        work, workspace = super()._missing(shard), self.workspace
        if self.captioner.verifies_itself and work.count:
            workspace.pin(workspace.verifiers[self.name], self.progress.note)
            spec = workspace.claims_spec(self.name, shard.source) or {}
            workspace.store.save_spec(ShardClaims.area, spec)
            work.claims = fingerprint(spec)
        return work

    def committed(self, file: str) -> None:
        if self.workspace.config.checks.stop_on_garbage:
            with contextlib.suppress(OSError):  # the fold reports it
                self._garbage.judge(self.workspace.files.read_table(file))
