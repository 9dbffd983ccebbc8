"""Keeps what a page may ask for again by name: its lists, and its previews."""

import secrets
import threading
from typing import Generic, TypeVar

T = TypeVar("T")
_MOST_VALUES = 200


class Recent(Generic[T]):
    """Beyond `room` images in all, those that were used longest ago go. The last two stay."""

    def __init__(self, room: int) -> None:
        self._room = room
        self._values: dict[str, tuple[T, int]] = {}  # the latest used last
        self._changing = threading.Lock()

    def add(self, value: T, images: int) -> str:
        """Returns a name that no other server would give."""
        with self._changing:
            self._values[name := secrets.token_hex(8)] = value, images
            while len(self._values) > 2 and self._is_overfull():
                del self._values[next(iter(self._values))]
        return name

    def get(self, name: str | None) -> T | None:
        with self._changing:
            if name is None or name not in self._values:
                return None
            self._values[name] = self._values.pop(name)
            return self._values[name][0]

    def _is_overfull(self) -> bool:
        images = sum(size for _, size in self._values.values())
        return images > self._room or len(self._values) > _MOST_VALUES
