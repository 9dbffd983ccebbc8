"""Takes shards through the graph. A step starts on a shard as soon as its inputs have landed."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Generator, Iterator

from caption_assets.config.schema import Compute
from caption_assets.execution.launcher import Launchers
from caption_assets.pipeline.graph import CLEARED, Graph
from caption_assets.steps.base import Outcomes, Run, ShardQueue, Step
from caption_assets.steps.progress import Outcome, Progress
from caption_assets.store.filtered import PICTURES_FILE
from caption_assets.store.store import Shard, shard_of
from caption_assets.system.hub_retries import announcing_waits
from caption_assets.system.locks import hold
from caption_assets.system.prefetch import pauses


def run_steps(
    graph: Graph,
    shards: list[Shard],
    progress: Progress,
    afterwards: Callable[[], object],
    *,
    selected: Collection[str] | None = None,
    compute: Compute | None = None,
    automatic: bool = False,
) -> Generator[Outcome, None, None]:
    """An outcome for each selected step and shard, whether it was done earlier or not.

    One shard's failure stops no other. `afterwards` is called without the run's lock, to build the
    tables. A shard in which a step or that call finds a damaged file goes round again, so it may
    have several outcomes for one step, of which the last holds.
    """
    workspace, launchers = graph.workspace, Launchers(graph.workspace.project.scratch)
    run = Run(compute or workspace.config.compute, progress, launchers, automatic)
    names = {step.name for step in graph} if selected is None else set(selected)
    repaired: set[str] = set()  # each file only once, so that the rounds end

    def damaged() -> set[str]:
        if PICTURES_FILE in (found := workspace.files.damaged.keys() - repaired):  # of all shards
            return {shard.key for shard in shards}
        return set(map(shard_of, found))

    while True:
        again = set()
        with (
            hold(workspace.project.run_lock, "another run of this project", progress.note),
            workspace.files.repairing(progress.note),
            announcing_waits(progress.note),
            contextlib.closing(launchers),
        ):
            workspace.project.unbuilt.touch()
            workspace.files.damaged.clear()
            workspace.reload_decisions()
            workspace.restore_specs()
            progress.end()
            with contextlib.closing(_Round(graph, shards, names, run).outcomes()) as outcomes:
                for outcome in outcomes:
                    if outcome.error and outcome.shard in damaged():
                        again.add(outcome.shard)
                    else:
                        yield outcome
        repaired |= workspace.files.damaged.keys()
        if not again:
            afterwards()
            # Building the tables has merged again whatever it could not read there.
            repaired |= {name for name in workspace.files.damaged if name.startswith("merged/")}
            again = damaged()
            repaired |= workspace.files.damaged.keys()
        if not (shards := [shard for shard in shards if shard.key in again]):
            return
        names |= {step.name for step in graph if step.on_demand}


class _Round:
    """Each step is a generator that yields None while it waits, so one thread drives them all."""

    def __init__(self, graph: Graph, shards: list[Shard], selected: set[str], run: Run) -> None:
        self._graph = graph
        self._run = run
        self._gone = [shard for shard in shards if not graph.workspace.is_live(shard)]
        live = {shard.key: shard for shard in shards if graph.workspace.is_live(shard)}
        self._shards = live
        # By step, the one whose run makes it: itself, unless its `made_by` is selected.
        self._makers = {
            step: graph[step.made_by] if step.made_by and step.made_by in selected else step
            for step in graph
        }
        self._selected = [step for step in graph if self._makers[step].name in selected]
        demanded = _demanded(self._selected)
        self._barriers = [s for s in (*self._selected, *demanded) if s.needs_all_shards]
        everywhere = _demanded(self._barriers)
        self._all = {s.key: s for s in graph.workspace.shards()} | live if self._barriers else live
        self._queues: dict[Step, ShardQueue] = {}
        for step in graph:
            whole = step in self._selected or step in self._barriers
            if self._makers[step] is step and (whole or step in demanded):
                self._queues[step] = ShardQueue(
                    {
                        key: shard
                        for key, shard in (self._all if step in everywhere else live).items()
                        if (whole and key in live) or not step.states(shard)[step.name].done
                    }
                )
        self._after = {
            step: {self._makers[each] for each in step.ancestors} - {step} for step in graph
        }
        # By shard: the steps that are yet to report, those of them that wait, and failed ones.
        self._open = {k: {s for s, q in self._queues.items() if k in q.coming} for k in self._all}
        self._waiting = {key: set(steps) for key, steps in self._open.items()}
        self._failed: dict[str, set[str]] = defaultdict(set)

    def outcomes(self) -> Generator[Outcome, None, None]:
        for shard in self._gone:
            for step in self._selected:
                if not step.is_cleared(shard):
                    step.files.remove(step.file(shard))
                yield Outcome(step.name, step.label, shard.key, CLEARED.version)
        for key in self._all:
            yield from self._release(key)
        with contextlib.ExitStack() as stack:
            running: dict[Step, Outcomes] = {}
            unstarted, waits = dict(self._queues), pauses()
            while unstarted or running:
                self._lift_barriers()
                for step in list(unstarted):
                    must_wait = step.uses_model and any(each.uses_model for each in running)
                    if step in unstarted and not must_wait:
                        outcomes = step.run_with_others(unstarted, self._run)
                        running[step] = stack.enter_context(contextlib.closing(outcomes))
                idle = True
                for step, outcomes in list(running.items()):
                    try:
                        outcome = next(outcomes)
                    except StopIteration:
                        del running[step]
                        idle = False
                        continue
                    if outcome:
                        idle = False
                        yield from self._record(outcome)
                        yield from self._release(outcome.shard)
                if idle:
                    time.sleep(next(waits))
                else:
                    waits = pauses()

    def _lift_barriers(self) -> None:
        for step in self._barriers:
            queue, earlier = self._queues[step], self._after[step]
            if queue.all_shards is None and all(map(earlier.isdisjoint, self._open.values())):
                queue.all_shards = list(self._all.values())

    def _record(self, outcome: Outcome) -> Iterator[Outcome]:
        """Passes it on, if it is of one of the run's own shards."""
        if outcome.shard in self._shards:
            yield outcome
        elif outcome.error and not outcome.knock_on:
            self._run.progress.note(outcome.problem())
        self._open[outcome.shard].discard(self._graph[outcome.step])
        if outcome.error:
            self._failed[outcome.shard].add(outcome.step)

    def _release(self, key: str) -> Iterator[Outcome]:
        """Hands the shard to each step that has nothing more to wait for, or fails it there."""
        shard = self._all[key]
        for step, queue in self._queues.items():
            if step not in self._waiting[key] or not self._open[key].isdisjoint(self._after[step]):
                continue
            self._waiting[key].remove(step)
            if (reason := step.blocked(shard, self._failed[key])) is None:
                queue.ready.append(shard)
                continue
            del queue.coming[key]
            for each in self._graph:
                if self._makers[each] is step:
                    yield from self._record(each.failure(shard, reason, knock_on=True))


def _demanded(steps: list[Step]) -> set[Step]:
    """Their inputs that are made on demand, and the same of those."""
    inputs = [each for step in steps for each in step.upstream if each.on_demand]
    return {*inputs, *_demanded(inputs)} if inputs else set()
