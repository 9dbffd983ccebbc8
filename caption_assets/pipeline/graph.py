"""A project's steps, in the order of their inputs, and how far each has come. Writes nothing."""

import graphlib
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import cast

from caption_assets import plugins
from caption_assets.errors import UsageError
from caption_assets.steps.base import States, Step, StepState, states_of
from caption_assets.steps.embed import Embed
from caption_assets.steps.filter import Filter
from caption_assets.steps.generate import Generate
from caption_assets.steps.merge import Merge
from caption_assets.steps.raw import RawShards
from caption_assets.steps.resize import Resize
from caption_assets.steps.score import Score
from caption_assets.steps.verify import Verify
from caption_assets.steps.workspace import Workspace
from caption_assets.store.store import Shard

# Other packages add theirs by an entry point in `caption_assets.steps`.
STEPS: list[type[Step]] = [RawShards, Resize, Filter, Generate, Verify, Embed, Score, Merge]

CLEARED = StepState(version="empty", current=True, done=True)  # of a shard whose images are gone
_RESERVED = {"captions", "claims", Filter.name, Embed.name, Score.name, "quality_stats"}


class Graph:
    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        steps = {step.name: step for kind in STEPS for step in kind.instances(workspace)}
        for step in _outside_steps(workspace):
            if step.name in steps or step.name in _RESERVED:
                raise UsageError(f"There is a step {step.name} already. Give yours another name.")
            steps[step.name] = step
        self._steps = _connect(steps)

    def __iter__(self) -> Iterator[Step]:
        """Each step comes after its inputs."""
        return iter(self._steps.values())

    def __getitem__(self, name: str) -> Step:
        return self._steps[name]

    @property
    def merge(self) -> Merge:
        return cast(Merge, self[Merge.name])

    @property
    def filter(self) -> Filter | None:
        return cast(Filter | None, self._steps.get(Filter.name))

    def states(self, shard: Shard) -> States:
        if self.workspace.is_live(shard):
            return states_of(self, shard)
        return {step.name: CLEARED if step.is_cleared(shard) else StepState() for step in self}

    def survey(self, shards: list[Shard] | None = None) -> dict[Shard, States]:
        """The states of these shards, or of all that have images."""
        shards = self.workspace.shards() if shards is None else shards
        if self.workspace.files.local:
            return {shard: self.states(shard) for shard in shards}
        first = [self.states(shard) for shard in shards[:1]]  # reads what all the threads need
        with ThreadPoolExecutor(16) as pool:
            return dict(zip(shards, [*first, *pool.map(self.states, shards[1:])], strict=True))

    def attempts_exhausted(self, states: States) -> bool:
        """Whether all that a shard lacks is for images that have used up their attempts."""
        most = self.workspace.config.compute.max_attempts
        unfinished = [
            state
            for step in self
            if not (state := states[step.name]).current
            and (step.takes_partial_inputs or not step.missing_inputs(states))
            and not (state.waiting and state.waiting == state.pending and not state.failed)
        ]
        return bool(unfinished) and all(
            state.pending == state.waiting and state.attempts >= most for state in unfinished
        )


def is_done(states: States) -> bool:
    return all(state.done for state in states.values())


def of_step(survey: dict[Shard, States], step: Step) -> dict[Shard, StepState]:
    return {shard: states[step.name] for shard, states in survey.items()}


def _outside_steps(workspace: Workspace) -> Iterator[Step]:
    for point in sorted(plugins.installed(plugins.STEPS)):
        kind = plugins.load(plugins.STEPS, point)
        if not (isinstance(kind, type) and issubclass(kind, Step)):
            raise UsageError(f"The plug-in {point} is no step. Derive it from caption_assets.Step.")
        for step in kind.instances(workspace):
            if not re.fullmatch(r"[a-z][a-z0-9_]*", str(getattr(step, "name", ""))):
                raise UsageError(
                    f"Give the step {point} a `name` of lower-case letters, digits and _."
                )
            if workspace.outside_steps is None or step.name in workspace.outside_steps:
                yield step


def _connect(steps: dict[str, Step]) -> dict[str, Step]:
    """Fills in each step's `upstream` and `ancestors`, and puts it after them."""
    for step in steps.values():
        for name in [step.inputs] if isinstance(step.inputs, str) else step.inputs or ():
            found = [each for key, each in steps.items() if name in (key, key.partition("/")[0])]
            if not found and name not in ("captions", "claims"):
                raise UsageError(
                    f"The step {step.name} has the input {name!r}, which this project lacks. "
                    f"Name one of {', '.join(steps)}, or uninstall the step's package."
                )
            step.upstream += found
        if not step.upstream and step.name != RawShards.name:  # it must hear of removed images
            step.upstream.append(steps[RawShards.name])
    try:
        graphlib.TopologicalSorter({step: step.upstream for step in steps.values()}).prepare()
    except graphlib.CycleError as error:
        cycle = " -> ".join(step.name for step in error.args[1])
        raise UsageError(f"The steps' inputs form a cycle: {cycle}. Remove one.") from None
    ordered: dict[str, Step] = {}

    def place(step: Step) -> None:
        if step.name not in ordered:
            for each in step.upstream:
                place(each)
            above = {other for each in step.upstream for other in (each, *each.ancestors)}
            step.ancestors = [each for each in ordered.values() if each in above]
            ordered[step.name] = step

    for step in steps.values():
        place(step)
    return ordered
