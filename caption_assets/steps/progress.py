"""How stages report: progress while they work, and an outcome for each shard."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from caption_assets.errors import UsageError, describe

Stage = Literal["raw", "resize", "caption", "embed", "score", "merge"]


@dataclass(frozen=True)
class Outcome:
    stage: Stage
    shard: str
    captioner: str | None = None
    error: str | None = None
    usage_error: bool = False  # the error is in the call or the config, so a retry cannot help
    version: str = ""  # differs when the result does
    rows: int = 0
    figures: dict[str, int | float | str] = field(default_factory=dict)
    preview: list[dict[str, Any]] = field(default_factory=list)

    def problem(self) -> str:
        return f"Shard {self.shard}, {self.captioner or self.stage}: {self.error}"


def failure(
    stage: Stage, shard: str, error: Exception | str, captioner: str | None = None
) -> Outcome:
    message = error if isinstance(error, str) else describe(error)
    return Outcome(stage, shard, captioner, message, isinstance(error, UsageError))


class Progress:
    """Hears what a run does. This base class ignores it."""

    def note(self, text: str) -> None:
        pass

    def begin(self, task: str, total: int | None = None) -> None:
        """Ends the last task. `total` counts images, where that is known."""

    def lane(self) -> "Progress":
        """Another listener, for tasks that run beside this one's. It shares notes and outcomes."""
        return self

    def end(self) -> None:
        """Ends the current task."""

    def detail(self, text: str) -> None:
        """How far a task that counts no images has come."""

    def output(self, text: str) -> None:
        """What workers have printed."""

    def advance(self, images: int) -> None:
        pass

    def outcome(self, outcome: Outcome) -> None:
        pass


class Failures(Progress):
    """Keeps the outcomes that are errors."""

    def __init__(self) -> None:
        self.failures: list[Outcome] = []

    def outcome(self, outcome: Outcome) -> None:
        if outcome.error:
            self.failures.append(outcome)

    @property
    def wrong_call(self) -> bool:
        """Whether one of them is in the call or the config, so that a retry cannot help."""
        return any(outcome.usage_error for outcome in self.failures)

    def causes(self) -> list[str]:
        """A line for each cause, and none for the later stages that fail with it."""
        order = {stage: index for index, stage in enumerate(get_args(Stage))}
        first: dict[str, int] = {}  # the stage at which each shard began to fail
        for outcome in self.failures:
            first[outcome.shard] = min(order[outcome.stage], first.get(outcome.shard, len(order)))
        shards = defaultdict(list)
        for outcome in self.failures:
            if order[outcome.stage] == first[outcome.shard] or outcome.usage_error:
                shards[outcome.captioner or outcome.stage, outcome.error].append(outcome.shard)
        lines = []
        for (step, error), keys in shards.items():
            more = f" and {len(keys) - 1:,} more" if len(keys) > 1 else ""
            lines.append(f"{step} failed on shard {keys[0]}{more}: {error}")
        return lines
