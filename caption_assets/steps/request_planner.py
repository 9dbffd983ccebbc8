"""One run of a step that makes requests: reuses what it can, and has the rest made."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from caption_assets.config.schema import CaptionerSettings
from caption_assets.execution.worker.job import ShardWork
from caption_assets.steps.base import Run, ShardQueue
from caption_assets.steps.chain import Plan
from caption_assets.steps.planner import ModelPlanner
from caption_assets.steps.progress import Outcome
from caption_assets.steps.reuse import Key, ReuseIndex
from caption_assets.store.captions import Row, ShardCaptions
from caption_assets.store.fingerprints import fingerprint, model_work
from caption_assets.store.store import Shard

if TYPE_CHECKING:
    from caption_assets.steps.requests import RequestStep


class Wanted(NamedTuple):
    """A result that is to be made or copied."""

    image_id: str
    content_hash: str
    prompt: str  # rendered
    attempts: int  # that have failed
    crashed: bool  # whether the latest crashed a worker

    @property
    def key(self) -> Key:
        return self.content_hash, self.prompt


Sender = tuple[str, str]  # a captioner's name and a shard's key


@dataclass
class Requests:
    """The stored and the sent requests of captioners that give one result for one `Key`."""

    folders: set[str]  # that the index covers
    index: ReuseIndex
    senders: dict[Key, Sender] = field(default_factory=dict)  # of those that are with the model
    sent: dict[Sender, list[Key]] = field(default_factory=dict)  # the same, by sender


class RequestPlanner(ModelPlanner):
    """Of several images with one picture and prompt, only the first is sent to the model.

    The shards of the others wait for it, and are then planned again, which copies its result.
    That holds across the captioners of a launch too.
    """

    step: "RequestStep"
    _copies: ClassVar[str]  # what it reuses, in a note

    def __init__(
        self, step: "RequestStep", queue: ShardQueue, run: Run, requests: dict[str, Requests]
    ) -> None:
        """The planners of a launch share `requests`, and fill it by the hash of `model_work`."""
        super().__init__(step, queue, run, step.asks)
        self._all_requests = requests
        self._reused = 0
        self._attempts_at_start: dict[str, dict[str, int]] = {}  # by shard and image id
        self._looked_up: dict[str, tuple[dict[int, Wanted], dict[Key, Row]]] = {}  # by shard
        self._failed: dict[Key, Row] = {}  # in this run; identical requests fail with them
        self._waits_for: dict[str, set[Sender]] = {}  # by shard, whose results it is to copy
        self._parked: set[str] = set()  # shards that lack only such copies

    @functools.cached_property
    def settings(self) -> CaptionerSettings:
        """Pins the model first, and says what is amiss in the settings."""
        captioner, note = self.captioner, self.progress.note
        for step in self.step.ancestors:  # their fingerprints are part of this one's
            if (earlier := getattr(step, "captioner", None)) and not self.workspace.pinned(earlier):
                self.workspace.pin(earlier, note)
        model_type = self.workspace.pin(captioner, note).model_type
        for text in self._remarks(model_type):
            note(text)
        return self.workspace.effective(captioner, model_type)

    def _remarks(self, model_type: str | None) -> list[str]:
        return []

    def _prompts(self, shard: Shard, plan: Plan, rows: Iterable[int]) -> Mapping[int, str]:
        assert plan.prompts is not None
        return plan.prompts

    def end(self) -> None:
        super().end()
        if self._reused:
            reused = f"{self._reused:,} {self._copies}"
            self.progress.note(f"{self.name}: reused {reused}")

    def take_ready(self) -> None:
        """Also the parked shards whose results have come."""
        super().take_ready()
        ready = {
            k for k in self._parked if self._requests.sent.keys().isdisjoint(self._waits_for[k])
        }
        self._parked -= ready
        self.unplanned |= ready

    def before_planning(self, shards: list[Shard]) -> None:
        index, wanted = self._requests.index, {}
        with contextlib.suppress(OSError):  # `_missing` tries again, and reports the error
            for shard in shards:
                wanted[shard.key] = self._wanted(shard)
            found = index.find({each.key for rows in wanted.values() for each in rows.values()})
            self._looked_up = {key: (rows, found) for key, rows in wanted.items()}

    @functools.cached_property
    def _requests(self) -> Requests:
        """Says what is amiss in the store."""
        workspace, kind = self.workspace, self.step.stored_as
        assert self.settings  # which pins the model
        specs = workspace.store.specs(area := kind.area)
        for name, spec in specs.items():
            if spec is None and workspace.files.names(f"{area}/{name}"):
                self.progress.note(
                    f"{area}/{name} in the store has lost its spec.json, so its {area} are "
                    "not reused. One run with the settings that made them writes it again."
                )
        own = [self.step.spec(source) or {} for source in workspace.sources]
        work = model_work(own[0])
        if (name := fingerprint(work)) not in self._all_requests:
            folders = {each for each, spec in specs.items() if spec and model_work(spec) == work}
            path, columns = (
                workspace.project.reuse_indexes / f"{name}.sqlite",
                ["content_hash", "prompt"],
            )
            index = ReuseIndex(path, workspace.files, kind, folders, columns)
            self._all_requests[name] = Requests(folders, index)
        requests = self._all_requests[name]
        requests.folders.update(map(fingerprint, own))
        self._index = requests.index
        return requests

    def _results(self, shard: Shard) -> ShardCaptions:
        results = self.step.results(shard)
        assert results is not None  # the model is pinned
        return results

    def _wanted(self, shard: Shard) -> dict[int, Wanted]:
        """By row. An image that has failed gets one more try in each run."""
        if (states := self.step.states(shard))[self.step.name].current:
            return {}
        plan = self.step.plan(shard, states)
        stored = plan.valid(self._results(shard).read().rows)
        failed = {id: row["attempts"] for id, row in stored.items() if row["status"] != "ok"}
        crashed = {id for id in failed if stored[id]["crashed"]}
        at_start = self._attempts_at_start.setdefault(shard.key, failed)
        most = self.compute.max_attempts if self._run.automatic else float("inf")
        settled = (stored.keys() - failed.keys()) | self.workspace.decisions.excluded(shard)
        settled |= {id for id, n in failed.items() if n > at_start.get(id, 0) or n >= most}
        images = {row: each for row, each in plan.images.items() if each[0] not in settled}
        rendered = self._prompts(shard, plan, images)
        return {
            row: Wanted(id, content, rendered[row], failed.get(id, 0), id in crashed)
            for row, (id, content) in images.items()
        }

    def _missing(self, shard: Shard) -> ShardWork:
        results = self._results(shard)
        self.workspace.store.save_spec(results.area, self.step.spec(shard.source) or {})
        requests, sender = self._requests, (self.name, shard.key)
        left, self._waits_for[shard.key] = {}, set()
        for row, wanted in self._copy_stored(shard).items():
            if wanted.key in requests.senders:
                self._waits_for[shard.key].add(requests.senders[wanted.key])
                continue
            left[row], requests.senders[wanted.key] = wanted, sender
            requests.sent.setdefault(sender, []).append(wanted.key)
            if wanted.crashed:
                self._policy.distrust(shard.key, row)
        numbers: dict[str, int] = {}
        prompt_of = {row: numbers.setdefault(w.prompt, len(numbers)) for row, w in left.items()}
        return self._work(
            shard,
            results.fingerprint,
            list(left),
            failed={each.image_id: each.attempts for each in left.values() if each.attempts},
            prompts=list(numbers),
            prompt_of={row: number for row, number in prompt_of.items() if number},
        )

    def _copy_stored(self, shard: Shard) -> dict[int, Wanted]:
        """Gives the shard the results of identical requests. Returns what it still wants."""
        if shard.key in self._looked_up:
            wanted, found = self._looked_up.pop(shard.key)
        else:
            wanted = self._wanted(shard)
            found = self._requests.index.find({each.key for each in wanted.values()})
        copies = {}
        for row, each in wanted.items():
            untimed = {"image_id": each.image_id, "seconds": None, "wait_seconds": None}
            if each.key in found:
                copies[row] = found[each.key] | untimed
            elif failed := self._failed.get(each.key):
                attempts = max(failed["attempts"], each.attempts + 1)
                copies[row] = failed | untimed | {"attempts": attempts}
        if copies:
            self._results(shard).append(list(copies.values()), {"engine": "reuse"})
            self._reused += sum(row["status"] == "ok" for row in copies.values())
        return {row: each for row, each in wanted.items() if row not in copies}

    def _isolate(self, shard: Shard, row: int, error: str) -> bool:
        if (wanted := self._wanted(shard).get(row)) is None:
            return False  # its result was committed just before the crash
        failed = {
            **wanted._asdict(),
            "status": "failed",
            "error": error,
            "crashed": True,
            "attempts": max(wanted.attempts + 1, self.compute.max_attempts),
        }
        self._results(shard).append([failed], {})
        return not wanted.crashed

    def work_done(self, key: str) -> Iterator[Outcome]:
        if self._waits_for.get(key):
            self._parked.add(key)
            self.released(key)
        else:
            outcome = self._outcome(key)
            self.released(key, all_ok=not outcome.error)
            yield outcome

    def released(self, key: str, all_ok: bool = False) -> None:
        """Makes the shard's results known to the shards that wait for them."""
        if self._index is None:  # it stopped before it planned anything
            return
        requests, results = self._requests, self._results(self.shards[key])
        sent = requests.sent.pop((self.name, key), [])
        requests.index.add(results)
        for each in sent:
            del requests.senders[each]
        if sent and not all_ok:
            at_start = self._attempts_at_start[key]
            with contextlib.suppress(OSError):  # then the copies go to the model themselves
                for id, row in results.read().rows.items():
                    if row["status"] != "ok" and row["attempts"] > at_start.get(id, 0):
                        self._failed[row["content_hash"], row["prompt"]] = row

    def _finish(self, shard: Shard) -> Outcome:
        return self.step.fold(shard)
