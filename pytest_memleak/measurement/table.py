"""Holds the samples of one run, in memory that does not grow with the run."""

import numpy as np

from ..recording import Array
from ..signals import Sample, SignalSpec

CAPACITY = 2048
_USUAL_SIGNALS = 24  # the host's, and those of three GPUs


class Table:
    """Has a row for the steps and one for each signal. Once full, it drops every other sample."""

    def __init__(self) -> None:
        self.rows: dict[SignalSpec, int] = {}
        self._cells = _blank(1 + _USUAL_SIGNALS)
        self._length = 0

    def add(self, step: int, sample: Sample) -> None:
        if self._length == CAPACITY:
            self._length //= 2
            self._cells[:, : self._length] = self._cells[:, ::2].copy()
            self._cells[:, self._length :] = np.nan
        self._cells[0, self._length] = step
        for spec, value in sample.items():
            if (row := self.rows.setdefault(spec, len(self.rows) + 1)) == len(self._cells):
                self._cells = np.vstack([self._cells, _blank(1)])
            self._cells[row, self._length] = value
        self._length += 1

    def view(self) -> Array:
        """Returns the samples, valid until the next `add`. A copy would disturb the heap."""
        return self._cells[: 1 + len(self.rows), : self._length]


def _blank(rows: int) -> Array:
    return np.full((rows, CAPACITY), np.nan)  # Its pages are resident from the start.
