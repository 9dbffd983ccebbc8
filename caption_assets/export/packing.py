"""Packs samples into rows, under a budget of tokens and one of images."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar


class Item(Protocol):
    @property
    def length(self) -> int:
        """In tokens."""

    @property
    def images(self) -> int: ...


T = TypeVar("T", bound=Item)


@dataclass
class _Bin(Generic[T]):
    items: list[T] = field(default_factory=list)
    tokens: int = 0
    images: int = 0


def pack(items: Iterable[T], max_tokens: int, max_images: int) -> list[list[T]]:
    """First-fit decreasing under both budgets. An item over a budget goes alone."""
    bins: list[_Bin[T]] = []
    for item in sorted(items, key=lambda item: item.length, reverse=True):
        for chosen in bins:
            if (
                chosen.tokens + item.length <= max_tokens
                and chosen.images + item.images <= max_images
            ):
                break
        else:
            bins.append(chosen := _Bin())
        chosen.items.append(item)
        chosen.tokens += item.length
        chosen.images += item.images
    return [chosen.items for chosen in bins]
