"""The interface of a source."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True, slots=True)
class Member:
    key: str  # what the user knows it by; may hold surrogates, as file names do
    locator: bytes  # what `read` needs, relative to the source
    signature: str  # differs when the image may have changed
    label: str | None = None
    source_text: str | None = None
    metadata: str = "{}"


class Source(Protocol):
    def scan(self, skipped: Counter[str]) -> Iterator[Member]:
        """Every image, in a stable order. Counts what it passes over, by reason."""

    def read(self, locator: bytes) -> bytes:
        """The image's original bytes. Called from several threads.

        Raises `UnreadableImage` if trying again cannot help, and `OSError` if it may.
        """
