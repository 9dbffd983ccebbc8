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
        return {shard_of(name) for name in workspace.files.damaged.keys() - repaired}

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
        selected = selected | {
            step.made_by for step in graph if step.name in selected and step.made_by
        }
        self._selected = [step for step in graph if {step.name, step.made_by} & selected]
        demanded = {each for step in self._selected for each in step.upstream if each.on_demand}
        self._queues: dict[Step, ShardQueue] = {}
        for step in graph:
            if step in self._selected and not step.made_by:
                self._queues[step] = ShardQueue(dict(live))
            elif step in demanded:
                missing = {k: s for k, s in live.items() if not step.states(s)[step.name].done}
                self._queues[step] = ShardQueue(missing)
        self._shards = live
        self._after = {
            step: {graph[each.made_by or each.name] for each in step.ancestors} - {step}
            for step in graph
        }
        # By shard: the steps that are yet to report, those of them that wait, and failed ones.
        self._open = {key: {s for s, q in self._queues.items() if key in q.coming} for key in live}
        self._waiting = {key: set(steps) for key, steps in self._open.items()}
        self._failed: dict[str, set[str]] = defaultdict(set)

    def outcomes(self) -> Generator[Outcome, None, None]:
        for shard in self._gone:
            for step in self._selected:
                if not step.is_cleared(shard):
                    step.files.remove(step.file(shard))
                yield Outcome(step.name, step.label, shard.key, CLEARED.version)
        for key in self._shards:
            yield from self._release(key)
        with contextlib.ExitStack() as stack:
            running: dict[Step, Outcomes] = {}
            unstarted, waits = dict(self._queues), pauses()
            while unstarted or running:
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
                        yield outcome
                        self._record(outcome)
                        yield from self._release(outcome.shard)
                if idle:
                    time.sleep(next(waits))
                else:
                    waits = pauses()

    def _record(self, outcome: Outcome) -> None:
        self._open[outcome.shard].discard(self._graph[outcome.step])
        if outcome.error:
            self._failed[outcome.shard].add(outcome.step)

    def _release(self, key: str) -> Iterator[Outcome]:
        """Hands the shard to each step that has nothing more to wait for, or fails it there."""
        shard = self._shards[key]
        for step, queue in self._queues.items():
            if step not in self._waiting[key] or not self._open[key].isdisjoint(self._after[step]):
                continue
            self._waiting[key].remove(step)
            if (reason := step.blocked(shard, self._failed[key])) is None:
                queue.ready.append(shard)
                continue
            del queue.coming[key]
            for each in self._graph:
                if step.name in (each.name, each.made_by):
                    yield (outcome := each.failure(shard, reason, knock_on=True))
                    self._record(outcome)
