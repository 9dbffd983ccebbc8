"""How steps report: progress while they work, and an outcome for each shard."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Outcome:
    """How one step went on one shard."""

    step: str
    label: str  # the step's name in messages
    shard: str
    version: str = ""  # differs when the result does
    rows: int = 0
    figures: dict[str, int | float | str] = field(default_factory=dict)
    preview: list[dict[str, Any]] = field(default_factory=list)
    error: str | None = None
    usage_error: bool = False  # the error is in the call or the config, so a retry cannot help
    knock_on: bool = False  # it failed only because an earlier step is not done

    def problem(self) -> str:
        return f"Shard {self.shard}, {self.label}: {self.error}"


class Progress:
    """Hears what a run does. This base class ignores it."""

    error: Exception | None = None

    def stopped_by(self, error: Exception) -> None:
        """Keeps the exception that ends a Dagster op, of which Dagster itself keeps only text."""
        self.error = error

    def note(self, text: str) -> None:
        pass

    def begin(self, task: str, total: int | None = None) -> None:
        """Ends the last task. `total` counts images, where that is known."""

    def lane(self) -> "Progress":
        """Another listener, for tasks that run beside this one's. It shares notes and outcomes."""
        return self

    def set_total(self, images: int) -> None:
        """Corrects the current task's `total`."""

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
    """Keeps the outcomes that are errors, unless a later one mends them."""

    def __init__(self) -> None:
        self._failures: dict[tuple[str, str], Outcome] = {}

    def outcome(self, outcome: Outcome) -> None:
        self._failures.pop((outcome.step, outcome.shard), None)
        if outcome.error:
            self._failures[outcome.step, outcome.shard] = outcome

    @property
    def failures(self) -> list[Outcome]:
        return list(self._failures.values())

    @property
    def wrong_call(self) -> bool:
        """Whether one of them is in the call or the config, so that a retry cannot help."""
        return any(outcome.usage_error for outcome in self.failures)

    def causes(self) -> list[str]:
        """A line for each cause, and none for the later steps that fail with it."""
        explained: set[str] = set()
        shards = defaultdict(list)
        for outcome in sorted(self.failures, key=lambda each: (each.knock_on, each.shard)):
            if not (outcome.knock_on and outcome.shard in explained):
                shards[outcome.label, outcome.error].append(outcome.shard)
                explained.add(outcome.shard)
        lines = []
        for (label, error), keys in shards.items():
            more = f" and {len(keys) - 1:,} more" if len(keys) > 1 else ""
            lines.append(f"{label} failed on shard {keys[0]}{more}: {error}")
        return lines
