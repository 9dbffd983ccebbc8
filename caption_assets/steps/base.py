"""What a step of the pipeline is. Assets, `status`, `estimate` and `gc` are derived from steps."""

import contextlib
import dataclasses
import inspect
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import pyarrow as pa
import pyarrow.compute as pc

from caption_assets.config.schema import Compute
from caption_assets.errors import DiskFull, UsageError, describe, is_interrupted_query
from caption_assets.execution.launcher import Launchers
from caption_assets.steps.faults import retried
from caption_assets.steps.progress import Outcome, Progress
from caption_assets.steps.workspace import Workspace
from caption_assets.store.fingerprints import Spec, fingerprint
from caption_assets.store.store import Shard


@dataclass(frozen=True)
class StepState:
    """How far one step has come with one shard. The counts are of the shard's live images."""

    ok: int = 0
    rejected: int = 0  # for good, which leaves no work
    failed: int = 0  # to be tried again
    pending: int = 0
    waiting: int = 0  # of the pending, those that lack an earlier captioner's answer
    attempts: int = 0  # the fewest that a failed image has had
    error: str = ""  # why it cannot tell which images are its work; a run would stop there
    version: str = ""  # differs when the stored rows do
    current: bool = False  # nothing is left to make from the inputs as they are
    done: bool = False  # current, and so are all its inputs. `states_of` sets this


States = Mapping[str, StepState]  # of one shard, by step name
Finding = tuple[bool, str]  # whether a check passed, and what it found
Outcomes = Generator[Outcome | None, None, None]  # None while the step waits for something


@dataclass(frozen=True)
class Check:
    """A test of one shard's stored result, shown as a Dagster asset check."""

    name: str
    description: str
    test: Callable[[Shard], Finding]

    def run(self, shard: Shard) -> Finding:
        try:
            return self.test(shard)
        except FileNotFoundError:
            return False, "it has not been made"
        except OSError as error:
            return False, describe(error)


class Query(NamedTuple):
    """Where a step's results are in the DuckDB tables."""

    table: str
    columns: str
    where: str = ""


@dataclass
class Run:
    """What the steps of one run share."""

    compute: Compute
    progress: Progress
    launchers: Launchers
    automatic: bool = False  # a schedule's, which skips the images that have used up their attempts
    reserved_cores: int = 0  # that a model's workers need just now


@dataclass
class ShardQueue:
    """The shards that a step is to do. Each becomes ready when the earlier steps are through."""

    coming: dict[str, Shard]  # all that the step has not taken yet, ready or not
    ready: deque[Shard] = field(default_factory=deque)
    # If it `needs_all_shards`: the project's, once the earlier steps are through with all.
    all_shards: list[Shard] | None = None

    def take(self) -> Shard | None:
        return self.coming.pop(self.ready.popleft().key) if self.ready else None


class Step:
    """Makes one result for each shard, from the results of the steps named in `inputs`.

    A subclass sets `name` and `inputs` and writes `make`. Its tables are then stored, retried,
    and made again when an input or `version` changes. The built-in steps keep results of their
    own kinds, and so override more.
    """

    name: str  # its asset key
    inputs: Sequence[str] = ()  # "captions" stands for every "captions/<name>"
    version: str = "1"  # of its code and settings

    kind = "parquet"  # the asset's icon
    query: Query | None = None
    uses_model = False  # such steps run one after another, as each takes all the GPUs
    on_demand = False  # it runs whenever a selected step needs it
    takes_partial_inputs = False  # it runs even if some images have failed upstream
    keeps_removed_images = False  # its file stays when all of a shard's images are gone
    made_by: str | None = None  # another step, whose run makes and reports this one's result too
    needs_all_shards = False  # its on-demand inputs are made for the shards outside a run too

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.files = workspace.files
        self.upstream: list[Step] = []  # the steps in `inputs`. The graph fills in both lists
        self.ancestors: list[Step] = []  # those, their inputs and so on, in the graph's order

    @classmethod
    def instances(cls, workspace: Workspace) -> list[Self]:
        """The steps of this class that a project has: one, several or none."""
        return [cls(workspace)]

    def make(self, shard: Shard) -> pa.Table:
        raise NotImplementedError(f"{type(self).__name__} has no method make(shard)")

    def read(self, name: str, shard: Shard) -> pa.Table:
        """The rows that one of this step's inputs has for the shard.

        Those of "captions" are all captioners', and have a column `captioner`.
        """
        tables = []
        for step in self.upstream:
            if step.name == name:
                return step.rows(shard)
            if step.name.startswith(f"{name}/"):
                rows = step.rows(shard)
                tables.append(rows.append_column("captioner", pa.repeat(step.label, len(rows))))
        if tables:
            return pa.concat_tables(tables, promote_options="default")
        raise UsageError(f"The step {self.name} reads {name!r}. Add that to its `inputs`.")

    # How it is shown

    @property
    def description(self) -> str:
        return inspect.cleandoc(type(self).__doc__ or "")

    @property
    def label(self) -> str:
        """Its name in messages."""
        return self.name

    @property
    def title(self) -> str | None:
        """Of its progress bar. A step with none is too quick to show, or to estimate."""
        return f"Making {self.name}"

    @property
    def metadata(self) -> dict[str, Any]:
        return {}

    def checks(self) -> list[Check]:
        return []

    # What is stored

    @property
    def _spec(self) -> Spec:
        return {"step": self.name, "version": self.version}

    def folders(self, shards: Iterable[Shard]) -> set[str]:
        """Those of the store that hold its results under today's settings. `gc` keeps them."""
        return {f"steps/{self.name}/{fingerprint(self._spec)}"}

    def file(self, shard: Shard) -> str:
        [folder] = self.folders([shard])
        return f"{folder}/{shard.key}.parquet"

    def rows(self, shard: Shard) -> pa.Table:
        return self.files.read_table(self.file(shard))

    def state(self, shard: Shard, earlier: States) -> StepState:
        """`earlier` has its ancestors' states. What cannot be read counts as not made."""
        with contextlib.suppress(OSError):
            footer = self.files.footer(self.file(shard))
            if footer and footer["inputs"] == self._input_versions(earlier):
                return StepState(ok=shard.live, version=footer["write_id"], current=True)
        return StepState(pending=shard.live)

    def states(self, shard: Shard) -> States:
        """How far this step, and each step before it, has come with the shard."""
        return states_of([*self.ancestors, self], shard)

    def _input_versions(self, states: States) -> dict[str, str]:
        """With that of the first step, which changes whenever an image is removed."""
        steps = [*self.ancestors[:1], *self.upstream]
        return {step.name: states[step.name].version for step in steps}

    def is_cleared(self, shard: Shard) -> bool:
        """For a shard whose images are all gone: whether no file of it is left to remove."""
        return self.keeps_removed_images or not self.files.exists(self.file(shard))

    def failed_images(self, shard: Shard) -> list[dict[str, str]]:
        """A row to show for each image that counts as `failed`."""
        return []

    # What is left

    def images_left(self, states: Mapping[Shard, StepState], incoming: int = 0) -> int:
        """How many it would work on, if a scan added `incoming` more."""
        return incoming + sum(shard.live for shard, state in states.items() if not state.done)

    def next_run(self, states: Mapping[Shard, StepState]) -> list[str]:
        """What a run would do, for `status`."""
        left = self.images_left(states)
        return [f"make {self.name} for {left:,} images"] if left else []

    def missing_inputs(self, states: States) -> str | None:
        """Says which assets must be made before this one can be whole."""
        missing = [step for step in self.ancestors if not states[step.name].done]
        missing = [step for step in missing if not (step.on_demand or step.made_by)] or missing
        if not missing:
            return None
        group = missing[0].name.partition("/")[0]
        names = [step.name for step in missing if step.name.partition("/")[0] == group]
        return f"it lacks {group}; materialize {', '.join(names)} first"

    def blocked(self, shard: Shard, failed: set[str]) -> str | None:
        """Why it cannot start on the shard. The steps in `failed` have just failed on it."""
        return None if self.takes_partial_inputs else self.missing_inputs(self.states(shard))

    # Making it

    def run(self, queue: ShardQueue, run: Run) -> Outcomes:
        """One outcome for each shard of the queue, whether or not it was done before."""
        progress, begun = run.progress.lane(), False
        while queue.coming:
            if (shard := queue.take()) is None:
                yield None
                continue
            try:
                if not self.states(shard)[self.name].current:
                    if self.title and not begun:
                        left = {s: self.states(s)[self.name] for s in queue.coming.values()}
                        progress.begin(self.title, self.images_left(left, shard.live))
                        begun = True
                    retried(run.compute, self.update, shard)
                    if begun:
                        progress.advance(shard.live)
                outcome = self.describe(shard)
            except DiskFull:
                raise
            except Exception as error:  # `make` is someone else's code
                if is_interrupted_query(error):
                    raise KeyboardInterrupt from None
                progress.output(traceback.format_exc())
                outcome = self.failure(shard, error)
            yield outcome
        progress.end()

    def run_with_others(self, waiting: dict["Step", ShardQueue], run: Run) -> Outcomes:
        """Takes itself out of the steps that wait for their turn, with any that it runs with."""
        return self.run(waiting.pop(self), run)

    def update(self, shard: Shard) -> None:
        """Makes the shard's result and stores it."""
        footer = {"inputs": self._input_versions(self.states(shard))}
        table = self.make(shard)
        if not isinstance(table, pa.Table):
            raise UsageError(
                f"{type(self).__name__}.make gave a {type(table).__name__}. Return a pyarrow Table."
            )
        self.workspace.store.save_spec(f"steps/{self.name}", self._spec)
        self.files.write_table(self.file(shard), table, footer)

    def describe(self, shard: Shard) -> Outcome:
        """The outcome of a shard whose result is stored. May raise `OSError`."""
        rows, file = self.rows(shard), f"{self.files.url}/{self.file(shard)}"
        return self.success(shard, len(rows), rows[:5].to_pylist(), file=file)

    def success(
        self, shard: Shard, rows: int, preview: Sequence[dict[str, Any]] = (), /, **figures: Any
    ) -> Outcome:
        version = self.states(shard)[self.name].version
        shown = list(preview)
        return Outcome(self.name, self.label, shard.key, version, rows, figures, shown)

    def failure(self, shard: Shard, error: Exception | str, *, knock_on: bool = False) -> Outcome:
        return Outcome(
            self.name,
            self.label,
            shard.key,
            error=error if isinstance(error, str) else describe(error),
            usage_error=isinstance(error, UsageError),
            knock_on=knock_on,
        )


def live_rows(table: pa.Table, shard: Shard) -> pa.Table:
    """Drops the rows of the images that a scan has found removed or changed."""
    return table.filter(
        pc.invert(pc.is_in(table["image_id"], pa.array(shard.retired, pa.string())))
    )


def states_of(steps: Iterable[Step], shard: Shard) -> States:
    """`steps` are in the graph's order. Reads only footers where it can, and never a pixel."""
    states: dict[str, StepState] = {}
    for step in steps:
        state = step.state(shard, states)
        done = state.current and all(states[each.name].done for each in step.upstream)
        states[step.name] = dataclasses.replace(state, done=done)
    return states
