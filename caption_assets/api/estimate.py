"""What is left to do, priced from a sample that is run on this machine."""

import math
import statistics
from dataclasses import dataclass
from typing import Any, NamedTuple

from caption_assets.api.configure import require_valid
from caption_assets.api.dry_run import Stopwatch, dry_run, verifier_keys
from caption_assets.api.results import Readable
from caption_assets.config.schema import CaptionerSettings
from caption_assets.errors import UsageError
from caption_assets.execution.devices import lay_out
from caption_assets.pipeline.graph import Graph, of_step
from caption_assets.steps.base import States, Step
from caption_assets.steps.dispatch import loading_title
from caption_assets.steps.filter import Filter
from caption_assets.steps.generate import Generate
from caption_assets.steps.progress import Progress
from caption_assets.steps.requests import RequestStep
from caption_assets.steps.resize import Resize
from caption_assets.steps.scan.changes import Changes, compare
from caption_assets.steps.scan.sample import draw
from caption_assets.steps.sharing import sharing_a_model
from caption_assets.steps.verify import Verify
from caption_assets.steps.workspace import Workspace
from caption_assets.store.store import Shard
from caption_assets.system.hub_retries import announcing_waits
from caption_assets.system.processes import usable_cores
from caption_assets.tables.query import records

_LEAST_ERROR = 0.15  # machines drift, whatever the sample says
_LEAST_COUNT_ERROR = 0.05  # a few containers may agree by chance
_MOST_ERROR = 0.9
_START_SECONDS = 8  # of a run: Dagster, the scan and the tables


@dataclass(frozen=True)
class StepEstimate:
    name: str
    images: int  # that are left
    images_per_second: float  # on all the GPUs
    load_seconds: float
    error: float  # relative
    bytes_per_image: float
    share: float | None = None  # of the sample that conditions gave it, if `images` rests on that

    @property
    def seconds(self) -> float:
        return self.load_seconds + self.images / self.images_per_second if self.images else 0


@dataclass(frozen=True)
class Estimate(Readable):
    """Each range is the low end, the likeliest value and the high end."""

    steps: list[StepEstimate]
    sample: int
    measured_on: str
    gpus: int  # or machines like this one, if it has none
    hours: list[float]
    cost: list[float] | None
    disk_bytes: list[float]
    extrapolated: bool  # the counts of images, from a few remote containers


@dataclass(frozen=True)
class _Left:
    images: dict[Step, int]  # of each step that takes time; at most, if conditions choose them
    survey: dict[Shard, States]
    incoming: int  # that no shard has yet
    unlisted: int  # of each of those, how many are only expected in unlisted containers
    error: float  # of that figure, relative


def estimate(
    workspace: Workspace,
    count: int | None,
    gpus: int | None,
    price: float | None,
    progress: Progress,
) -> Estimate:
    """`price` is for an hour of one GPU."""
    require_valid(workspace)
    graph = Graph(workspace)
    cards = lay_out(workspace.config.compute, 1 << 20).gpus
    here = max(1, len(cards))
    gpus = gpus or here
    progress.begin("Counting what is left")
    with announcing_waits(progress.note):
        left, steps, size = _left(graph, progress), list[StepEstimate](), 0
        launches = _launches(workspace, left, progress)
        if any(left.images.values()):
            count = count or (2048 * here if cards else 32)
            steps, size = _measure(workspace, left, launches, count, gpus / here, progress)
    miscount = left.error * left.unlisted / max(1, left.images[graph[Resize.name]])
    seconds = sum(step.seconds for step in steps) + _START_SECONDS * bool(steps)
    all_served = all(captioner.endpoint for captioner in workspace.config.captioners)
    # Duplicates are known only when all images are resized, so no captioner starts before.
    resizes_first = any(isinstance(step, Filter) and step.needs_all_shards for step in graph)
    if len(steps) > 1 and (cards or all_served) and not resizes_first:
        together = next((each for each in launches if steps[1].name in each), {})
        first_model = [step for step in steps[2:] if step.name in together] + steps[1:2]
        seconds -= min(
            steps[0].seconds, sum(s.seconds for s in first_model)
        )  # it resizes meanwhile
    slack = sum(step.seconds * min(_MOST_ERROR, step.error + miscount) for step in steps)
    hours = [max(0, seconds + sign * slack) / 3600 for sign in (-1, 0, 1)]
    disk = sum(step.images * step.bytes_per_image for step in steps)
    return Estimate(
        steps,
        size,
        f"{len(cards)} x {cards[0].name}" if cards else "the CPU",
        gpus,
        hours,
        None if price is None else [each * gpus * price for each in hours],
        [disk * (1 + sign * min(_MOST_ERROR, _LEAST_ERROR + miscount)) for sign in (-1, 0, 1)],
        extrapolated=bool(left.unlisted and left.error),
    )


def _left(graph: Graph, progress: Progress) -> _Left:
    workspace = graph.workspace
    found = compare(workspace, extrapolate=True)
    for changes in found:
        if changes.partial:
            progress.note(f"{changes.source}: {changes.partial.describe()}.")
    unlisted, error = _unlisted(found, workspace.config.select.limit)
    incoming = unlisted + sum(len(changes.incoming) for changes in found)
    survey = graph.survey()
    images = {s: s.images_left(of_step(survey, s), incoming) for s in graph if s.title}
    return _Left(images, survey, incoming, unlisted, error)


def _unlisted(found: list[Changes], limit: int) -> tuple[int, float]:
    """How many images a run would take from the containers that were not listed, and its error.

    The error is 0 where the limit settles the count.
    """
    samples = [changes.partial for changes in found if changes.partial]
    expected = round(sum(sample.total() - sample.count() for sample in samples))
    room = limit - sum(changes.found - changes.unselected for changes in found)
    done = sum(changes.unchecked for changes in found)
    if limit and room < expected:
        return max(0, room - done), 0
    return max(0, expected - done), max([_LEAST_COUNT_ERROR, *(s.error() for s in samples)])


def _launches(workspace: Workspace, left: _Left, progress: Progress) -> list[dict[str, int]]:
    """For each model that a run would load, how many images its captioners have left, by name."""
    waiting = {s: n for s, n in left.images.items() if n and isinstance(s, Generate)}
    launches = []
    while waiting:
        first, *others = waiting
        together = sharing_a_model(first, others, progress.note) if others else [first]
        launches.append({each.label: waiting.pop(each) for each in together})
    return launches


def _measure(
    workspace: Workspace,
    left: _Left,
    launches: list[dict[str, int]],
    count: int,
    scale: float,
    progress: Progress,
) -> tuple[list[StepEstimate], int]:
    """`scale` is how many times this machine's GPUs the estimate is for."""
    progress.begin("Drawing the sample")
    sample = list(draw(workspace, count, workspace.config.select.seed))  # from the same containers
    steps = {step for step, images in left.images.items() if images}
    # The scorer is timed with whatever captions there are. Other steps need their inputs.
    needy = [s for s in steps if isinstance(s, RequestStep) or not s.takes_partial_inputs]
    steps |= {each for step in needy for each in step.ancestors}
    captioning = [s for s in left.images if s in steps and isinstance(s, Generate)]
    captioners = [_as_it_is_verified(step, left) for step in captioning]
    size, clock = len(sample), Stopwatch(progress)
    # A captioner with little left shares few of the others' pictures, so it must in the sample too.
    # Not in a chain, where the sample has to show how many images get through.
    chained = {e.label for s in captioning if s.chain.narrows for e in (s, *s.ancestors)}
    limits = {
        name: math.ceil(size * images / most)
        for launch in launches
        for name, images in launch.items()
        if images < (most := max(launch.values())) and name not in chained
    }
    names = [step.name for step in steps]
    with dry_run(workspace, sample, captioners, clock, names, limits) as staged:
        files, through = staged.workspace.files.walk(), _let_through(staged, size)
        rows = records(staged.workspace.project, "from captions where seconds is not null")
        folders = {step.name: tuple(f"{each}/" for each in step.folders([])) for step in staged}
        verifying = {s.name: _verifying_cost(s) for s in staged if isinstance(s, Verify)}

    estimates = []
    for step, images in left.images.items():
        name = step.label if isinstance(step, RequestStep) else step.name
        load = clock.seconds.get(loading_title(name), 0)
        if isinstance(step, Resize):
            # A small sample ends before the pool is warm, so its own work is what counts.
            rate = usable_cores() * size / sum(row["seconds"] for _, _, row in sample)
            pixels = statistics.fmean(len(row["image"]["bytes"]) for _, _, row in sample)
            estimates.append(StepEstimate(step.label, images, rate, 0, 0.5, pixels))
        elif isinstance(step, Generate):
            if not images:
                continue
            if not rows:
                raise UsageError(
                    f"No captioner was asked about any of the sample's {size:,} images, so nothing "
                    "was timed. Raise --images, or loosen the conditions; `try` shows their effect."
                )
            rate, error, stored = _caption_cost(step.captioner, captioners, rows)
            rate *= 1 if step.captioner.endpoint else scale
            expected, share = _expected(step, left, through)
            if share is not None:  # two standard errors of a share that is found in a sample
                error = math.hypot(error, 2 * math.sqrt((1 - share) / max(1, share * size)))
            estimates.append(StepEstimate(name, expected, rate, load, error, stored, share))
        elif isinstance(step, Verify):
            if images and (cost := verifying.get(step.name)):
                if step.writer:
                    images += _expected(step.writer, left, through)[0] - left.images[step.writer]
                rate = cost[0] * (1 if step.asks.endpoint else scale)
                estimates.append(StepEstimate(name, images, rate, load, _LEAST_ERROR, cost[1]))
        elif seconds := clock.seconds.get(step.title or ""):
            stored = sum(n for f, n in files.items() if f.startswith(folders[step.name])) / size
            rate = size / seconds * (scale if step.uses_model else 1)
            estimates.append(StepEstimate(name, images, rate, load, _LEAST_ERROR, stored))
    return estimates, size


def _as_it_is_verified(step: Generate, left: _Left) -> CaptionerSettings:
    """Stored captions need a look of their own to be verified, so the sample's get one too."""
    for other, images in left.images.items():
        if isinstance(other, Verify) and other.writer is step and images > left.images[step]:
            keys = verifier_keys(step.workspace, other.asks)
            return step.captioner.model_copy(update={"verify_with": keys})
    return step.captioner


def _verifying_cost(step: Verify) -> tuple[float, float] | None:
    """Images a second and bytes an image. None if the time is in the captioner's own."""
    rows = [row for shard in step.workspace.shards() for row in step.rows(shard).to_pylist()]
    if not (timed := [row for row in rows if row["seconds"]]):
        return None
    # Its text once more, and each claim in `claims`, `merged` and the tables.
    stored = statistics.fmean(len(row["prompt"]) / 2 + 40 * len(row["claims"]) for row in timed)
    return len(timed) / sum(row["seconds"] for row in timed), stored


class _Through(NamedTuple):
    """The shares of the sample that get through."""

    filter: float
    asked: dict[str, float]  # by step, of the captioners that conditions narrow further


def _let_through(staged: Graph, size: int) -> _Through:
    survey = staged.survey().values()
    dropped = sum(s[Filter.name].rejected for s in survey if Filter.name in s)
    asked = {
        step.name: sum(s[step.name].ok + s[step.name].failed for s in survey) / size
        for step in staged
        if isinstance(step, Generate) and step.chain.narrows
    }
    return _Through(1 - dropped / size, asked)


def _expected(step: Generate, left: _Left, through: _Through) -> tuple[int, float | None]:
    """How many images a captioner has left, and the sample's share if that had a part in it.

    Where a shard's conditions have been tested, its count is exact.
    """
    share = through.asked.get(step.name, through.filter)
    images = 0 if step.captioner.only else left.incoming * share
    for states in left.survey.values():
        state = states[step.name]
        if not step.is_planned(states):
            images += max(0, (state.ok + state.pending) * share - state.ok)
            continue
        # Those that wait have passed the filter, and the conditions of each step that is decided.
        decided = [each.name for each in step.earlier if not states[each.name].waiting]
        reach = min([through.filter, *(through.asked.get(name, 1) for name in decided)])
        images += state.pending - state.waiting + state.failed
        images += state.waiting * (share / reach if reach else 0)
    return round(images), None if round(images) == left.images[step] or share == 1 else share


def _caption_cost(
    captioner: CaptionerSettings, captioners: list[CaptionerSettings], rows: list[dict[str, Any]]
) -> tuple[float, float, float]:
    """Images a second, the relative error of that, and bytes an image, from the sample's rows."""
    # One that has no rows of its own reused those of a twin.
    twins = [each.name for each in captioners if each.model == captioner.model]
    mine = [row for row in rows if row["captioner"] == captioner.name]
    mine = mine or [row for row in rows if row["captioner"] in twins] or rows
    tokens = [row["output_tokens"] or 1 for row in mine]
    error = 2 * statistics.pstdev(tokens) / statistics.fmean(tokens) / len(tokens) ** 0.5
    # Stored three times, compressed to about a half: in `captions`, `merged` and the tables.
    text = statistics.fmean(len((row["caption"] or "").encode()) for row in mine)
    rate = len(mine) / sum(row["seconds"] for row in mine)
    return rate, min(0.5, max(_LEAST_ERROR, error)), 1.5 * text + 200
