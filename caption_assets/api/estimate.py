"""What is left to do, priced from a sample that is run on this machine."""

import statistics
from dataclasses import dataclass

from caption_assets import prompts
from caption_assets.api.dry_run import Stopwatch, Take, rehearse
from caption_assets.execution.devices import lay_out
from caption_assets.steps.dispatch import loading
from caption_assets.steps.inventory import shard_states
from caption_assets.steps.progress import Progress
from caption_assets.steps.scan.changes import Changes, compare
from caption_assets.steps.scan.sample import draw, prompt_values
from caption_assets.steps.score import TITLE as SCORING
from caption_assets.steps.workspace import Workspace
from caption_assets.system.hub_retries import announcing_waits
from caption_assets.system.processes import usable_cores
from caption_assets.tables.query import records

_LEAST_ERROR = 0.15  # machines drift, whatever the sample says
_LEAST_COUNT_ERROR = 0.05  # a few containers may agree by chance
_MOST_ERROR = 0.9
_START_SECONDS = 8  # of a run: Dagster, the scan and the tables


@dataclass(frozen=True)
class Step:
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
class Estimate:
    """Each range is the low end, the likeliest value and the high end."""

    steps: list[Step]
    sample: int
    measured_on: str
    gpus: int  # or machines like this one, if it has none
    hours: list[float]
    cost: list[float] | None
    disk_bytes: list[float]
    extrapolated: bool  # the counts of images, from a few remote containers


@dataclass(frozen=True)
class _Left:
    """Counts of images."""

    resize: int
    captions: dict[str, int]  # by captioner
    score: int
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
    cards = lay_out(workspace.config.compute, 1 << 20).gpus
    here = max(1, len(cards))
    gpus = gpus or here
    progress.begin("Counting what is left")
    with announcing_waits(progress.note):
        left, steps, size = _left(workspace, progress), list[Step](), 0
        if left.resize or left.score or any(left.captions.values()):
            steps, size = _measure(
                workspace, left, count or (2048 * here if cards else 32), gpus / here, progress
            )
    miscount = left.error * left.unlisted / max(1, left.resize)
    seconds = sum(step.seconds for step in steps) + _START_SECONDS * bool(steps)
    slack = sum(step.seconds * min(_MOST_ERROR, step.error + miscount) for step in steps)
    hours = [(seconds + sign * slack) / 3600 for sign in (-1, 0, 1)]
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


def _left(workspace: Workspace, progress: Progress) -> _Left:
    found = compare(workspace, extrapolate=True)
    for changes in found:
        if changes.partial:
            progress.note(f"{changes.source}: {changes.partial.describe()}.")
    unlisted, error = _unlisted(found, workspace.config.select.limit)
    incoming = unlisted + sum(len(changes.incoming) for changes in found)
    states = shard_states(workspace, workspace.shards())
    resize = incoming + sum(s.shard.live for s in states if not s.resized)
    captions = {}
    for captioner in workspace.config.captioners:
        tallies = [state.captions[captioner.name] for state in states]
        new = 0 if captioner.only else incoming
        captions[captioner.name] = new + sum(tally.pending + tally.bad for tally in tallies)
    unscored = incoming + sum(s.shard.live for s in states if not (s.scores and s.scores.done))
    score = max(unscored, resize, *captions.values()) if workspace.scorer else 0
    return _Left(resize, captions, score, unlisted, error)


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


def _measure(
    workspace: Workspace, left: _Left, count: int, scale: float, progress: Progress
) -> tuple[list[Step], int]:
    progress.begin("Drawing the sample")
    sample = list(draw(workspace, count, workspace.config.select.seed))  # from the same containers
    captioners = [c for c in workspace.config.captioners if left.captions[c.name]]
    takes = [
        Take(
            row["image"]["bytes"],
            {
                c.name: prompts.render(c.prompt, c.fallback_prompt, prompt_values(m))
                for c in captioners
            },
        )
        for _, m, row in sample
    ]
    size, clock = len(takes), Stopwatch(progress)
    # A small sample ends before the pool is warm, so its own work is what counts.
    resizing = usable_cores() * size / sum(row["seconds"] for _, _, row in sample)
    pixels = statistics.fmean(len(take.jpeg) for take in takes)
    steps = [Step("resize", left.resize, resizing, 0, 0.5, pixels)]
    with rehearse(workspace, takes, clock) as staged:
        files = staged.files.walk()
        rows = records(staged.project, "from captions where seconds is not null")

    for captioner in captioners:
        name = captioner.name
        # One that has no rows of its own reused those of a twin.
        twins = [c.name for c in captioners if c.model == captioner.model]
        mine = [row for row in rows if row["captioner"] == name]
        mine = mine or [row for row in rows if row["captioner"] in twins] or rows
        tokens = [row["output_tokens"] or 1 for row in mine]
        error = 2 * statistics.pstdev(tokens) / statistics.fmean(tokens) / len(tokens) ** 0.5
        rate = (
            len(mine) / sum(row["seconds"] for row in mine) * (1 if captioner.endpoint else scale)
        )
        # Stored three times, compressed to about a half: in `captions`, `merged` and the tables.
        text = statistics.fmean(len((row["caption"] or "").encode()) for row in mine)
        load = clock.seconds.get(loading(name), 0)
        steps.append(
            Step(
                name,
                left.captions[name],
                rate,
                load,
                min(0.5, max(_LEAST_ERROR, error)),
                1.5 * text + 200,
            )
        )
    if workspace.scorer and (seconds := clock.seconds.get(SCORING)):
        stored = sum(size for name, size in files.items() if name.startswith("scores/"))
        load = clock.seconds.get(loading(workspace.scorer.name), 0)
        steps.append(
            Step("scores", left.score, size / seconds * scale, load, _LEAST_ERROR, stored / size)
        )
    return steps, size
