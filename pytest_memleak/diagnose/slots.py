"""Tables that are made at their full length and filled by index.

They are lists and numpy's arrays of objects, with None or 0 in each empty place.
"""

import itertools
import operator
from typing import Any

import numpy as np

from .objects import Edge

_PROBES = 256


def is_array(value: Any) -> bool:
    return type(value) is np.ndarray and value.dtype == object and value.ndim == 1


def is_table(value: Any) -> bool:
    return type(value) is list or is_array(value)


def has_room(value: Any) -> bool:
    """By a spread of its items, so that a long list of data is not gone through."""
    return is_table(value) and not _marks(value[:: -1 - len(value) // _PROBES]).all()


def taken(value: Any) -> int:
    return int(_marks(value).sum()) if is_table(value) else 0


def _marks(table: Any) -> np.ndarray:
    def other_than(blank: object) -> np.ndarray:
        return np.frombuffer(bytes(map(operator.is_not, table, itertools.repeat(blank))), bool)

    taken: np.ndarray = other_than(None) & other_than(0)
    return taken


class Slots:
    """Which places were empty at the first sight of each table."""

    def __init__(self) -> None:
        self._first: dict[int, np.ndarray] = {}

    def filled_since(self, value: Any) -> list[tuple[Edge, Any]]:
        if not (is_table(value) and (id(value) in self._first or has_room(value))):
            return []
        now = _marks(value)
        first = self._first.setdefault(id(value), now)
        new = np.flatnonzero(now & ~first).tolist() if len(now) == len(first) else ()
        return [(Edge("item", index), item) for index in new for item in value[index : index + 1]]

    def fills(self, value: Any) -> bool:
        first = self._first.get(id(value))
        return first is not None and len(value) == len(first) and taken(value) > int(first.sum())
