"""Errors that are shown to people without a traceback."""

import re

_FULL = re.compile("no space left on device|disk quota exceeded|disk is full", re.IGNORECASE)


class UsageError(Exception):
    """A wrong call, config or source. The message names the cause and the fix; exit code 2."""


class Unsupported(UsageError):
    """A checkpoint that the native engine cannot follow, though transformers may."""


class ConditionFailed(UsageError):
    """A `where` that cannot be evaluated, as when an image's value does not fit its cast."""


class Conflict(UsageError):
    """What a change was based on has changed since, so nothing was stored."""


class WhichCaptioner(UsageError):
    """A call must name its captioner. On a terminal, the command asks instead."""

    def __init__(self, question: str, choices: dict[str, str]) -> None:
        """`choices` has a few words on each, by name."""
        super().__init__(question, choices)
        self.question, self.choices = question, choices

    def __str__(self) -> str:
        width = max(map(len, self.choices))
        lines = (f"  {name:{width}}  {text}" for name, text in self.choices.items())
        fix = 'Name it with --captioner NAME, or in Python with captioner="NAME".'
        return "\n".join([self.question, *lines, fix])


class Unavailable(Exception):
    """A server or device is out of service. Its captioner stops, leaving work pending."""


class DiskFull(Exception):
    """Stops the whole run, as nothing more could be kept."""

    @classmethod
    def at(cls, place: object) -> "DiskFull":
        return cls(f"The disk is full at {place}. Free some space; `caption-assets gc` may help.")


class RunFailed(Exception):
    """A run has left work undone. What it finished is kept, and the next one goes on from there."""


class UnreadableImage(Exception):
    """Bytes that hold no usable picture. The message becomes the rejected row's reason."""


def describe(error: BaseException) -> str:
    """One line that says what went wrong."""
    text = " ".join(str(error).split())
    if isinstance(error, UsageError | Unavailable | DiskFull | UnreadableImage):
        return text
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def is_interrupted_query(error: BaseException | None) -> bool:
    """DuckDB turns Ctrl-C, or a cancelled run, into an error of the query that is running."""
    return isinstance(error, RuntimeError) and str(error) == "Query interrupted"


def is_disk_full(error: BaseException | None) -> bool:
    """By the text of it or its causes, as SQLite, DuckDB and Arrow keep no errno."""
    while error and not _FULL.search(str(error)):
        error = error.__cause__ or error.__context__
    return error is not None
