"""What is left to do, priced from a sample that is run on this machine."""

import math
import statistics
from dataclasses import dataclass
from typing import Any

from caption_assets import prompts
from caption_assets.api.dry_run import Sample, Stopwatch, dry_run
from caption_assets.api.results import Readable
from caption_assets.config.schema import CaptionerSettings
from caption_assets.execution.devices import lay_out
from caption_assets.pipeline.graph import Graph, of_step
from caption_assets.steps.base import Step
from caption_assets.steps.dispatch import loading_title
from caption_assets.steps.generate import Generate
from caption_assets.steps.progress import Progress
from caption_assets.steps.resize import Resize
from caption_assets.steps.scan.changes import Changes, compare
from caption_assets.steps.scan.sample import draw, prompt_values
from caption_assets.steps.sharing import sharing_a_model
from caption_assets.steps.workspace import Workspace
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
    images: dict[Step, int]  # of each step that takes time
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
    if len(steps) > 1 and (cards or all(c.endpoint for c in workspace.config.captioners)):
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
    return _Left(images, unlisted, error)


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
    waiting = {s.captioner: n for s, n in left.images.items() if n and isinstance(s, Generate)}
    launches = []
    while waiting:
        first, *others = waiting
        together = sharing_a_model(workspace, first, others, progress.note) if others else [first]
        launches.append({each.name: waiting.pop(each) for each in together})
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
    steps |= {each for s in steps if not s.takes_partial_inputs for each in s.ancestors}
    captioners = [s.captioner for s in left.images if s in steps and isinstance(s, Generate)]
    samples = [
        Sample(
            row["image"]["bytes"],
            {
                c.name: prompts.render(c.prompt, c.fallback_prompt, prompt_values(member))
                for c in captioners
            },
        )
        for _, member, row in sample
    ]
    size, clock = len(samples), Stopwatch(progress)
    # A captioner with little left shares few of the others' pictures, so it must in the sample too.
    limits = {
        name: math.ceil(size * images / most)
        for launch in launches
        for name, images in launch.items()
        if images < (most := max(launch.values()))
    }
    with dry_run(workspace, samples, clock, [step.name for step in steps], limits) as staged:
        files, staged_steps = staged.files.walk(), Graph(staged)
        rows = records(staged.project, "from captions where seconds is not null")

    estimates = []
    for step, images in left.images.items():
        name = step.captioner.name if isinstance(step, Generate) else step.name
        load = clock.seconds.get(loading_title(name), 0)
        if isinstance(step, Resize):
            # A small sample ends before the pool is warm, so its own work is what counts.
            rate = usable_cores() * size / sum(row["seconds"] for _, _, row in sample)
            pixels = statistics.fmean(len(each.jpeg) for each in samples)
            estimates.append(StepEstimate(step.label, images, rate, 0, 0.5, pixels))
        elif isinstance(step, Generate):
            if images:
                rate, error, stored = _caption_cost(step.captioner, captioners, rows)
                rate *= 1 if step.captioner.endpoint else scale
                estimates.append(StepEstimate(name, images, rate, load, error, stored))
        elif seconds := clock.seconds.get(step.title or ""):
            folders = tuple(f"{folder}/" for folder in staged_steps[step.name].folders([]))
            stored = sum(n for file, n in files.items() if file.startswith(folders)) / size
            rate = size / seconds * (scale if step.uses_model else 1)
            estimates.append(StepEstimate(name, images, rate, load, _LEAST_ERROR, stored))
    return estimates, size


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
