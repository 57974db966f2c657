"""Sees growth in tables, which are made at their full length and then filled by index.

A table is a list, or a numpy array of objects, with None or 0 in each empty place.
"""

import itertools
import operator
from typing import Any

import numpy as np

from ..objects import Edge, Part

_SAMPLED_PLACES = 256


def is_array(value: Any) -> bool:
    return type(value) is np.ndarray and value.dtype == object and value.ndim == 1


def is_table(value: Any) -> bool:
    return type(value) is list or is_array(value)


def has_room(value: Any) -> bool:
    """Returns True for a table with an empty place. Of a long one, only a sample is looked at."""
    if not is_table(value):
        return False
    stride = 1 + len(value) // _SAMPLED_PLACES
    return not _is_taken(value[::-stride]).all()


def count_taken(value: Any) -> int:
    """Returns how many of a table's places are not empty."""
    return int(_is_taken(value).sum()) if is_table(value) else 0


def _is_taken(table: Any) -> np.ndarray:
    """Returns a bool for each place. Items are compared by identity, so none of their code runs."""

    def other_than(blank: object) -> np.ndarray:
        return np.frombuffer(bytes(map(operator.is_not, table, itertools.repeat(blank))), bool)

    taken: np.ndarray = other_than(None) & other_than(0)
    return taken


class Tables:
    """Remembers which places of each table were taken when it was first seen."""

    def __init__(self) -> None:
        self._first: dict[int, np.ndarray] = {}  # by id

    def new_items(self, table: Any) -> list[Part]:
        """Returns the items in places that were empty at first."""
        if id(table) not in self._first and not has_room(table):
            return []
        now = _is_taken(table)
        first = self._first.setdefault(id(table), now)
        if len(now) != len(first):
            return []
        new = np.flatnonzero(now & ~first).tolist()
        # A slice is empty where an index would fail, if another thread has shortened the list.
        return [(Edge("item", index), item) for index in new for item in table[index : index + 1]]

    def is_filling(self, value: Any) -> bool:
        first = self._first.get(id(value))
        if first is None or not is_table(value):
            return False
        return len(value) == len(first) and count_taken(value) > int(first.sum())
