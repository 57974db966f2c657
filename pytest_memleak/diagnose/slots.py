"""Lists that are made at their full length, as `[None] * n`, and filled by index."""

import itertools
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from .objects import Edge

_PROBES = 256


def has_room(value: Any) -> bool:
    """By a spread of its items, so that a long list of data is not gone through."""
    if type(value) is not list:
        return False
    return any(item is None for item in value[:: -1 - len(value) // _PROBES])


def taken(value: list[Any]) -> int:
    return sum(_marks(value))


def _marks(value: list[Any]) -> Iterator[bool]:
    return map(operator.is_not, value, itertools.repeat(None))


class Slots:
    """Which were empty at the first sight of each list."""

    def __init__(self) -> None:
        self._first: dict[int, np.ndarray] = {}

    def filled_since(self, value: Any) -> list[tuple[Edge, Any]]:
        if type(value) is not list or not (id(value) in self._first or has_room(value)):
            return []
        now = np.frombuffer(bytes(_marks(value)), bool)
        first = self._first.setdefault(id(value), now)
        new = np.flatnonzero(now & ~first).tolist() if len(now) == len(first) else ()
        return [(Edge("item", index), item) for index in new for item in value[index : index + 1]]

    def fills(self, value: Any) -> bool:
        first = self._first.get(id(value))
        return first is not None and len(value) == len(first) and taken(value) > first.sum()
